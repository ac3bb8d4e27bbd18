"""Random combinations of everything that the other tests vary one at a time."""

import dataclasses
import math
from contextlib import nullcontext

import hypothesis
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from vocabulary import (
    FLOAT_DTYPES,
    FORMATS,
    FORMATS_AND_LAYOUTS,
    KINDS,
    SCALE_DTYPE,
    WEIGHT_ONLY_KINDS,
    assert_equal,
    run_into,
)

from torch_fp4 import batch_invariant
from torch_fp4._native import cpu, planner
from torch_fp4._testing import reference
from torch_fp4._testing.cases import GATES, Case

fp4 = torch.ops.fp4
# Derandomised, so that a failure belongs to the change that is being tested.
quick = settings(
    max_examples=150,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


@pytest.fixture
def for_all(seed, examples):
    """Runs a check on values of the strategies, as many times over as `--examples` asks."""

    def run(check, **strategies):
        hypothesis.seed(seed)(settings(quick, max_examples=examples)(given(**strategies)(check)))()

    return run


def one_of(*values):
    return st.sampled_from(values)


def sizes(largest):
    return st.integers(0, largest // 15) | st.integers(1, largest)


def lengths_of_k(format):
    return (st.integers(0, 40) | st.integers(1, 130)).map(reference.BLOCK_SIZE[format].__mul__)


@st.composite
def plain_cases(draw):
    format, op = draw(one_of(*FORMATS)), draw(one_of("gemm", "gemm", "gemv"))
    m = 1 if op == "gemv" else draw(sizes(300))
    n, k = draw(sizes(300)), draw(lengths_of_k(format))
    w_layout = draw(one_of("row", "row", "row", "aiter"))
    if w_layout == "aiter":
        n, k = n - n % 16, k - k % 64
    slices = draw(one_of(None, None, None, 1, 2, 3, 0))
    layouts = one_of(*reference.SCALE_LAYOUTS[format])
    options = {"w_scale_layout": draw(layouts), "x_scale_layout": draw(layouts)}
    options |= draw(one_of(*KINDS.values()))
    return Case(format, m, n, k, slices, op=op, w_layout=w_layout, **options)


@st.composite
def grouped_or_gated_cases(draw):
    format, gate = draw(one_of(*FORMATS)), draw(one_of(None, None, *GATES))
    groups = st.lists(st.integers(0, 2) | sizes(150), min_size=1, max_size=6).map(tuple)
    group_sizes = draw(groups if gate is None else st.none() | groups)
    # The offsets may end before the rows do, or after.
    m = max(0, sum(group_sizes) + draw(one_of(0, 0, 3, -2))) if group_sizes else draw(sizes(300))
    n, k = 2 * draw(sizes(150)) if gate else draw(sizes(300)), draw(lengths_of_k(format))
    kind = draw(one_of(KINDS["bfloat16"], *WEIGHT_ONLY_KINDS.values()))
    return Case(format, m, n, k, group_sizes=group_sizes, gate=gate, **kind)


@st.composite
def cases(draw):
    case = draw(plain_cases() | grouped_or_gated_cases())
    extents = one_of(None, "tensor", "row", *(("slice", "shared_row") if case.w_rows[1:] else ()))
    return dataclasses.replace(
        case,
        w_global_scale=draw(extents),
        x_global_scale=draw(extents) if case.has_narrow_x else None,
        bias=draw(one_of(None, "row", "shared_row")),
        out_dtype=draw(one_of(None, *FLOAT_DTYPES)),
        seed=draw(st.integers(0, 1000)),
    )


@dataclasses.dataclass(frozen=True)
class Placement:
    """How a tensor lies in memory that ends with it, and otherwise has every bit set."""

    offset: int = 0
    step: int = 1
    padding: int = 0  # after each dimension
    order: tuple[int, ...] = (0, 1, 2)  # of the last three dimensions, from the fastest

    def of(self, tensor):
        strides, stride = [0] * tensor.dim(), self.step
        for dim in (-1 - index for index in self.order if index < tensor.dim()):
            strides[dim], stride = stride, stride * max(1, tensor.shape[dim]) + self.padding
        last = sum(max(0, n - 1) * step for n, step in zip(tensor.shape, strides, strict=True))
        size = (self.offset + last + 1) * tensor.element_size()
        memory = torch.full((size,), 0xFF, dtype=torch.uint8, device=tensor.device)
        return (
            memory.view(tensor.dtype).as_strided(tensor.shape, strides, self.offset).copy_(tensor)
        )


offsets = one_of(0, 1, 2, 4, 8, 16, 48)
placements = st.builds(Placement, one_of(0, 16), padding=one_of(0, 16, 64)) | st.builds(
    Placement, offsets, one_of(1, 1, 2), offsets, st.permutations([0, 1, 2]).map(tuple)
)
TENSORS = ("x", "w", "w_scale", "x_scale", "w_global_scale", "x_global_scale", "bias", "offsets")
# Most tensors stay as they are, or the fastest kernels would seldom be reached.
some_placements = st.dictionaries(one_of(*TENSORS), placements, max_size=4)


def kernels_of(device):
    if device == "cpu":
        return one_of(*cpu.isas())
    plans = st.tuples(one_of(*planner.kernels(planner.current_card())), one_of("", "", "k_split=3"))
    return st.none() | plans.map(" ".join)


def selected(kernel, device):
    if kernel is None:
        return nullcontext()
    return cpu.force_isa(kernel) if device == "cpu" else planner.force(kernel)


def placed_arguments(operands, placed, typed):
    case, arguments = operands.case, operands.arguments()
    for name, placement in placed.items():
        if arguments.get(name) is not None:
            is_tiled = arguments.get(f"{name}_layout", "row") != "row" and name != "w"
            arguments[name] = (Placement(placement.offset) if is_tiled else placement).of(
                arguments[name]
            )
    if typed:
        arguments["w"] = arguments["w"].view(torch.float4_e2m1fn_x2)
        arguments["w_scale"] = arguments["w_scale"].view(SCALE_DTYPE[case.format])
    return arguments


@pytest.mark.examples(200)
def test_any_product(device, for_all):
    def check(case, kernel, invariant, placed, typed, streams, out):
        operands = case.build(device)
        arguments = placed_arguments(operands, placed, typed)
        if case.op_name == case.op:
            arguments["streams"] = streams
        with selected(kernel, device), batch_invariant(invariant):
            result = operands.op(**arguments)
            operands.assert_close(result)
            if out and case.op_name == case.op:
                out = out.of(torch.full_like(result, math.nan))
                run_into(out, operands, **arguments)
                operands.assert_close(out)
                memory = out.new_empty(0).set_(out.untyped_storage())
                assert (~memory.isnan()).sum() == out.numel()

        tensors = {name: each for name, each in arguments.items() if torch.is_tensor(each)}
        traced = operands.op(**arguments | {name: tensors[name].to("meta") for name in tensors})
        assert (traced.shape, traced.dtype) == (result.shape, result.dtype)
        assert traced.stride() == result.stride()

    for_all(
        check,
        case=cases(),
        kernel=kernels_of(device),
        invariant=one_of(False, False, False, True),
        placed=some_placements,
        typed=st.booleans(),
        streams=one_of(0, 0, 2),
        out=st.none() | placements,
    )


@pytest.mark.examples(100)
def test_any_conversion(device, for_all):
    def check(format_and_layout, rows, dtype, is_scaled, kernel, places, data):
        format, layout = format_and_layout
        rule, k = data.draw(one_of(*reference.RULES[format])), data.draw(lengths_of_k(format))
        torch.manual_seed(k)
        octaves = 8 * torch.rand(*rows, 1, device=device) - 4
        x = (torch.randn(*rows, k, device=device) * octaves.exp2()).to(dtype)
        # Few bits, so that float32 holds each value and one rounding remains.
        global_scale = torch.randint(1, 256, rows, device=device) / 128 if is_scaled else None
        options = {"format": format, "global_scale": global_scale, "scale_layout": layout}
        with selected(kernel, device):
            codes, scale = fp4.quantize(places[0].of(x), rule=rule, **options)
            reference.assert_quantized((codes, scale), x, format, global_scale, rule, layout)
            scale = (places[1] if layout == "row" else Placement(places[1].offset)).of(scale)
            values = fp4.dequantize(places[2].of(codes), scale, dtype=dtype, **options)
        row_major = reference.quantize(x, format, global_scale, rule)
        assert_equal(values, reference.dequantize(*row_major, format, global_scale).to(dtype))

    for_all(
        check,
        format_and_layout=one_of(*FORMATS_AND_LAYOUTS),
        rows=st.tuples(sizes(300)) | st.tuples(st.integers(0, 3), sizes(135)),
        dtype=one_of(*FLOAT_DTYPES),
        is_scaled=st.booleans(),
        kernel=kernels_of(device) if device == "cpu" else st.none(),
        places=st.tuples(placements, placements, placements),
        data=st.data(),
    )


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
