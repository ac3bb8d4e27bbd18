"""The derivatives of the products in float x and in bias. Asking for any other raises.

A forward pass works whatever requires a gradient. Under `inference_mode` torch skips the Autograd
kernels, and the ADInplaceOrView ones too when all tensors were made in that mode.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import DispatchKeySet, Tensor
from torch._ops import OpOverload
from torch.autograd import forward_ad

from torch_fp4 import _input_gradient  # noqa: F401
from torch_fp4._formats import FLOAT_DTYPES
from torch_fp4.ops import library

_WEIGHT_TENSORS = ("w", "w_scale", "w_global_scale")
_WEIGHT_OPTIONS = ("format", "w_layout", "w_scale_layout")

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


def _refuse_tangents(op: OpOverload, inputs: Sequence[Tensor | None]) -> None:
    # Forward mode ignores requires_grad, and would take a missing tangent for zero.
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(input).tangent is not None for input in inputs if input is not None
    ):
        raise _no_derivative(f"{op.name()} in forward mode")


def _below_autograd(
    op: OpOverload, keys: DispatchKeySet, options: dict[str, Any], *inputs: Tensor | None
) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & torch._C._after_autograd_keyset, *inputs, **options)


class _NoDerivative(torch.autograd.Function):
    """Each gradient raises. A subclass gives those that it knows."""

    @staticmethod
    def forward(
        ctx: Any, op: OpOverload, keys: DispatchKeySet, options: dict[str, Any], *inputs: Any
    ) -> Any:
        ctx.op_name = op.name()
        # The dispatcher drops trailing arguments that have their defaults.
        ctx.names = [argument.name for argument in op._schema.arguments[: len(inputs)]]
        ctx.wanted = {
            name: (input.shape, input.dtype)
            for name, input, needed in zip(ctx.names, inputs, ctx.needs_input_grad[3:], strict=True)
            if needed
        }
        return _below_autograd(op, keys, options, *inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _in_order(ctx, grads[0], {})


def _in_order(ctx: Any, grad: Tensor, known: dict[str, Tensor]) -> tuple[Tensor | None, ...]:
    missing = {
        name: torch.ops.fp4._missing_gradient(grad, *like, f"{ctx.op_name} in {name}")
        for name, like in ctx.wanted.items()
        if name not in known
    }
    return None, None, None, *map((known | missing).get, ctx.names)


class _ProductDerivative(_NoDerivative):
    """Neither gradient depends on x, so x is not saved, and `quantize_x` passes them through."""

    @staticmethod
    def forward(
        ctx: Any, op: OpOverload, keys: DispatchKeySet, options: dict[str, Any], *inputs: Any
    ) -> Any:
        result = _NoDerivative.forward(ctx, op, keys, options, *inputs)
        given = dict(zip(ctx.names, inputs, strict=True))
        ctx.gives_x = "x" in ctx.wanted and given["x"].dtype in FLOAT_DTYPES
        if ctx.gives_x:
            ctx.options = {name: options[name] for name in _WEIGHT_OPTIONS if name in options}
            ctx.save_for_backward(*map(given.get, _WEIGHT_TENSORS))
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad, known = grads[0], {}
        if ctx.gives_x:
            known["x"] = torch.ops.fp4._input_gradient.default(
                grad, *ctx.saved_tensors, dtype=ctx.wanted["x"][1], **ctx.options
            )
        if "bias" in ctx.wanted:
            known["bias"] = _bias_gradient(grad, *ctx.wanted["bias"])
        return _in_order(ctx, grad, known)


def _bias_gradient(grad: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    # A bias of [L, N] keeps the first dimension. An empty list would make torch sum over all.
    token_dims = list(range(len(shape) - 1, grad.dim() - 1))
    return (grad.sum(token_dims, dtype=torch.float32) if token_dims else grad).to(dtype)


def _register_functional(op: OpOverload, derivative: type[_NoDerivative]) -> None:
    def kernel(keys: DispatchKeySet, *inputs: Tensor | None, **options: Any) -> Any:
        _refuse_tangents(op, inputs)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs):
            return derivative.apply(op, keys, options, *inputs)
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
    _register_functional(_product.default, _ProductDerivative)
    _register_out(_product.out)
for _product in (torch.ops.fp4.grouped_gemm, torch.ops.fp4.swiglu, torch.ops.fp4.grouped_swiglu):
    _register_functional(_product.default, _NoDerivative)
_register_functional(torch.ops.fp4.dequantize.default, _NoDerivative)
_register_functional(torch.ops.fp4._input_gradient.default, _NoDerivative)
# Its results are integers, which carry no gradient.
library.impl("quantize", torch.library.fallthrough_kernel, "Autograd")
