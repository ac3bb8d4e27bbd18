"""Lack of memory raises what torch itself raises, which batch-size finders look for."""

import pytest
import torch

import torch_fp4  # noqa: F401

fp4 = torch.ops.fp4
HUGE = 2**24  # the square of it, in float32, exceeds any address space


def repeated(device, *shape, dtype=torch.uint8):
    """A tensor whose rows are all the same memory."""
    return torch.zeros(shape[-1], dtype=dtype, device=device).expand(shape)


def product(device, m, n, k):
    x = repeated(device, m, k, dtype=torch.float32)
    return x, repeated(device, n, k // 2), repeated(device, n, k // 32)


def result(device):
    return fp4.gemm, product(device, HUGE, HUGE, 32)


def gated_result(device):
    return fp4.swiglu, product(device, HUGE, 2 * HUGE, 32)


def converted_result(device):
    return fp4.dequantize, product(device, 1, HUGE, HUGE)[1:]


def scratch(device):
    """The rows of x are not dense, so it is copied."""
    x = torch.zeros((), device=device).expand(HUGE, HUGE)
    return fp4.gemm, (x, *product(device, 1, 1, HUGE)[1:])


def failure_of(call, *arguments, **options):
    """The error's type and its words, up to those on how much memory is free."""
    with pytest.raises(RuntimeError) as caught:
        call(*arguments, **options)
    return caught.type, str(caught.value).splitlines()[0].split(" GPU ")[0]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("too_large", [result, gated_result, converted_result, scratch])
def test_the_error_is_torchs_own(device, too_large, compiled):
    op, arguments = too_large(device)

    def call(*arguments):
        return op(*arguments)

    torch.compiler.reset()
    failure = failure_of(torch.compile(call, fullgraph=True) if compiled else call, *arguments)
    assert failure == failure_of(torch.empty, HUGE, HUGE, device=device)
    if device == "cuda":
        assert failure[0] is torch.OutOfMemoryError
        assert "out of memory. Tried to allocate" in failure[1]


def test_the_next_call_works(device):
    with torch.inference_mode():
        op, arguments = scratch(device)
        assert "allocate" in failure_of(op, *arguments)[1]
        x, w, w_scale = product(device, 2, 3, 32)
        assert fp4.gemm(x + 1, w + 0x22, w_scale + 127).tolist() == [[32] * 3] * 2
