"""The parts of the vLLM benchmarks that need no GPU: their weights and their checks."""

import pytest
import torch
from vllm_checkpoints import TOKENS, errors

from benchmarks.rivals import torch_fp4_marlin
from torch_fp4._testing.cases import Case


def test_every_engine_has_the_same_weights(in_vllm, tmp_path):
    packed, floats = (
        in_vllm("benchmark_logits", tmp_path / backend, "llama-3-8b", backend, TOKENS)
        for backend in ("torch_fp4", "bf16")
    )
    assert "serves 8 NVFP4 linear layers" in packed.log[0]
    assert not floats.log
    assert errors(packed.logits, floats.logits).max() < 0.02  # the weights' rounding to bfloat16


def test_the_mixture_loads(in_vllm, tmp_path):
    outcome = in_vllm("benchmark_logits", tmp_path, "qwen3-30b-a3b", "torch_fp4", TOKENS)
    assert "serves 4 NVFP4 linear layers and 2 NVFP4 expert layers" in outcome.log[0]
    assert 0.5 < outcome.logits.std() < 2


@pytest.mark.parametrize("is_gpt_oss", [False, True])
def test_only_the_right_result_passes_the_experts_check(in_vllm, is_gpt_oss):
    assert in_vllm("check_benchmarked_experts", is_gpt_oss) == [1]


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_the_marlin_rival_lays_out_scales_as_vllm_does(in_vllm, format):
    scale = Case(format, 1, 192, 256).build().w_scale
    laid_out, global_scale = torch_fp4_marlin.marlin_scales(scale, format)
    ours = laid_out.view(torch.uint8).tolist(), global_scale and global_scale.item()
    assert ours == in_vllm("marlin_scales", scale.tolist(), format)
