"""The overlap tests of csrc/binding/overlap.h, which explains them, for tensors without data."""

from torch import Tensor

from torch_fp4._private_names.torch import is_alias_of


def may_overlap_itself(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    dims = list(enumerate(zip(tensor.shape, tensor.stride(), strict=True)))
    for outer, (size, stride) in dims:
        span = sum((n - 1) * step for inner, (n, step) in dims if inner != outer and step <= stride)
        if size > 1 and stride <= span:
            return True
    return False


def _span_bytes(tensor: Tensor, period: int = 0) -> int:
    span = tensor.element_size()
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        step = stride * tensor.element_size()
        if period == 0 or step % period != 0:
            span += (size - 1) * step
    return span


def _offset_bytes(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def may_overlap(out: Tensor, input: Tensor) -> bool:
    shares_storage = is_alias_of(out, input)
    if not shares_storage or out.numel() == 0 or input.numel() == 0:
        return False
    distance = _offset_bytes(input) - _offset_bytes(out)
    if distance >= _span_bytes(out) or -distance >= _span_bytes(input):
        return False
    for stride in out.stride():
        period = stride * out.element_size()
        if period == 0:
            continue
        phase = distance % period
        if phase >= _span_bytes(out, period) and phase + _span_bytes(input, period) <= period:
            return False
    return True
