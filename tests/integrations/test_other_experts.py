"""Experts that are not SwiGLU, or are not called as the others are."""

import copy
import pickle

import pytest
import torch
from exporters import compressed_tensors, export, modelopt
from safetensors.torch import load_file
from tiny_models import (
    TOKENS,
    assert_same_logits,
    llama4,
    logits,
    nemotron,
    packed_names,
    qwen3_moe,
    rounded_copy,
)

from torch_fp4 import quantize_model, save_pretrained
from torch_fp4.nn import Experts


def gelu():
    return qwen3_moe(hidden_act="gelu_pytorch_tanh")


def gelu_llama4():
    return llama4(hidden_act="gelu")


each_family = pytest.mark.parametrize("make", [gelu, nemotron, llama4, gelu_llama4])


def has_experts(model):
    return any(isinstance(module, Experts) for module in model.modules())


@each_family
def test_quantise_save_and_load(make, load, device, tmp_path):
    original = make()
    model = quantize_model(copy.deepcopy(original).to(device), "nvfp4")
    assert has_experts(model)
    twin = rounded_copy(original, packed_names(model), "nvfp4")
    assert_same_logits(model, twin)
    save_pretrained(model, tmp_path)
    loaded = load(tmp_path, device_map=device)
    assert has_experts(loaded)
    assert_same_logits(pickle.loads(pickle.dumps(loaded)), twin)


@each_family
def test_states(make, tmp_path):
    original = make()
    saved, model = quantize_model(copy.deepcopy(original), "mxfp4"), quantize_model(make(), "mxfp4")
    save_pretrained(saved, tmp_path)
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_same_logits(model, saved)
    # Format version 1 left these experts in float.
    model = quantize_model(make(), "mxfp4")
    model.load_state_dict(quantize_model(original, "mxfp4", skip="experts").state_dict())
    assert_same_logits(model, saved)


@pytest.mark.parametrize(
    ("make", "exporter"), [(gelu, compressed_tensors), (nemotron, modelopt), (llama4, modelopt)]
)
def test_exporters_checkpoints(make, exporter, load, tmp_path):
    twin = export(make(), tmp_path, exporter, "nvfp4")
    model = load(tmp_path)
    assert has_experts(model)
    assert_same_logits(model, twin)


@each_family
def test_quantise_on_load(make, load, integration, tmp_path):
    (original := make()).save_pretrained(tmp_path)
    model = load(tmp_path, quantization_config=integration.Fp4Config())
    expected = quantize_model(original, "nvfp4").state_dict()
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


@each_family
def test_gradients_and_compilation(make):
    torch.compiler.reset()
    original = make()
    model = quantize_model(copy.deepcopy(original), "mxfp4")
    twin = rounded_copy(original, packed_names(model), "mxfp4")
    for each in (model, twin):
        each(TOKENS, labels=TOKENS).loss.backward()
    gradients = (each.get_input_embeddings().weight.grad for each in (model, twin))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
    experts = next(module for module in model.modules() if isinstance(module, Experts))
    seen = []
    hook = experts.register_forward_hook(lambda _, inputs, result: seen.extend((inputs, result)))
    logits(model)
    hook.remove()
    assert torch.equal(torch.compile(experts, fullgraph=True, backend="eager")(*seen[0]), seen[1])
