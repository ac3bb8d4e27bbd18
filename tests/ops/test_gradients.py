"""The gradients of the products, against float64."""

import pytest
import torch
from gradient_checks import (
    assert_rounded_once,
    assert_scratch_is_bounded,
    backpropagate,
    differentiable,
)
from torch.utils.checkpoint import checkpoint
from vocabulary import SCALE_DTYPE, WEIGHT_ONLY_KINDS, assert_all, each_format, each_of, unit

from torch_fp4._dispatch.gradients import tiles
from torch_fp4._testing import reference
from torch_fp4._testing.cases import Case


def assert_gradients(operands, grad):
    case = operands.case
    w = reference.dequantize(operands.w, operands.w_scale, case.format, operands.w_global_scale)
    rows = grad.double().unsqueeze(-2) if case.op == "gemv" else grad.double()
    expected, magnitude = (each.view(operands.x.shape) for each in (rows @ w, rows.abs() @ w.abs()))
    assert_rounded_once(operands.x.grad, expected, magnitude, case.n)
    if operands.bias is not None:
        bias = operands.bias.detach().double().requires_grad_()
        spread = bias.unsqueeze(-2).expand(rows.shape)
        sums = (torch.autograd.grad(spread, bias, each)[0] for each in (rows, rows.abs()))
        assert_rounded_once(operands.bias.grad, *sums, case.m)


def check(case, device, run=lambda operands: operands.run()):
    operands = differentiable(case, device)
    assert_gradients(operands, backpropagate(operands, run))


@each_format
@each_of(WEIGHT_ONLY_KINDS)
@pytest.mark.parametrize("global_scale", [None, "tensor", "row"])
def test_dtypes_and_global_scales(device, format, kind, global_scale):
    check(Case(format, 9, 75, 96, w_global_scale=global_scale, bias="row", **kind), device)


@pytest.mark.parametrize(
    "case",
    [
        Case("nvfp4", 1, 24, 48, op="gemv", bias="row"),
        Case("nvfp4", 1, 24, 48, 3, op="gemv", bias="row", w_global_scale="slice"),
        Case("mxfp4", 1, 24, 64, 3, op="gemv", bias="shared_row", w_global_scale="row"),
        Case("nvfp4", 5, 24, 48, 3, bias="row", w_global_scale="shared_row"),
        Case("nvfp4", 5, 1, 16, 3, bias="shared_row", w_global_scale="row"),
        Case("nvfp4", 5, 24, 48, out_dtype=torch.float32, w_global_scale="tensor"),
        Case("mxfp4", 5, 24, 64, x="float32", out_dtype=torch.bfloat16),
        Case("nvfp4", 5, 24, 64, quantize_x=True, x_global_scale="row", w_global_scale="tensor"),
        Case("nvfp4", 0, 24, 64, bias="row"),
        Case("nvfp4", 5, 0, 64, bias="row"),
        Case("nvfp4", 5, 24, 0, bias="row"),
        Case("nvfp4", 5, 24, 64, 0, bias="shared_row"),
    ],
    ids=str,
)
def test_shapes_and_options(device, case):
    check(case, device)


@pytest.mark.parametrize(
    "case",
    [
        Case("nvfp4", 3, 1100, 1104, x="float32", w_global_scale="row"),
        Case("nvfp4", 3, 1100, 1104, 2, w_scale_layout="blocked", w_global_scale="slice"),
        Case("mxfp4", 3, 1072, 1088, w_layout="aiter", w_scale_layout="aiter"),
    ],
    ids=str,
)
def test_every_dimension_is_cut(device, case, monkeypatch):
    monkeypatch.setattr(tiles, "_SCRATCH_BYTES", 0)
    check(case, device)


