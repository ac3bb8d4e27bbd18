"""Keeps autograd honest: no op has a derivative yet, and asking for one raises.

A forward pass works whatever requires a gradient. Under `inference_mode` torch skips the Autograd
kernels, and the ADInplaceOrView ones too when all tensors were made in that mode.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import DispatchKeySet, Tensor
from torch._ops import OpOverload
from torch.autograd import forward_ad

from torch_fp4.ops import library

# torch.compile traces the backward pass while it compiles the forward one. An op that raises only
# when given data lets that succeed, and leaves the error to whoever does call backward().
library.define("_missing_gradient(Tensor grad, SymInt[] size, ScalarType dtype, str op) -> Tensor")


def _no_derivative(op: str) -> NotImplementedError:
    return NotImplementedError(
        f"the derivative of {op} is not implemented. Detach its inputs, or multiply by "
        "torch.ops.fp4.dequantize(w, ...) with F.linear to differentiate in x."
    )


def _raise_for_gradient(grad: Tensor, size: Sequence[int], dtype: torch.dtype, op: str) -> Tensor:
    raise _no_derivative(op)


def _trace_gradient(grad: Tensor, size: Sequence[int], dtype: torch.dtype, op: str) -> Tensor:
    return grad.new_empty(size, dtype=dtype)


library.impl("_missing_gradient", _raise_for_gradient, "CompositeExplicitAutograd")
torch.library.register_fake("fp4::_missing_gradient", _trace_gradient, lib=library)


def _refuse_tangents(op: OpOverload, inputs: Sequence[Tensor | None]) -> None:
    # Forward mode ignores requires_grad, and would take a missing tangent for zero.
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(input).tangent is not None for input in inputs if input is not None
    ):
        raise _no_derivative(op.name())


def _below_autograd(
    op: OpOverload, keys: DispatchKeySet, options: dict[str, Any], *inputs: Tensor | None
) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & torch._C._after_autograd_keyset, *inputs, **options)


class _MissingGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: OpOverload, *rest: Any) -> Any:
        ctx.op_name = op.name()
        ctx.inputs = [
            (input.shape, input.dtype) if needed else None
            for input, needed in zip(rest, ctx.needs_input_grad[1:], strict=True)
        ]
        return _below_autograd(op, *rest)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(
            torch.ops.fp4._missing_gradient(grads[0], *input, ctx.op_name) if input else None
            for input in ctx.inputs
        )


def _register_functional(op: OpOverload) -> None:
    def kernel(keys: DispatchKeySet, *inputs: Tensor | None, **options: Any) -> Any:
        _refuse_tangents(op, inputs)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs):
            return _MissingGradient.apply(op, keys, options, *inputs)
        return _below_autograd(op, keys, options, *inputs)

    library.impl(op, kernel, "Autograd", with_keyset=True)


def _register_out(op: OpOverload) -> None:
    """One Python kernel does the work of both keys, as each costs microseconds."""

    def kernel(keys: DispatchKeySet, *inputs: Tensor | None, out: Tensor, **options: Any) -> None:
        if out.requires_grad:
            raise ValueError("out must not require a gradient, got a tensor that does")
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs):
            name = next(
                argument.name
                for argument, input in zip(op._schema.arguments, inputs, strict=False)
                if input is not None and input.requires_grad
            )
            raise ValueError(
                f"{name} must not require a gradient when out is given, got a tensor that does; "
                "detach it, or call under torch.no_grad()"
            )
        _refuse_tangents(op, inputs)
        with torch._C._AutoDispatchBelowADInplaceOrView():
            below = keys & torch._C._after_ADInplaceOrView_keyset
            op.redispatch(below, *inputs, out=out, **options)
        # Otherwise a backward pass that saved `out` would use the new values without a word.
        torch.autograd.graph.increment_version(out)

    library.impl(op, torch.library.fallthrough_kernel, "Autograd")
    library.impl(op, kernel, "ADInplaceOrView", with_keyset=True)


for _product in (torch.ops.fp4.gemm, torch.ops.fp4.gemv):
    _register_functional(_product.default)
    _register_out(_product.out)
_register_functional(torch.ops.fp4.dequantize.default)
# Its results are integers, which carry no gradient.
library.impl("quantize", torch.library.fallthrough_kernel, "Autograd")
