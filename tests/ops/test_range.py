"""Every scale is exact within the promised range, and NaN and Inf go only where they belong."""

import dataclasses
import math

import pytest
import torch
from vocabulary import (
    FLOAT_DTYPES,
    WEIGHT_ONLY_KINDS,
    assert_all,
    assert_equal,
    each_format,
    each_kind,
    each_m,
    each_of,
    unit,
)

from torch_fp4._testing import reference
from torch_fp4._testing.cases import FLOAT_KINDS, Case

EXACT_SCALES = {"nvfp4": range(0x7F), "mxfp4": range(127 - 32, 127 + 33)}


def column(values, device):
    return torch.tensor(list(values), dtype=torch.uint8, device=device).unsqueeze(-1)


def with_row_scales(format, m, kind, scales):
    """Unit operands, but for one scale byte for each row of w."""
    case = Case(format, m, len(scales), 128, out_dtype=torch.float32, **kind)
    operands = unit(case, scales.device)
    operands.w_scale.copy_(scales)
    return operands


@each_format
@each_kind
@each_m
def test_every_weight_scale_is_exact(device, format, kind, m):
    operands = with_row_scales(format, m, kind, column(EXACT_SCALES[format], device))
    assert_equal(operands.run().double(), operands.expected)


@each_format
@pytest.mark.parametrize("op", ["gemm", "gemv"])
def test_every_pair_of_scales_is_exact(device, format, op):
    scales = column(EXACT_SCALES[format], device)
    count = len(scales)
    m, slices = (count, None) if op == "gemm" else (1, count)
    case = Case(format, m, count, 128, slices, x="packed", op=op, out_dtype=torch.float32)
    operands = unit(case, device)
    operands.w_scale.copy_(scales)
    operands.x_scale.copy_(scales)
    assert_equal(operands.run().double(), operands.expected)


@each_format
@each_kind
@each_m
def test_every_code_is_exact_in_either_nibble(device, format, kind, m):
    for position in (0, 1):
        operands = unit(Case(format, m, 16, 64, out_dtype=torch.float32, **kind), device)
        operands.w.zero_()[:, 5:6] = column(range(16), device) << 4 * position
        assert_equal(operands.run().double(), operands.expected)


@each_format
@each_kind
@each_m
def test_small_block_beside_a_large_scale(device, format, kind, m):
    """The first block has the largest scale and zero codes; the second, the smallest scale."""
    case = Case(format, m, 8, 2 * reference.BLOCK_SIZE[format], out_dtype=torch.float32, **kind)
    operands = unit(case, device)
    mxfp4_span = 24 if case.has_narrow_x else 64
    large, small = (0x7E, 0x01) if format == "nvfp4" else (159, 159 - mxfp4_span)
    operands.w_scale[:, 0], operands.w_scale[:, 1] = large, small
    operands.w[:, : case.k // 4], operands.w[:, case.k // 4 :] = 0, 0x77
    assert_equal(operands.run().double(), operands.expected)


@each_kind
@each_m
def test_e8m0_below_the_range_is_exact_or_zero(device, kind, m):
    operands = with_row_scales("mxfp4", m, kind, column(range(127 - 32), device))
    y = operands.run().double()
    assert ((y == operands.expected) | (y == 0)).all()


@each_kind
@each_m
def test_e8m0_above_the_range_is_exact_or_not_finite(device, kind, m):
    operands = with_row_scales("mxfp4", m, kind, column(range(127 + 33, 255), device))
    y = operands.run().double()
    assert ((y == operands.expected) | ~y.isfinite()).all()


@each_format
@each_m
@pytest.mark.parametrize(
    ("x", "value"),
    [
        ("bfloat16", 2.0**80 * (1 + 2**-7)),
        ("bfloat16", 2.0**-80 * (1 + 2**-7)),
        ("float16", 65504),
        ("float16", 2.0**-24),
        ("float32", 1 + 2**-23),
        ("fp8", 448),
        ("fp8", 2.0**-9),
    ],
)
def test_x_is_never_narrowed(device, format, m, x, value):
    operands = unit(Case(format, m, 8, 64, x=x, out_dtype=torch.float32), device)
    sparse = torch.zeros(m, 64, device=device)
    sparse[:, 37] = value
    assert_all(operands.run(x=sparse.to(operands.x.dtype)), value)


@each_of(WEIGHT_ONLY_KINDS)
@each_m
def test_sums_are_float32(device, kind, m):
    operands = unit(Case("nvfp4", m, 8, 4096, out_dtype=torch.float32, **kind), device)
    operands.x[:, 0] = 2**15
    assert_all(operands.run(), 2**15 + 4095)


@each_m
def test_float16_result_overflows_to_inf(device, m):
    operands = unit(Case("nvfp4", m, 2, 64, x="float16"), device)
    global_scale = torch.tensor([1023.5, -1024.0], device=device)
    assert_all(operands.run(w_global_scale=global_scale), [65504, -math.inf])


@each_format
@each_kind
@each_m
@pytest.mark.parametrize("block", [0, -1])
def test_nan_weight_scale_reaches_its_column(device, format, kind, m, block):
    """Even when the codes of its block are all zero."""
    operands = Case(format, m, 40, 160, slices=2, **kind).build(device)
    operands.w_scale[1, 9, block] = reference.NAN_SCALE[format]
    operands.w[1, 9] = 0
    y = operands.run()
    assert y[1, :, 9].isnan().all()
    operands.assert_close(y)


@each_format
@each_kind
@each_m
def test_nan_in_x_reaches_its_row(device, format, kind, m):
    operands = Case(format, m, 40, 160, slices=2, **kind).build(device)
    if operands.x_scale is not None:
        operands.x_scale[1, -1, 0] = reference.NAN_SCALE[format]
    elif operands.x.dtype in FLOAT_DTYPES:
        operands.x[1, -1, 0] = math.nan
    else:
        operands.x.view(torch.uint8)[1, -1, 0] = 0x7F
    y = operands.run()
    assert y[1, -1].isnan().all()
    operands.assert_close(y)


@each_format
@pytest.mark.parametrize("x", FLOAT_KINDS)
@pytest.mark.parametrize("quantize_x", [False, True])
@each_m
def test_inf_in_x_reaches_its_row(device, format, x, quantize_x, m):
    operands = Case(format, m, 40, 160, slices=2, x=x, quantize_x=quantize_x).build(device)
    operands.x[0, 0, -1] = -math.inf
    y = operands.run()
    assert not y[0, 0].isfinite().any()
    operands.assert_close(y)


@each_m
@pytest.mark.parametrize("name", ["w_global_scale", "x_global_scale", "bias"])
def test_nan_in_the_epilogue_reaches_its_outputs(device, m, name):
    case = Case("nvfp4", m, 12, 64, slices=2, x="packed")
    operands = dataclasses.replace(case, **{name: "row"}).build(device)
    getattr(operands, name)[1, 0] = math.nan
    y = operands.run()
    assert_equal(y.isnan(), operands.expected.isnan())
    operands.assert_close(y)
