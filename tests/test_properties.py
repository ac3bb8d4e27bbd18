"""Random combinations of everything that the other tests vary one at a time."""

import dataclasses

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from vocabulary import FLOAT_DTYPES, FORMATS, FORMATS_AND_LAYOUTS, KINDS, assert_equal, run_into

from torch_fp4._testing import reference
from torch_fp4._testing.cases import Case

fp4 = torch.ops.fp4
# Derandomised, so that a failure belongs to the change that is being tested.
quick = settings(
    max_examples=150,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


def one_of(*values):
    return st.sampled_from(values)


@st.composite
def cases(draw):
    format, op = draw(one_of(*FORMATS)), draw(one_of("gemm", "gemv"))
    m = 1 if op == "gemv" else draw(st.integers(0, 20) | st.integers(0, 300))
    n, k = draw(st.integers(0, 300)), draw(st.integers(0, 40)) * reference.BLOCK_SIZE[format]
    w_layout = draw(one_of("row", "row", "aiter"))
    if w_layout == "aiter":
        n, k = n - n % 16, k - k % 64
    slices = draw(st.none() | st.integers(0, 3))
    extents = one_of(None, "tensor", "row", *(() if slices is None else ("slice", "shared_row")))
    layouts = one_of(*reference.SCALE_LAYOUTS[format])
    case = Case(format, m, n, k, slices, op=op, w_layout=w_layout, **draw(one_of(*KINDS.values())))
    return dataclasses.replace(
        case,
        w_scale_layout=draw(layouts),
        x_scale_layout=draw(layouts),
        w_global_scale=draw(extents),
        x_global_scale=draw(extents) if case.has_narrow_x else None,
        bias=draw(one_of(None, "row", "shared_row")),
        out_dtype=draw(one_of(None, *FLOAT_DTYPES)),
        seed=draw(st.integers(0, 1000)),
    )


@quick
@given(case=cases(), streams=one_of(0, 2))
def test_any_product(device, case, streams):
    operands = case.build(device)
    result = operands.run(streams=streams)
    operands.assert_close(result)
    on_meta = {
        name: value.to("meta")
        for name, value in operands.arguments().items()
        if torch.is_tensor(value)
    }
    traced = operands.run(**on_meta)
    assert (traced.shape, traced.dtype) == (result.shape, result.dtype)
    assert traced.stride() == result.stride()


@quick
@given(
    values=st.lists(st.floats(width=32), min_size=1, max_size=8),
    global_scale=st.none() | st.floats(2.0**-40, 2.0**40, width=32),
    format_and_layout=one_of(*FORMATS_AND_LAYOUTS),
    data=st.data(),
)
def test_any_floats_quantize_as_the_reference_does(
    device, values, global_scale, format_and_layout, data
):
    format, layout = format_and_layout
    rule = data.draw(one_of(*reference.RULES[format]))
    x = torch.tensor(values, device=device)[:, None] * torch.linspace(-1, 1, 32, device=device)
    x = torch.cat([x, x.t().reshape(-1, 32)])
    if global_scale is not None:
        global_scale = x.new_tensor(global_scale)
    actual = fp4.quantize(x, format, global_scale, rule=rule, scale_layout=layout)
    reference.assert_quantized(actual, x, format, global_scale, rule, layout)


@quick
@given(
    strides=st.tuples(st.integers(0, 40), st.integers(0, 12)),
    offset=st.integers(0, 200),
    x_stride=one_of(16, 20, 32, 40),
)
def test_an_out_that_is_accepted_overlaps_nothing(strides, offset, x_stride):
    """The native and meta kernels also agree on which to accept."""
    operands = Case("nvfp4", 3, 4, 16, x="float32").build()

    def views(memory):
        return memory.as_strided((3, 16), (x_stride, 1), 64), memory.as_strided(
            (3, 4), strides, offset
        )

    def call_on_meta():
        x, out = views(torch.empty(400, device="meta"))
        run_into(out, operands, x=x, w=operands.w.to("meta"), w_scale=operands.w_scale.to("meta"))

    x, out = views(torch.zeros(400))
    try:
        run_into(out, operands, x=x.copy_(operands.x))
    except ValueError:
        with pytest.raises(ValueError, match="out must not overlap"):
            call_on_meta()
    else:
        call_on_meta()
        addresses = torch.cat([view.flatten() for view in views(torch.arange(400))])
        assert len(addresses.unique()) == len(addresses)
        operands.assert_close(out)
        assert_equal(x, operands.x)
