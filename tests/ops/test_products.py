"""gemm and gemv against float64, over formats, kinds of x, layouts and the epilogue."""

import dataclasses
import math

import pytest
import torch
from vocabulary import (
    FLOAT_DTYPES,
    NARROW_KINDS,
    SCALE_DTYPE,
    assert_all,
    assert_equal,
    check,
    each_format,
    each_kind,
    each_layout,
    each_m,
    each_of,
    run_into,
    unit,
)

from torch_fp4._testing import reference
from torch_fp4._testing.cases import FLOAT_KINDS, Case

fp4 = torch.ops.fp4


@each_layout
@each_kind
@each_m
def test_gemm(device, format, layout, kind, m):
    """N and K end inside every tile, and the padding of the scales is NaN."""
    layouts = {"w_scale_layout": layout, "x_scale_layout": layout}
    check(Case(format, m, 139, 352, out_dtype=torch.float32, **layouts, **kind), device)


@each_layout
@each_kind
@pytest.mark.parametrize(("op", "m"), [("gemv", 1), ("gemm", 5), ("gemm", 130)])
def test_batched(device, format, layout, kind, op, m):
    layouts = {"w_scale_layout": layout, "x_scale_layout": layout}
    check(Case(format, m, 136, 1024, slices=3, op=op, **layouts, **kind), device)


@each_layout
@each_kind
def test_single_gemv(device, format, layout, kind):
    layouts = {"w_scale_layout": layout, "x_scale_layout": layout}
    check(Case(format, 1, 300, 2080, op="gemv", **layouts, **kind), device)


@each_format
@each_kind
@pytest.mark.parametrize(
    ("m", "n", "blocks"),
    [(1, 1, 1), (2, 7, 3), (16, 8, 65), (17, 257, 2), (3, 5, 513), (128, 256, 32), (257, 3, 9)],
)
def test_shapes(device, format, kind, m, n, blocks):
    k = blocks * reference.BLOCK_SIZE[format]
    check(Case(format, m, n, k, out_dtype=torch.float32, **kind), device)


@each_format
@each_kind
@each_m
def test_shuffled_codes(device, format, kind, m):
    check(Case(format, m, 48, 192, slices=2, w_layout="aiter", **kind), device)


@each_layout
def test_scale_layouts_are_independent(device, format, layout):
    check(Case(format, 5, 40, 160, x="packed", w_scale_layout=layout), device)
    check(Case(format, 5, 40, 160, x="packed", x_scale_layout=layout), device)


@each_layout
@pytest.mark.parametrize("x", FLOAT_KINDS)
@each_m
def test_quantize_x_uses_the_values_of_quantize(device, format, layout, x, m):
    case = Case(format, m, 40, 288, x=x, quantize_x=True, x_global_scale="row")
    operands = dataclasses.replace(case, out_dtype=torch.float32).build(device)
    operands.assert_close(operands.run())
    codes, scale = fp4.quantize(operands.x, format, operands.x_global_scale, scale_layout=layout)
    packed = operands.run(x=codes, x_scale=scale, x_scale_layout=layout, quantize_x=False)
    operands.assert_close(packed)


@each_kind
@each_m
@pytest.mark.parametrize("dtype", [None, *FLOAT_DTYPES], ids=str)
def test_result_dtype(device, kind, m, dtype):
    check(Case("nvfp4", m, 33, 64, out_dtype=dtype, bias="row", **kind), device)


@each_format
@each_m
@pytest.mark.parametrize(
    ("slices", "extent"),
    [(None, "tensor"), (None, "row"), (3, "tensor"), (3, "row"), (3, "slice"), (3, "shared_row")],
)
@each_of(NARROW_KINDS | {"bfloat16": {}})
def test_global_scales(device, format, m, slices, extent, kind):
    scales = {"w_global_scale": extent, "x_global_scale": extent if kind else None}
    check(Case(format, m, 20, 96, slices, out_dtype=torch.float32, **scales, **kind), device)


@each_of(NARROW_KINDS)
@pytest.mark.parametrize("bias", ["row", "shared_row"])
def test_gemv_epilogue(device, kind, bias):
    scales = {"w_global_scale": "row", "x_global_scale": "row"}
    check(Case("nvfp4", 1, 50, 256, slices=4, op="gemv", bias=bias, **scales, **kind), device)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1, 1, 1)])
def test_one_element_global_scale_has_any_shape(device, shape):
    operands = unit(Case("nvfp4", 3, 4, 32, slices=2, x="packed"), device)
    half = torch.full(shape, 0.5, device=device)
    assert_all(operands.run(w_global_scale=half, x_global_scale=half), 8)


@each_m
@pytest.mark.parametrize("extent", ["row", "shared_row"])
@pytest.mark.parametrize(
    "dtype", [*FLOAT_DTYPES, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2], ids=str
)
def test_bias_of_any_float_dtype(device, m, extent, dtype):
    operands = Case("mxfp4", m, 21, 64, slices=2, bias=extent, w_global_scale="row").build(device)
    bias = operands.bias.float().to(dtype)
    dataclasses.replace(operands, bias=bias.float()).assert_close(operands.run(bias=bias))


