"""Any strides and alignment give the right result, and the usual ones cost no copy."""

import dataclasses
import math

import pytest
import torch
from vocabulary import (
    SCALE_DTYPE,
    UNIT_CODES,
    assert_all,
    assert_equal,
    each_format,
    each_kind,
    each_layout,
    each_m,
    run_into,
    unit,
)

from torch_fp4._testing import reference
from torch_fp4._testing.cases import Case

fp4 = torch.ops.fp4


def poisoned(like, *shape):
    """All bits set: NaN as a float or a scale, and -6 as a code."""
    count = math.prod(shape) * like.element_size()
    memory = torch.full((count,), 0xFF, dtype=torch.uint8, device=like.device)
    return memory.view(like.dtype).view(shape)


def offset(elements):
    return lambda t: poisoned(t, t.numel() + elements)[elements:].view(t.shape)


def padded_rows(elements):
    return lambda t: poisoned(t, *t.shape[:-1], t.shape[-1] + elements)[..., : t.shape[-1]]


def reversed_dims(t):
    return poisoned(t, *t.shape[::-1]).permute(*reversed(range(t.dim())))


VIEWS = {
    "offset_1": offset(1),
    "offset_8": offset(8),
    "rows_padded_1": padded_rows(1),
    "rows_padded_8": padded_rows(8),
    "rows_padded_32": padded_rows(32),
    "every_other": lambda t: poisoned(t, *t.shape, 2)[..., 1],
    "slices_inner": lambda t: poisoned(t, *t.transpose(0, -2).shape).transpose(0, -2),
    "reversed_dims": reversed_dims,
}
each_view = pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)


def moved(tensor, view):
    return view(tensor).copy_(tensor)


