"""The gradients of grouped_gemm, swiglu and grouped_swiglu, against autograd in float64."""

import contextlib
import itertools
import math

import pytest
import torch
from gradient_checks import (
    assert_grouped_or_gated,
    assert_scratch_is_bounded,
    backpropagate,
    differentiable,
)
from torch.utils.checkpoint import checkpoint
from vocabulary import GROUPED_AND_GATED, WEIGHT_ONLY_KINDS, assert_all, assert_equal, each_of

from torch_fp4._dispatch.gradients import input_gradient, stacks, tiles
from torch_fp4._dispatch.gradients.groups import cut_into_bands
from torch_fp4._testing import reference
from torch_fp4._testing.cases import GATES, Case

each_op = pytest.mark.parametrize("op", GROUPED_AND_GATED.values(), ids=GROUPED_AND_GATED)
each_grouped_op = pytest.mark.parametrize("gate", [None, "gpt-oss"])


@pytest.fixture(
    params=["cpu", "cpu_in_bands", "cpu_as_hopper", pytest.param("cuda", marks=pytest.mark.cuda)]
)
def any_way(request, monkeypatch):
    """A device. The GPU's ways with groups are plain torch, so a CPU can run them too."""
    if request.param.startswith("cpu_"):
        monkeypatch.setattr(input_gradient, "_can_read", lambda offsets: False)
    if request.param == "cpu_as_hopper":
        monkeypatch.setattr(stacks, "_has_kernel", lambda device: True)
    return request.param.partition("_")[0]


def small(op, **options):
    return Case("nvfp4", 64, 40, 64, **{"w_global_scale": "tensor", "bias": "row"} | op | options)


def check(case, device, run=lambda operands: operands.run(), offsets=None):
    operands = differentiable(case, device)
    if offsets is not None:
        operands.offsets.copy_(torch.tensor(offsets))
    assert_grouped_or_gated(operands, backpropagate(operands, run))


@each_op
@each_of(WEIGHT_ONLY_KINDS)
@pytest.mark.parametrize("out_dtype", [None, torch.float32])
def test_dtypes(any_way, op, kind, out_dtype):
    check(small(op, out_dtype=out_dtype, **kind), any_way)


@pytest.mark.parametrize("gate", GATES)
def test_gates_with_leading_dimensions(device, gate):
    def run(operands):
        return operands.run(x=operands.x.view(2, 3, 64)).flatten(0, 1)

    check(Case("mxfp4", 6, 22, 64, x="float32", gate=gate, bias="row"), device, run)


@each_grouped_op
@pytest.mark.parametrize("global_scale", [None, "slice", "shared_row", "row"])
@pytest.mark.parametrize("bias", ["shared_row", "row"])
def test_global_scales_and_bias(any_way, gate, global_scale, bias):
    options = {"gate": gate, "w_global_scale": global_scale, "bias": bias}
    check(Case("mxfp4", 20, 22, 96, group_sizes=(5, 0, 13), **options), any_way)


