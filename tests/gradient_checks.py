"""What the tests of gradients share."""

import math

import torch
from torch.profiler import ProfilerActivity, profile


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


def peak_bytes(call, device):
    if device == "cuda":
        call()  # cuBLAS allocates its workspace once
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        call()
    events = recording.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return int(torch.tensor([size for _, size in changes]).cumsum(0).max())
