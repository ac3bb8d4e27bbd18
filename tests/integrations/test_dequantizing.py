"""`dequantize_model` gives the float twin, which stock transformers saves and loads."""

import copy

import pytest
import torch
from tiny_experts import random_experts
from tiny_models import (
    TOKENS,
    assert_same_logits,
    gpt2,
    gpt_oss,
    llama,
    llama4,
    llava,
    mixtral,
    nemotron,
    packed_names,
    qwen3_moe,
    rounded_copy,
)
from vocabulary import assert_equal

import torch_fp4
from torch_fp4 import dequantize_model, quantize_model


def classes_of(model):
    return {name: type(module) for name, module in model.named_modules()}


@pytest.mark.parametrize(
    ("make", "format"),
    [
        (gpt2, "nvfp4"),
        (llava, "mxfp4"),
        (mixtral, "nvfp4"),
        (gpt_oss, "mxfp4"),
        (llama4, "nvfp4"),
        (nemotron, "nvfp4"),
    ],
)
def test_a_loaded_model_becomes_its_twin(make, format, tmp_path):
    original = make()
    quantize_model(copy.deepcopy(original), format).save_pretrained(tmp_path / "packed")
    model = torch_fp4.from_pretrained(tmp_path / "packed")
    twin = rounded_copy(original, packed_names(model), format)
    assert model.dequantize() is model
    assert classes_of(model) == classes_of(twin)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert all(each.requires_grad for each in model.parameters())
    assert_same_logits(model, twin)

    model.save_pretrained(tmp_path / "float")
    assert "quant" not in (tmp_path / "float" / "config.json").read_text()
    loaded, report = type(twin).from_pretrained(tmp_path / "float", output_loading_info=True)
    assert not any(report.values())
    assert_equal(loaded.state_dict(), model.state_dict())


def test_a_prepared_model_gets_its_projections_back(device, tmp_path):
    original = llama(attention_bias=True)
    model = quantize_model(copy.deepcopy(original), "nvfp4").to(device)
    twin = rounded_copy(original, packed_names(model), "nvfp4")
    dequantize_model(torch_fp4.prepare_for_generation(model)).save_pretrained(tmp_path)
    assert classes_of(model) == classes_of(twin)
    assert_same_logits(model, twin)
    options = {"max_new_tokens": 3, "do_sample": False}
    tokens = model.generate(TOKENS.to(device), **options)
    assert_equal(tokens.cpu(), twin.generate(TOKENS, **options))


def test_experts_follow_the_models_dtype_and_config():
    model = dequantize_model(quantize_model(qwen3_moe(), "nvfp4").bfloat16())
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}
    assert model.model.layers[0].mlp.experts.config is model.config
    assert packed_names(quantize_model(model, "mxfp4"))
    assert model.dequantize(torch.float16).model.layers[0].mlp.experts.down_proj.dtype == torch.half


def test_any_module_with_shared_layers():
    shared = torch.nn.Linear(32, 32, dtype=torch.float16)
    model = quantize_model(torch.nn.Sequential(shared, shared).eval(), "nvfp4")
    expected = model[0]._quantized().dequantize(torch.float16)
    first, second = dequantize_model(model)
    assert (first, type(first), first.training) == (second, torch.nn.Linear, False)
    assert_equal((first.weight, first.bias), (expected, shared.bias))


class Doubling(torch_fp4.nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


def hooked():
    layer = torch_fp4.nn.Linear(32, 32, format="nvfp4")
    layer.register_forward_hook(lambda *_: None)
    return layer


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (hooked, "would drop the hooks of 1"),
        (lambda: Doubling(32, 32, format="nvfp4"), "does not know what 1, a Doubling, computes"),
        (lambda: torch_fp4.nn.Linear(32, 32, format="nvfp4", device="meta"), "1, which is offl"),
        (lambda: random_experts("nvfp4", "cpu"), "needs a float class for the experts 1"),
    ],
)
def test_refusals_come_before_any_change(make, words):
    model = torch.nn.Sequential(torch_fp4.nn.Linear(32, 32, format="nvfp4"), make())
    before = classes_of(model)
    with pytest.raises(ValueError, match=words):
        dequantize_model(model)
    assert classes_of(model) == before
    with pytest.raises(ValueError, match="a single module cannot be replaced in place"):
        dequantize_model(model[0])
