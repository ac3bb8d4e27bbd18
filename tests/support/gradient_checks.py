"""What the tests of gradients share."""

import dataclasses
import math

import torch

from torch_fp4._testing import reference
from torch_fp4._testing.cases import GATES
from torch_fp4._testing.memory import peak_bytes


def differentiable(case, device):
    operands = case.build(device)
    for leaf in (operands.x, operands.bias):
        if leaf is not None:
            leaf.requires_grad_()
    return operands


def backpropagate(operands, run):
    """Fills the leaves' gradients from a random one of the result, which it returns."""
    y = run(operands)
    grad = torch.randn_like(y)
    y.backward(grad)
    return grad


def assert_scratch_is_bounded(operands):
    y = operands.run()
    grad = torch.randn_like(y)
    peak = peak_bytes(
        lambda: torch.autograd.grad(y, operands.x, grad, retain_graph=True), y.device.type
    )
    assert 0 < peak - operands.x.nbytes < 64e6


def assert_rounded_once(actual, expected, magnitude, terms, error_before=0):
    """Within the error of a float32 sum, and of one rounding to the dtype of `actual`."""
    dtype = torch.finfo(actual.dtype)
    summation = (math.sqrt(terms) + 16) * 2**-23 * magnitude + error_before
    rounding = dtype.eps / 2 * (expected.abs() + summation).clamp(min=dtype.smallest_normal)
    assert actual.shape == expected.shape
    assert ((actual.double() - expected).abs() <= summation + rounding).all()


def pull_back(operands, of_sums, magnitudes=False):
    """The gradients of x and bias by autograd in float64, from that of the sums."""
    case, offsets = operands.case, operands.offsets
    x = operands.x.detach().double().requires_grad_()
    bias = operands.bias.detach().double().requires_grad_()
    w = reference.dequantize(operands.w, operands.w_scale, case.format, operands.w_global_scale)
    w = w.abs() if magnitudes else w
    if offsets is None:
        return torch.autograd.grad(x @ w.T + bias, (x, bias), of_sums)
    total, begin = x[:0].sum() + bias[:0].sum(), 0
    for group, offset in enumerate(offsets.tolist()):
        end = min(max(offset, begin), case.m)
        if begin < end:
            sums = x[begin:end] @ w[group].T + bias.expand(case.w_rows)[group]
            total = total + (sums * of_sums[begin:end]).sum()
        begin = end
    return torch.autograd.grad(total, (x, bias))


def through_gate(operands, grad):
    """The gradient of the sums, and how far the op's may lie from it."""
    gate = GATES[operands.case.gate]
    # The op's own sums decide what is clamped, and other tests hold them to the reference.
    plain = dataclasses.replace(operands.case, gate=None, out_dtype=torch.float32)
    with torch.no_grad():
        sums = dataclasses.replace(operands, case=plain).run().double()
    (exact,) = torch.autograd.grad(gate.apply(sums.requires_grad_()), sums, grad)
    # Either derivative is a float32 product of grad, the other operand and a factor near 1.
    gates, ups = (each.detach().abs() for each in gate.split(sums))
    slack = torch.zeros_like(exact)
    for half in gate.split(slack):
        half += 2**-21 * grad.abs() * (gates + 1) * (ups + 2)
    passed_on = torch.finfo(torch.promote_types(operands.x.dtype, operands.case.result_dtype))
    return exact, slack + passed_on.eps / 2 * exact.abs().clamp(min=passed_on.smallest_normal)


def assert_grouped_or_gated(operands, grad):
    case, grad = operands.case, grad.double()
    of_sums, slack = through_gate(operands, grad) if case.gate else (grad, torch.zeros_like(grad))
    leaves, terms = (operands.x, operands.bias), (case.n, case.m)
    expected = pull_back(operands, of_sums)
    magnitudes, errors = (pull_back(operands, each.abs(), True) for each in (of_sums, slack))
    for leaf, *checked in zip(leaves, expected, magnitudes, terms, errors, strict=True):
        assert_rounded_once(leaf.grad, *checked)
