"""The errors for derivatives that do not exist."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_fp4._private_names.torch import OpOverload
from torch_fp4.ops import library

# torch.compile traces the backward pass while it compiles the forward one. An op that raises only
# when given data lets that succeed, and leaves the error to whoever does call backward().
library.define("_missing_gradient(Tensor grad, SymInt[] size, ScalarType dtype, str of) -> Tensor")


def _no_derivative(of: str) -> NotImplementedError:
    return NotImplementedError(
        f"the derivative of {of} is not implemented. The products have first derivatives in "
        "reverse mode, in bfloat16, float16 or float32 x and in bias; detach other inputs."
    )


def _raise_for_gradient(grad: Tensor, size: Sequence[int], dtype: torch.dtype, of: str) -> Tensor:
    raise _no_derivative(of)


def _trace_gradient(grad: Tensor, size: Sequence[int], dtype: torch.dtype, of: str) -> Tensor:
    return grad.new_empty(size, dtype=dtype)


library.impl("_missing_gradient", _raise_for_gradient, "CompositeExplicitAutograd")
torch.library.register_fake("fp4::_missing_gradient", _trace_gradient, lib=library)


def refuse_tangents(op: OpOverload, inputs: Sequence[Tensor | None]) -> None:
    # Forward mode ignores requires_grad, and would take a missing tangent for zero.
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(input).tangent is not None for input in inputs if input is not None
    ):
        raise _no_derivative(f"{op.name()} in forward mode")
