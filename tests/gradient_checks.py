"""What the tests of gradients share."""

import math

import torch


def differentiable(case, device):
    operands = case.build(device)
    for leaf in (operands.x, operands.bias):
        if leaf is not None:
            leaf.requires_grad_()
    return operands


def assert_rounded_once(actual, expected, magnitude, terms, error_before=0):
    """Within the error of a float32 sum, and of one rounding to the dtype of `actual`."""
    dtype = torch.finfo(actual.dtype)
    summation = (math.sqrt(terms) + 16) * 2**-23 * magnitude + error_before
    rounding = dtype.eps / 2 * (expected.abs() + summation).clamp(min=dtype.smallest_normal)
    assert actual.shape == expected.shape
    assert ((actual.double() - expected).abs() <= summation + rounding).all()
