"""grouped_gemm, swiglu and grouped_swiglu against the float64 reference."""

import dataclasses
import math

import pytest
import torch
from vocabulary import (
    FLOAT_DTYPES,
    GROUPED_AND_GATED,
    GROUPS,
    WEIGHT_ONLY_KINDS,
    assert_all,
    assert_equal,
    check,
    each_format,
    each_m,
    each_of,
    unit,
)

from torch_fp4._testing import reference
from torch_fp4._testing.cases import GATES, Case

EPILOGUE = {"w_global_scale": "row", "bias": "row"}
INT32 = torch.iinfo(torch.int32)

each_gate = pytest.mark.parametrize("gate", GATES)
each_grouped_op = pytest.mark.parametrize("gate", [None, "halves", "gpt-oss"])
each_op = pytest.mark.parametrize("op", GROUPED_AND_GATED.values(), ids=GROUPED_AND_GATED)


def grouped(format, sizes, n=72, k=320, spare_rows=0, **options):
    return Case(format, sum(sizes) + spare_rows, n, k, group_sizes=tuple(sizes), **options)


def with_offsets(operands, offsets):
    return dataclasses.replace(operands, offsets=operands.offsets.new_tensor(offsets))


def run_on_dirty_memory(operands):
    """The result most likely gets memory that has just held NaN."""
    like = {"dtype": operands.case.result_dtype, "device": operands.x.device}
    shape = operands.expected.shape
    dirt = [torch.full(shape, math.nan, **like) for _ in range(4)]
    del dirt
    return operands.op(**operands.arguments())


@each_format
@each_gate
@each_m
def test_gates(format, gate, m, device):
    # Neither half of w is a whole number of tiles.
    check(Case(format, m, 2 * 83, 352, gate=gate, out_dtype=torch.float32, **EPILOGUE), device)


@each_gate
@pytest.mark.parametrize(("n", "k"), [(2, 16), (6, 48), (256, 256), (1026, 1040), (64, 4112)])
@pytest.mark.parametrize("m", [2, 70])
def test_gated_shapes(gate, m, n, k, device):
    check(Case("nvfp4", m, n, k, gate=gate, bias="row"), device)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("gate", "up", "options", "expected"),
    [
        (2, 3, {}, 6 / (1 + math.exp(-2))),
        (2, 3, {"alpha": -0.5, "up_shift": 0.25}, 6.5 / (1 + math.exp(1))),
        (9, 8, {"limit": 7.0, "up_shift": 1.0}, 56 / (1 + math.exp(-7))),
        (-9, -8, {"limit": 7.0}, 63 / (1 + math.exp(9))),  # a gate has no lower limit
        (9, 8, {"limit": math.inf, "alpha": 0.0}, 36),
        (-1000, 8, {}, 0),
        (1000, 8, {}, 8000),
    ],
)
def test_gate_by_hand(gate, up, options, expected, interleaved, device):
    operands = unit(Case("mxfp4", 1, 4, 32, x="float32", gate="halves"), device)
    sums = [gate, up, gate, up] if interleaved else [gate, gate, up, up]
    bias = torch.tensor(sums, device=device) - 32.0
    actual = operands.run(bias=bias, interleaved=interleaved, **options)
    torch.testing.assert_close(actual, torch.full_like(actual, expected), rtol=4e-6, atol=0)


@pytest.mark.parametrize(
    "mistake", [{"alpha": 1.7}, {"limit": 7.01}, {"up_shift": 1.001}, {"interleaved": False}]
)
def test_the_bound_notices_a_slightly_wrong_gate(mistake):
    operands = Case("mxfp4", 9, 64, 256, x="float32", gate="gpt-oss", **EPILOGUE).build()
    with pytest.raises(AssertionError, match="elements are wrong"):
        operands.assert_close(operands.run(**mistake))