@each_m
def test_result_is_rounded_once(device, m):
    """The sum, 257, lies between two bfloat16 values; rounded first, it would give 0."""
    operands = unit(Case("nvfp4", m, 8, 256), device)
    operands.x[:, 0] = 2
    assert_all(operands.run(bias=torch.full((8,), -256.0, device=device)), 1)


@each_format
@each_kind
@pytest.mark.parametrize("leading", [(), (2, 3), (2, 1, 3), (1, 1)])
def test_leading_dimensions_of_x(device, format, kind, leading):
    """They are one slice of rows, also to a tiled x_scale."""
    case = Case(format, math.prod(leading), 9, 96, x_scale_layout="blocked", **kind)
    operands = case.build(device)
    result = operands.run(x=operands.x.view(*leading, -1))
    assert result.shape == (*leading, 9)
    assert result.is_contiguous()
    operands.assert_close(result.view(-1, 9))


@each_layout
@each_kind
@pytest.mark.parametrize(
    ("m", "n", "k", "slices"),
    [(0, 5, 64, None), (3, 0, 64, None), (3, 5, 64, 0), (0, 0, 0, 2), (1, 5, 0, 2), (40, 5, 0, 1)],
)
def test_empty_sizes(device, format, layout, kind, m, n, k, slices):
    """With K = 0 the result is the bias."""
    layouts = {"w_scale_layout": layout, "x_scale_layout": layout}
    for bias in (None, "row"):
        check(Case(format, m, n, k, slices, bias=bias, **layouts, **kind), device)


@each_layout
def test_typed_operands_imply_the_format(device, format, layout):
    case = Case(format, 3, 16, 64, x="packed", w_scale_layout=layout, x_scale_layout=layout)
    operands = case.build(device)
    arguments = operands.arguments()
    codes = {name: arguments[name].view(torch.float4_e2m1fn_x2) for name in ("x", "w")}
    for name in ("x_scale", "w_scale"):
        scale = {name: arguments[name].view(SCALE_DTYPE[format])}
        operands.assert_close(operands.run(format=None, **codes, **scale))


@each_layout
@pytest.mark.parametrize("k", [0, 96, 512])
def test_size_implies_the_format(device, format, layout, k):
    operands = Case(format, 3, 16, k, w_scale_layout=layout).build(device)
    operands.assert_close(operands.run(format=None))


@each_format
def test_x_scale_settles_an_ambiguous_size(device, format):
    operands = Case(format, 3, 16, 64, x="packed", w_scale_layout="blocked").build(device)
    operands.assert_close(operands.run(format=None))


@pytest.mark.parametrize("shape", [(-1,), (2, -1), (4, 32, -1, 2)])
def test_tiled_scales_have_any_shape(device, shape):
    operands = Case("nvfp4", 2, 130, 80, slices=2, w_scale_layout="blocked").build(device)
    operands.assert_close(operands.run(w_scale=operands.arguments()["w_scale"].view(shape)))


@each_kind
@pytest.mark.parametrize(("op", "m"), [("gemv", 1), ("gemm", 40)])
@pytest.mark.parametrize("streams", [1, 2, 8, 1000])
def test_streams(device, kind, op, m, streams):
    epilogue = {"w_global_scale": "row", "bias": "row"}
    layouts = {"w_scale_layout": "blocked", "x_scale_layout": "blocked"}
    operands = Case("nvfp4", m, 72, 512, 5, op=op, **epilogue, **layouts, **kind).build(device)
    operands.assert_close(operands.run(streams=streams))


@each_kind
@pytest.mark.parametrize(("op", "m"), [("gemv", 1), ("gemm", 7), ("gemm", 300)])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_out_equals_the_returned_result(device, kind, op, m, dtype):
    operands = Case("mxfp4", m, 24, 128, 2, op=op, out_dtype=dtype, **kind).build(device)
    expected = operands.run()
    out = torch.full_like(expected, math.nan)
    assert run_into(out, operands) is None
    assert_equal(out, expected)


@each_kind
def test_inputs_are_left_alone(device, kind):
    operands = Case("nvfp4", 5, 24, 128, w_global_scale="row", bias="row", **kind).build(device)
    tensors = [value for value in operands.arguments().values() if torch.is_tensor(value)]
    before = [tensor.view(torch.uint8).clone() for tensor in tensors]
    operands.run()
    assert_equal([tensor.view(torch.uint8) for tensor in tensors], before)


@each_format
@each_kind
@pytest.mark.parametrize("m", [1, 16, 70])
def test_repeatable(device, format, kind, m):
    """A long K and few rows invite splitting K, which must not make the order of sums vary."""
    operands = Case(format, m, 128, 3584, out_dtype=torch.float32, **kind).build(device)
    first, *others = (operands.run() for _ in range(10))
    assert all(torch.equal(first, other) for other in others)
