"""The CUDA kernels for a checkpoint's FP8 layers, with every tile and every kind of scale."""

import pytest
import torch
from vocabulary import FLOAT_DTYPES, assert_equal

from torch_fp4._native import planner
from torch_fp4._testing import fp8_weights
from torch_fp4.nn import _fp8_linear

pytestmark = pytest.mark.cuda
KERNELS = planner.kernels(planner.CARDS["h100"], fp8_weights=True)
each_kind_of_scale = pytest.mark.parametrize("format", fp8_weights.FORMATS)
each_family = pytest.mark.parametrize("family", sorted({name.split()[0] for name in KERNELS}))


@pytest.fixture(autouse=True)
def no_slabs(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.delattr(_fp8_linear, "_product_by_slabs")


def run(plan, x, weight, format, bias=None):
    card = planner.current_card()
    if plan.startswith("wgmma") and card.capability != 90:
        pytest.skip("only Hopper has wgmma")
    shape, dtype = (len(x), *weight.codes.shape), str(x.dtype).removeprefix("torch.")
    with planner.force(plan):
        chosen = planner.describe("mxfp4", *shape, x=dtype, fp8_weights=True, card=card)
        assert set(plan.split()) <= set(chosen.split())
        return _fp8_linear.linear(x, weight.codes, weight.scale, format, bias)


@each_kind_of_scale
@pytest.mark.parametrize("kernel", KERNELS)
def test_ragged_shapes(kernel, format):
    rows, tokens = (int(word.split("=")[1]) for word in kernel.split()[1:])
    dtypes = FLOAT_DTYPES if kernel.startswith("mma") else [torch.bfloat16]
    for m, n, k, splits in [
        (tokens - 3, rows + 3, 2880, (1, 3)),
        (2 * tokens + 1, 2 * rows + 130, 1184, (1, 2)),
        (1, 1, 32, (1,)),
    ]:
        weight = fp8_weights.draw(format, n, k, "cuda")
        for dtype in dtypes:
            x, bias = (torch.randn(*shape, device="cuda").to(dtype) for shape in ((m, k), (n,)))
            for plan in (f"{kernel} k_split={split}" for split in splits):
                y = run(plan, x, weight, format, bias)
                weight.assert_close(y, x, bias)
                assert_equal(run(plan, x, weight, format, bias), y)


@each_kind_of_scale
def test_more_tiles_than_multiprocessors(format):
    weight = fp8_weights.draw(format, 2690, 1312, "cuda")
    x = torch.randn(1801, 1312, dtype=torch.bfloat16, device="cuda")
    for share in (0, 1):
        weight.assert_close(run(f"wgmma_w8 k_split=1 share_x={share}", x, weight, format), x)


def test_wide_x_goes_in_chunks_of_tokens():
    weight = fp8_weights.draw("fp8_channel", 70001, 64, "cuda")
    x, bias = torch.randn(700, 64, device="cuda"), torch.randn(70001, device="cuda")
    weight.assert_close(run("mma_async", x, weight, "fp8_channel", bias), x, bias)


@each_family
def test_tile_scales_may_be_zero_negative_or_far_apart(family):
    codes, scale, values = fp8_weights.draw("fp8_block", 256, 1024, "cuda")
    factors = torch.tensor([[0, 1, 0, -1, 2.0**-40, 1, 2.0**20, 0], [0] * 8], device="cuda")
    values = values * factors.repeat_interleave(128, 0).repeat_interleave(128, 1)
    weight = fp8_weights.Weight(codes, scale * factors, values)
    x = torch.randn(9, 1024, dtype=torch.bfloat16, device="cuda")
    weight.assert_close(run(f"{family} k_split=1", x, weight, "fp8_block"), x)


@each_family
def test_nan_reaches_only_its_outputs(family):
    weight = fp8_weights.draw("fp8_block", 384, 512, "cuda")
    x = torch.randn(9, 512, dtype=torch.bfloat16, device="cuda")
    x[4, 300] = weight.scale[1, 2] = torch.nan
    expected = torch.zeros(9, 384, dtype=torch.bool, device="cuda")
    expected[4] = expected[:, 128:256] = True
    assert_equal(run(family, x, weight, "fp8_block").isnan(), expected)
