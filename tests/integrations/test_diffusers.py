"""diffusers' models after `quantize_model`."""

import copy

import pytest
import torch
from tiny_diffusion import assert_same_sample, diffusers, flux, wan
from tiny_models import packed_names, rounded_copy
from vocabulary import assert_equal

from torch_fp4 import quantize_model

pytest.importorskip("peft")


def packed_and_twin(original):
    packed = quantize_model(copy.deepcopy(original), "nvfp4")
    return packed, rounded_copy(original, packed_names(packed), "nvfp4")


@pytest.mark.parametrize("make", [flux, wan])
def test_it_runs_and_refuses_to_fuse(make):
    original, inputs = make()
    packed, twin = packed_and_twin(original)
    before = copy.deepcopy(packed.state_dict())
    with pytest.raises(ValueError, match="fuse_qkv_projections cannot join packed FP4 layers"):
        packed.fuse_qkv_projections()
    assert_equal(packed.state_dict(), before)
    twin.fuse_qkv_projections()
    assert_same_sample(packed, twin, inputs)


def test_fusing_before_quantising():
    original, inputs = flux()
    original.fuse_qkv_projections()
    assert_same_sample(*packed_and_twin(original), inputs)


def test_flux_loads_fuses_and_unfuses_a_lora():
    original, inputs = flux()
    packed, twin = packed_and_twin(original)
    layer = "transformer.transformer_blocks.0.attn.to_v"
    lora = {
        f"{layer}.lora_A.weight": torch.randn(4, 32),
        f"{layer}.lora_B.weight": torch.randn(32, 4),
    }
    pipelines = [diffusers.FluxPipeline(*[None] * 6, transformer=each) for each in (packed, twin)]
    for pipeline in pipelines:
        pipeline.load_lora_weights(dict(lora))
    assert_same_sample(packed, twin, inputs)
    layers = [each.transformer_blocks[0].attn.to_v for each in (packed, twin)]
    before = copy.deepcopy(packed.state_dict())
    for pipeline in pipelines:
        pipeline.fuse_lora(lora_scale=0.5)
    actual, expected = (each(torch.eye(32)) for each in layers)
    assert layers[0].merged
    assert (actual - expected).norm() < 0.12 * expected.norm()
    for pipeline in pipelines:
        pipeline.unfuse_lora()
    assert_equal(packed.state_dict(), before)
    assert_same_sample(packed, twin, inputs)


def test_dequantize_gives_a_model_that_diffusers_saves_and_loads(tmp_path):
    original, inputs = flux()
    packed, twin = packed_and_twin(original)
    packed.save_pretrained(tmp_path / "packed")
    packed.dequantize().save_pretrained(tmp_path / "float")
    assert "quantization_config" not in (tmp_path / "float" / "config.json").read_text()
    assert_equal(type(twin).from_pretrained(tmp_path / "float").state_dict(), packed.state_dict())
    assert_same_sample(packed, twin, inputs)