def copies_made(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return sum(event.name == "aten::copy_" for event in profile.events())


@each_view
@each_kind
@pytest.mark.parametrize(("format", "m"), [("nvfp4", 1), ("mxfp4", 6), ("nvfp4", 70)])
def test_each_input(device, view, kind, format, m):
    case = Case(format, m, 24, 256, slices=2, w_global_scale="row", bias="row", **kind)
    if case.has_narrow_x:
        case = dataclasses.replace(case, x_global_scale="row")
    operands = case.build(device)
    for name, value in operands.arguments().items():
        if torch.is_tensor(value):
            operands.assert_close(operands.run(**{name: moved(value, view)}))


@each_view
@each_format
def test_typed_inputs(device, view, format):
    operands = Case(format, 3, 16, 128, slices=2, w_layout="aiter").build(device)
    w = moved(operands.arguments()["w"], view).view(torch.float4_e2m1fn_x2)
    w_scale = moved(operands.w_scale, view).view(SCALE_DTYPE[format])
    operands.assert_close(operands.run(w=w, w_scale=w_scale))


@each_layout
@each_m
def test_misaligned_tiled_scales(device, format, layout, m):
    case = Case(format, m, 24, 512, x="packed", w_scale_layout=layout, x_scale_layout=layout)
    operands = case.build(device)
    arguments = operands.arguments()
    scales = {name: moved(arguments[name], offset(1)) for name in ("w_scale", "x_scale")}
    operands.assert_close(operands.run(**scales))


@each_kind
@each_m
@pytest.mark.parametrize("dim", [0, 1])
def test_expanded_inputs(device, kind, m, dim):
    operands = Case("nvfp4", m, 24, 128, slices=3, bias="row", **kind).build(device)
    for name in ("x", "w", "w_scale", "x_scale", "bias"):
        if (value := getattr(operands, name)) is not None:
            repeated = value.narrow(dim, 0, 1).expand(value.shape)
            expanded = dataclasses.replace(operands, **{name: repeated})
            expanded.assert_close(expanded.run())


@each_view
@each_m
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_out_is_written_and_its_gaps_are_not(device, view, m, dtype):
    operands = Case("nvfp4", m, 24, 64, slices=2, out_dtype=dtype).build(device)
    out = view(torch.empty(2, m, 24, dtype=dtype, device=device))
    run_into(out, operands)
    operands.assert_close(out)
    memory = out.new_empty(0).set_(out.untyped_storage())
    assert int(memory.isfinite().sum()) == out.numel()


def test_leading_dimensions_that_do_not_merge(device):
    operands = Case("nvfp4", 28, 10, 64, x="packed", x_global_scale="row").build(device)
    per_image = operands.x_global_scale.view(4, 7)[:, :1].clone()
    operands.x_global_scale.view(4, 7).copy_(per_image)

    def cropped(tensor):
        rows = tensor.view(4, 7, -1)
        return poisoned(rows, 4, 10, rows.shape[-1])[:, 3:].copy_(rows)

    out = cropped(torch.zeros(28, 10, dtype=torch.bfloat16, device=device))
    x, x_scale = cropped(operands.x), cropped(operands.x_scale)
    run_into(out, operands, x=x, x_scale=x_scale, x_global_scale=per_image)
    operands.assert_close(out.reshape(28, 10))


@pytest.mark.parametrize("x_first", [True, False])
def test_out_and_x_are_columns_of_one_matrix(device, x_first):
    operands = Case("nvfp4", 5, 64, 64).build(device)
    halves = operands.x.repeat(1, 2).chunk(2, dim=1)
    x, out = halves if x_first else halves[::-1]
    run_into(out, operands, x=x)
    operands.assert_close(out)
    assert_equal(x, operands.x)


@each_view
@each_layout
def test_conversions(device, view, format, layout):
    x, global_scale = torch.randn(2, 5, 96, device=device), torch.rand(2, 5, device=device) + 0.5
    codes, scale = reference.quantize(x, format, global_scale)
    laid_out = reference.swizzle_scales(scale, layout)
    x_view, global_view = moved(x, view), moved(global_scale, view)
    assert_equal(fp4.quantize(x_view, format, global_view, scale_layout=layout), (codes, laid_out))

    scale_view = moved(scale, view) if layout == "row" else laid_out
    values = fp4.dequantize(
        moved(codes, view), scale_view, global_view, format=format, scale_layout=layout
    )
    assert_equal(values, fp4.dequantize(codes, scale, global_scale, format=format))


def test_usual_views_are_not_copied():
    operands = Case("nvfp4", 6, 24, 128, w_global_scale="row", bias="row").build()
    x = operands.x
    views = [
        {"x": x.view(2, 3, 128)},
        {"x": x[::2]},
        {"x": moved(x, padded_rows(8))},
        {"x": x[:1].expand(6, 128)},
        {"x": x.as_strided((1, 3, 1, 128), (7, 128, 3, 1))},
        {"w": moved(operands.w, padded_rows(8)), "w_scale": moved(operands.w_scale, offset(1))},
        {"bias": moved(operands.bias, VIEWS["every_other"])},
        {"w_global_scale": moved(operands.w_global_scale, VIEWS["every_other"])},
    ]
    out = reversed_dims(x[:, :24])
    assert copies_made(lambda: [operands.run(**view) for view in views]) == 0
    assert copies_made(lambda: run_into(out, operands)) == 0
    misaligned = moved(x, offset(1))
    assert copies_made(lambda: operands.run(x=misaligned)) == 1


@pytest.mark.parametrize("slices", [None, 3])
def test_offsets_beyond_32_bits(device, slices):
    """Three rows, or slices, lie 2 GiB apart. The memory between them is never touched."""
    operands = Case("mxfp4", 3, 3, 64, slices, x="packed", out_dtype=torch.float16).build(device)
    memory = torch.empty(2**32 + 2**16, dtype=torch.uint8, device=device)

    def spread(tensor, start):
        strides = (2**31 // tensor.element_size(), *tensor.stride()[1:])
        return memory[start:].view(tensor.dtype).as_strided(tensor.shape, strides).copy_(tensor)

    names = ("x", "w", "x_scale", "w_scale")
    inputs = {name: spread(getattr(operands, name), 1024 * i) for i, name in enumerate(names)}
    out = spread(torch.zeros_like(operands.run()), 4096)
    run_into(out, operands, **inputs)
    operands.assert_close(out)


def test_weight_of_more_than_2_to_the_31_elements(device):
    n, k = 2**17 + 16, 2**14
    w = torch.zeros(n, k // 2, dtype=torch.uint8, device=device)
    w[-1] = UNIT_CODES
    row = unit(Case("mxfp4", 1, 1, k, op="gemv"), device)
    y = row.run(w=w, w_scale=row.w_scale.repeat(n, 1))
    assert_all(y[-1], k)
    assert_all(y[:-1], 0)