@pytest.mark.parametrize("shape", [(), (1,), (2, 3), (2, 0, 3)])
def test_swiglu_keeps_leading_dimensions(shape, device):
    operands = Case("nvfp4", math.prod(shape), 48, 64, gate="halves").build(device)
    actual = operands.run(x=operands.x.view(*shape, 64))
    assert actual.shape == (*shape, 24)
    operands.assert_close(actual.view(-1, 24))


@each_format
@each_grouped_op
@pytest.mark.parametrize(
    "sizes",
    [
        (5,),
        (1, 1, 1, 1),
        (8, 8, 8, 8),
        (0, 0, 9, 0, 0),
        (1, 0, 700, 2, 0, 11, 65),
        (130, 257, 128),
        tuple(index % 3 for index in range(33)),
        tuple(20 * (index % 97 == 5) + (index > 290) for index in range(300)),
    ],
    ids=lambda sizes: f"{sum(sizes)}_in_{len(sizes)}",
)
def test_groups(format, gate, sizes, device):
    n, k = (24, 64) if len(sizes) > 32 else (138, 288)
    check(grouped(format, sizes, n, k, gate=gate, out_dtype=torch.float32, **EPILOGUE), device)


@pytest.mark.parametrize(("n", "k"), [(1, 16), (7, 48), (256, 256), (515, 1040), (40, 4112)])
@pytest.mark.parametrize("sizes", [(1, 0, 2), (70, 3, 200)], ids=str)
def test_grouped_shapes(sizes, n, k, device):
    check(grouped("nvfp4", sizes, n, k, spare_rows=2, bias="row"), device)


@each_op
@each_of(WEIGHT_ONLY_KINDS)
@pytest.mark.parametrize("out_dtype", [None, *FLOAT_DTYPES])
def test_dtypes(op, kind, out_dtype, device):
    check(Case("nvfp4", 64, 40, 128, out_dtype=out_dtype, **op, **kind), device)


@each_grouped_op
@pytest.mark.parametrize("global_scale", [None, "tensor", "slice", "shared_row", "row"])
@pytest.mark.parametrize("bias", [None, "shared_row", "row"])
def test_global_scales_and_bias(gate, global_scale, bias, device):
    check(grouped("mxfp4", GROUPS, gate=gate, w_global_scale=global_scale, bias=bias), device)


@each_op
@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 32), (64, 0, 32), (64, 8, 0)])
def test_empty_dimensions(op, m, n, k, device):
    operands = Case("nvfp4", m, n, k, **op, **EPILOGUE).build(device)
    operands.assert_close(run_on_dirty_memory(operands))


@each_grouped_op
@pytest.mark.parametrize("sizes", [(), (0,), (0, 0, 0)], ids=str)
def test_no_rows_in_any_group(gate, sizes, device):
    operands = grouped("mxfp4", sizes, spare_rows=9, gate=gate, **EPILOGUE).build(device)
    actual = run_on_dirty_memory(operands)
    assert actual.shape == (9, 36 if gate else 72)
    assert_all(actual, 0)


@each_grouped_op
@pytest.mark.parametrize("m", [12, 300])
@pytest.mark.parametrize(
    ("offsets", "clamped"),
    [
        ([-5, 4, -1, 9], [0, 4, 4, 9]),
        ([9, 3, 7, 11], [9, 9, 9, 11]),
        ([10, 8, 5, 0], [10, 10, 10, 10]),
        ([2, 1000, 5, 7], [2, None, None, None]),
        ([INT32.min, 1, INT32.max, INT32.min], [0, 1, None, None]),
    ],
    ids=str,
)
def test_offsets_are_clamped(gate, m, offsets, clamped, device):
    operands = grouped("nvfp4", (0,) * 4, spare_rows=m, gate=gate, bias="row").build(device)
    tame = with_offsets(operands, [m if end is None else end for end in clamped])
    wild = with_offsets(operands, offsets)
    tame.assert_close(run_on_dirty_memory(wild))
    assert_equal(wild.expected, tame.expected)


