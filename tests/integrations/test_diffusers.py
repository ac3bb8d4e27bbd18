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


def test_flux_loads_a_lora_and_refuses_to_fuse_it():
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
    with pytest.raises(RuntimeError, match="no adapter can be merged"):
        pipelines[0].fuse_lora()
    assert_same_sample(packed, twin, inputs)
