"""accelerate's offloading, which brings a module's tensors in only while the module is called."""

import copy

import pytest
import torch
from tiny_models import TOKENS, gpt_oss, llama, logits, packed_names, qwen3_moe, rounded_copy

from torch_fp4 import quantize_model

accelerate = pytest.importorskip("accelerate")


def dispatch(model, folder, device):
    places = {name: device for name, _ in model.model.named_children() if name != "layers"}
    places = {f"model.{name}": place for name, place in places.items()}
    places |= {"model.layers.0": "disk", "model.layers.1": "cpu", "lm_head": device}
    return accelerate.dispatch_model(model, places, offload_dir=folder)


WAYS = {
    "cpu": lambda model, folder, device: accelerate.cpu_offload(model, device),
    "disk": accelerate.disk_offload,
    "buffers_too": lambda *arguments: accelerate.disk_offload(*arguments, offload_buffers=True),
    "dispatch": dispatch,
}


@pytest.mark.parametrize("offload", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize(
    ("make", "format"), [(llama, "nvfp4"), (qwen3_moe, "nvfp4"), (gpt_oss, "mxfp4")]
)
@torch.no_grad()
def test_an_offloaded_model_gives_its_twins_logits(make, format, offload, device, tmp_path):
    original = make()
    model = quantize_model(copy.deepcopy(original), format)
    expected = logits(rounded_copy(original, packed_names(model), format))
    offload(model, tmp_path, 0 if device == "cuda" else "cpu")
    for _ in range(2):
        torch.testing.assert_close(model(TOKENS).logits.cpu(), expected, rtol=1e-3, atol=1e-3)
        assert all(each.is_meta for each in model.model.layers[0].parameters())


@pytest.mark.parametrize("offload", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("make", [llama, qwen3_moe, gpt_oss])
@torch.no_grad()
def test_quantising_an_offloaded_model(make, offload, device, tmp_path):
    model = make()
    expected = quantize_model(copy.deepcopy(model), "nvfp4")
    offload(model, tmp_path, 0 if device == "cuda" else "cpu")
    assert packed_names(quantize_model(model, "nvfp4")) == packed_names(expected)
    torch.testing.assert_close(model(TOKENS).logits.cpu(), logits(expected), rtol=1e-3, atol=1e-3)
    assert all(each.is_meta for each in model.model.layers[0].parameters())