@each_format
def test_typed_and_strided_weights_with_no_format(device, format):
    def run(operands):
        w = operands.w.mT.contiguous().mT.view(torch.float4_e2m1fn_x2)
        scale = operands.w_scale.mT.contiguous().mT.view(SCALE_DTYPE[format])
        return operands.run(x=operands.x.view(2, 3, 64), w=w, w_scale=scale, format=None).view(6, 8)

    check(Case(format, 6, 8, 64, bias="row"), device, run)


def test_float16_sums_beyond_its_range(device):
    operands = unit(Case("nvfp4", 2, 4096, 16, x="float16", w_global_scale="tensor"), device)
    operands.w.fill_(0x77)
    operands.w_scale.fill_(0x7E)
    operands.w_global_scale.fill_(2**-12)
    x = operands.x.requires_grad_()
    operands.run().sum().backward()
    assert_all(x.grad, 6 * 448)


def test_a_nan_reaches_only_what_depends_on_it(device):
    operands = differentiable(Case("nvfp4", 3, 8, 48, x="float32"), device)
    operands.w_scale[5, 1] = reference.NAN_SCALE["nvfp4"]
    grad = torch.ones(3, 8, device=device)
    grad[2, 0] = torch.nan
    operands.run().backward(grad)
    expected = torch.zeros(3, 48, dtype=torch.bool, device=device)
    expected[2] = expected[:, 16:32] = True
    assert torch.equal(operands.x.grad.isnan(), expected)


def test_lower_matmul_precision_changes_nothing(device):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        check(Case("nvfp4", 64, 128, 128, x="float32"), device)
    finally:
        torch.set_float32_matmul_precision(before)


def test_backward_inside_autocast(device):
    case = Case("nvfp4", 5, 24, 64, w_global_scale="tensor")
    operands = differentiable(case, device)
    x = operands.x.detach().float().requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        y = operands.run(x=x)
        grad = torch.randn_like(y)
        y.backward(grad)
    operands.x.grad = x.grad.bfloat16()
    assert_gradients(operands, grad)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(device, use_reentrant):
    def run(operands):
        return checkpoint(lambda x: operands.run(x=x), operands.x, use_reentrant=use_reentrant)

    check(Case("nvfp4", 5, 24, 64, w_global_scale="tensor", bias="row"), device, run)


@pytest.mark.parametrize("compiled", [False, True])
def test_only_the_packed_weight_is_saved(device, compiled):
    gemm, saved = torch.ops.fp4.gemm, []
    if compiled:
        torch.compiler.reset()
        gemm = torch.compile(lambda *inputs: torch.ops.fp4.gemm(*inputs), fullgraph=True)

    def run(operands):
        weight = operands.w, operands.w_scale, None, operands.w_global_scale
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            y = gemm(operands.x, *weight)
        addresses = {each.data_ptr() for each in weight if each is not None}
        assert {each.data_ptr() for each in saved} == addresses
        return y

    check(Case("nvfp4", 5, 24, 64, w_global_scale="tensor"), device, run)


def test_a_weight_changed_before_backward_is_noticed():
    operands = differentiable(Case("nvfp4", 5, 24, 64), "cpu")
    y = operands.run()
    operands.w.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def on_gpu(case):
    return pytest.param(case, "cuda", marks=pytest.mark.cuda)


@pytest.mark.parametrize(
    ("case", "device"),
    [
        (Case("nvfp4", 2, 40000, 1024, w_global_scale="row"), "cpu"),
        (Case("mxfp4", 2, 1024, 40000, w_layout="aiter", w_scale_layout="aiter"), "cpu"),
        (Case("nvfp4", 5000, 16, 4096, w_global_scale="tensor"), "cpu"),
        on_gpu(Case("nvfp4", 4096, 14336, 4096, w_global_scale="tensor")),
        on_gpu(Case("mxfp4", 4096, 4096, 14336)),
        on_gpu(Case("nvfp4", 5000, 28672, 2048, x="float32", w_global_scale="row")),
    ],
    ids=str,
)
def test_scratch_is_bounded(case, device):
    assert_scratch_is_bounded(differentiable(case, device))
    if device == "cuda":
        check(case, device)