@each_format
@each_grouped_op
@pytest.mark.parametrize(("sizes", "spare"), [((2, 0, 1, 0), 3), ((70, 0, 131, 0), 300)], ids=str)
def test_unused_rows_and_experts_may_hold_nan(format, gate, sizes, spare, device):
    operands = grouped(format, sizes, spare_rows=spare, gate=gate, **EPILOGUE).build(device)
    operands.x[-spare:] = math.nan
    operands.w_scale[1::2] = reference.NAN_SCALE[format]
    operands.w_global_scale[1::2] = math.nan
    operands.bias[1::2] = math.nan
    actual = run_on_dirty_memory(operands)
    assert actual.isfinite().all()
    assert_all(actual[-spare:], 0)
    operands.assert_close(actual)


@each_format
@each_op
def test_nan_reaches_exactly_what_depends_on_it(format, op, device):
    case = Case(format, sum(GROUPS), 72, 320, **op)
    operands = case.build(device)
    operands.x[19, 300] = math.nan  # the last row of a group
    expected = torch.zeros(case.m, 36 if case.gate else 72, dtype=torch.bool, device=device)
    expected[19] = True
    scale, rows = (operands.w_scale[0], 3) if case.group_sizes else (operands.w_scale, case.m)
    # A gate and an up, however they are stored: a limit must not swallow either.
    scale[[4, 41], 2] = reference.NAN_SCALE[format]
    expected[:rows, {None: [4, 41], "halves": [4, 5], "gpt-oss": [2, 20]}[case.gate]] = True
    actual = operands.run()
    assert_equal(actual.isnan(), expected)
    operands.assert_close(actual)


def spread(tensor, dim):
    """The same values in every second place along `dim`, from the second on."""
    doubled = tensor.repeat_interleave(2, dim).movedim(dim, 0)
    doubled[0::2] = 0
    return doubled[1::2].movedim(0, dim)


@each_op
@pytest.mark.parametrize("dim", [0, -1])
def test_any_strides(op, dim, device):
    operands = Case("nvfp4", 64, 72, 96, **op, **EPILOGUE).build(device)
    for name, value in operands.arguments().items():
        if isinstance(value, torch.Tensor):
            operands.assert_close(operands.run(**{name: spread(value, dim)}))


def test_expanded_experts_and_offsets(device):
    operands = grouped("mxfp4", (4, 0, 0), spare_rows=2).build(device)
    shared = {
        name: getattr(operands, name)[:1].expand_as(getattr(operands, name))
        for name in ("w", "w_scale", "offsets")
    }
    operands.assert_close(operands.run(**shared))


@each_op
def test_autocast(op, device):
    operands = Case("nvfp4", 64, 40, 64, x="float32", **op, **EPILOGUE).build(device)
    with torch.autocast(device, torch.bfloat16):
        actual = operands.run()
    assert_equal(actual, operands.run(x=operands.x.bfloat16()))


@each_op
def test_compiles_once_for_any_number_of_rows(op, device):
    torch.compiler.reset()
    operands = Case("mxfp4", 64, 40, 96, **op, **EPILOGUE).build(device)
    fixed = {name: value for name, value in operands.arguments().items() if name != "x"}
    function = operands.op

    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def compiled(x):
        return function(x, **fixed)

    operands.assert_close(compiled(operands.x))
    with torch.compiler.set_stance("fail_on_recompile"):
        for m in (7, 33):
            x = operands.x[:m].clone()
            assert_equal(compiled(x), operands.run(x=x))


@pytest.mark.cuda
@each_grouped_op
@pytest.mark.parametrize("m", [8, 600])
def test_one_graph_serves_any_routing(gate, m):
    operands = grouped("mxfp4", (m // 4,) * 4, 256, 512, gate=gate, **EPILOGUE).build("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = operands.run()
    for offsets in ([0, 0, 0, m], [m, m, m, m], [1, 1, 3, m - 2], [0, 0, 0, 0], [5, -1, 2 * m, 3]):
        routed = with_offsets(operands, offsets)
        operands.offsets.copy_(routed.offsets)
        actual.fill_(math.nan)
        graph.replay()
        routed.assert_close(actual)