@each_grouped_op
@pytest.mark.parametrize(
    ("m", "n", "k", "offsets"),
    [
        (0, 8, 32, [0, 0]),
        (5, 0, 32, [2, 5]),
        (5, 8, 0, [2, 5]),
        (5, 8, 32, []),
        (5, 8, 32, [0, 0]),
        (3, 8, 32, [0, 0, 1, 1, 1, 3, 3]),
        (300, 8, 32, [1, 298, 299, 300]),
        (40, 8, 32, [index // 8 for index in range(300)]),
        (12, 8, 32, [-(2**31), 7, 3, 2**31 - 1, 9]),
    ],
)
def test_shapes_and_routings(any_way, gate, m, n, k, offsets):
    case = Case("nvfp4", m, n, k, group_sizes=(0,) * len(offsets), gate=gate, bias="row")
    check(case, any_way, offsets=offsets)


@pytest.mark.parametrize("groups", [1, 2, 9])
@pytest.mark.parametrize("largest", [1, 3, 20])
def test_bands_hold_each_row_once(groups, largest):
    for sizes, spare_rows in zip(
        torch.randint(largest + 1, (30, groups)), itertools.cycle([0, 0, 5])
    ):
        rows = max(int(sizes.sum()) + spare_rows, 1)
        bands = cut_into_bands(sizes.cumsum(0).int(), rows)
        is_used = bands.rows < rows
        owners = bands.groups[:, None].expand_as(is_used)
        assert_equal(bands.rows[is_used], torch.arange(sizes.sum()))
        assert_equal(owners[is_used], torch.repeat_interleave(sizes))
        assert len(bands.groups) < 2 * groups


def test_every_dimension_is_cut(any_way, monkeypatch):
    monkeypatch.setattr(tiles, "_SCRATCH_BYTES", 0)
    case = Case("nvfp4", 4, 1040, 1056, group_sizes=(3, 1), w_global_scale="row", bias="row")
    check(case, any_way)


def test_a_stack_is_cut_into_columns_and_takes_any_gradient(any_way, monkeypatch):
    """The gradient of a sum has no strides, and that of a slice no alignment."""
    monkeypatch.setattr(tiles, "_SCRATCH_BYTES", 2 * 64 * (3 * 24 + 21))
    case = Case("nvfp4", 21, 24, 176, group_sizes=(5, 0, 13), bias="row")
    values = torch.randn(21 * 24 + 1, dtype=torch.bfloat16, device=any_way)
    for grad in (values[0].expand(21, 24), values[1:].view(21, 24), values[:-1].view(24, 21).T):
        operands = differentiable(case, any_way)
        operands.run().backward(grad)
        assert_grouped_or_gated(operands, grad)


@each_grouped_op
def test_nan_stays_in_its_group_and_unused_rows_get_zero(any_way, gate):
    case = Case("nvfp4", 9, 8, 32, group_sizes=(2, 0, 4, 0), gate=gate, bias="row")
    operands = differentiable(case, any_way)
    operands.w_scale[1::2] = reference.NAN_SCALE["nvfp4"]
    operands.x.detach()[6:] = math.nan
    y = operands.run()
    grad = torch.ones_like(y)
    grad[6:] = grad[1] = math.nan
    y.backward(grad)
    assert operands.x.grad.isnan().any(1).tolist() == [False, True, *[False] * 7]
    assert operands.bias.grad.isnan().any(1).tolist() == [True, False, False, False]
    assert_all(operands.x.grad[6:], 0)
    assert_all(operands.bias.grad[1::2], 0)


@each_op
@pytest.mark.parametrize("name", ["x", "bias"])
def test_one_gradient_alone_has_the_same_bits(device, op, name):
    operands = differentiable(small(op), device)
    operands.run().sum().backward()
    other = "bias" if name == "x" else "x"
    y = operands.run(**{other: getattr(operands, other).detach()})
    leaf = getattr(operands, name)
    assert_equal(torch.autograd.grad(y.sum(), leaf)[0], leaf.grad)


@each_op
def test_backward_inside_autocast(device, op):
    operands = differentiable(small(op), device)
    x = operands.x.detach().float().requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        y = operands.run(x=x)
    grad = torch.randn_like(y)
    with torch.autocast(device, torch.float16):
        y.backward(grad)
    operands.x.grad = x.grad.bfloat16()
    assert_grouped_or_gated(operands, grad)


@each_op
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(device, op, use_reentrant):
    def run(operands):
        return checkpoint(lambda x: operands.run(x=x), operands.x, use_reentrant=use_reentrant)

    check(small(op), device, run)


@each_op
@pytest.mark.parametrize("compiled", [False, True])
def test_only_inputs_are_saved(device, op, compiled):
    def run(operands):
        function, saved = operands.op, []
        if compiled:
            torch.compiler.reset()
            inner, options = function, {"backend": "aot_eager_decomp_partition", "fullgraph": True}
            function = torch.compile(lambda **arguments: inner(**arguments), **options)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            y = function(**operands.arguments())
        needed = [operands.w, operands.w_scale, operands.w_global_scale, operands.offsets]
        needed += [operands.x, operands.bias] if operands.case.gate else []
        assert {t.data_ptr() for t in saved} == {t.data_ptr() for t in needed if t is not None}
        return y

    check(small(op), device, run)


@each_op
def test_opcheck(device, op):
    operands = differentiable(small(op), device)
    options = operands.arguments()
    inputs = [options.pop(name) for name in list(options) if torch.is_tensor(options[name])]
    report = torch.library.opcheck(operands.op.default, tuple(inputs), options)
    assert set(report.values()) == {"SUCCESS"}


@each_op
def test_other_derivatives_raise(op):
    operands = differentiable(small(op, x="float32"), "cpu")
    y = operands.run(w_global_scale=torch.ones(1, requires_grad=True))
    with pytest.raises(NotImplementedError, match=f"{operands.case.op_name} in w_global_scale"):
        y.sum().backward()
    (first,) = torch.autograd.grad(operands.run().square().sum(), operands.x, create_graph=True)
    with pytest.raises(NotImplementedError, match="The products have first derivatives"):
        first.sum().backward()


@pytest.mark.parametrize(
    "case",
    [
        Case("mxfp4", 2, 20000, 1024, group_sizes=(0, 2), w_global_scale="row"),
        Case("nvfp4", 9000, 16, 2048, group_sizes=(8990, 10), w_global_scale="slice"),
    ],
    ids=str,
)
def test_scratch_is_bounded(any_way, case):
    assert_scratch_is_bounded(differentiable(case, any_way))


@pytest.mark.cuda
def test_experts_of_a_real_size():
    case = Case("mxfp4", 4096, 5760, 2880, group_sizes=(3000, 0, 96, 900), bias="row")
    assert_scratch_is_bounded(differentiable(case, "cuda"))
    check(case, "cuda")


@contextlib.contextmanager
def host_never_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@each_op
@pytest.mark.parametrize(("x", "global_scale"), [("float32", "row"), ("bfloat16", None)])
def test_backward_is_asynchronous_and_repeatable(op, x, global_scale):
    operands = differentiable(small(op, x=x, w_global_scale=global_scale), "cuda")
    y = operands.run()
    grad, leaves = torch.randn_like(y), (operands.x, operands.bias)
    first = torch.autograd.grad(y, leaves, grad, retain_graph=True)
    with host_never_waits():
        second = torch.autograd.grad(y, leaves, grad)
    assert_equal(second, first)
