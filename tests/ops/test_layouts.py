"""torch_fp4.layouts against the reference's offset formulas."""

import pytest
import torch
from vocabulary import assert_equal

from torch_fp4 import layouts
from torch_fp4._testing import reference

each_layout = pytest.mark.parametrize("layout", ["row", "blocked", "aiter"])


def random_bytes(*shape, device="cpu"):
    return torch.randint(1, 127, shape, dtype=torch.uint8, device=device)


@each_layout
@pytest.mark.parametrize(
    "shape", [(1, 1), (256, 8), (257, 17), (3, 130, 5), (0, 4), (2, 3, 0), (0, 3, 4)], ids=str
)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e4m3fn, torch.float8_e8m0fnu], ids=str)
def test_round_trip(device, layout, shape, dtype):
    scale = random_bytes(*shape, device=device)
    tiled = layouts.from_row(scale.view(dtype), layout)
    assert tiled.dtype == dtype
    assert_equal(tiled.view(torch.uint8), reference.swizzle_scales(scale, layout))
    back = layouts.to_row(tiled, layout, *shape[-2:])
    assert back.dtype == dtype
    assert_equal(back.view(torch.uint8), scale)


@each_layout
def test_to_row_counts_slices_by_size(layout):
    scale = random_bytes(2, 3, 5, 6)
    tiled = reference.swizzle_scales(scale, layout, padding=0xFF)
    assert_equal(layouts.to_row(tiled.flatten(), layout, 5, 6), scale.flatten(0, 1))
    assert_equal(layouts.to_row(tiled[:1, :1], layout, 5, 6), scale[0, 0])


@pytest.mark.parametrize("layout", ["blocked", "aiter"])
def test_from_row_takes_one_row_and_any_strides(layout):
    scale = random_bytes(8, 256).t()
    assert_equal(layouts.from_row(scale, layout), reference.swizzle_scales(scale, layout))
    assert_equal(layouts.from_row(scale[0], layout), reference.swizzle_scales(scale[:1], layout))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float4_e2m1fn_x2], ids=str)
def test_swap_nibbles(device, dtype):
    codes = torch.arange(256, device=device).to(torch.uint8).view(16, 16)
    swapped = layouts.swap_nibbles(codes.view(dtype))
    assert swapped.dtype == dtype
    assert_equal(swapped.view(torch.uint8), codes.t())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: layouts.swap_nibbles(random_bytes(2).char()), "float4_e2m1fn_x2, got int8"),
        (lambda: layouts.from_row(random_bytes(2, 2), "tiled"), "layout must be 'row', 'blocked'"),
        (lambda: layouts.from_row(torch.ones(2, 2), "blocked"), "one-byte dtype, got float32"),
        (lambda: layouts.from_row(random_bytes(), "blocked"), "at least 1 dimension"),
        (lambda: layouts.to_row(random_bytes(500), "blocked", 2, 2), "a multiple of 512 elements"),
        (lambda: layouts.to_row(random_bytes(512), "blocked", -1, 2), "0 or more, got -1 and 2"),
        (lambda: layouts.to_row(random_bytes(4, 128).t(), "blocked", 2, 2), "must be contiguous"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
