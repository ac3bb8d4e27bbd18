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
from torch_fp4._gate_gradient import gate_gradient
from torch_fp4.ops import library

_WEIGHT_TENSORS = ("w", "w_scale", "w_global_scale")
_WEIGHT_OPTIONS = ("format", "w_layout", "w_scale_layout")
_GATE_OPTIONS = ("interleaved", "alpha", "limit", "up_shift")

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
        ctx.gives_x = "x" in ctx.wanted and inputs[0].dtype in FLOAT_DTYPES
        _save(ctx, options, inputs, ("offsets", *(_WEIGHT_TENSORS if ctx.gives_x else ())))
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _gradients_of_sums(ctx, grads[0], _saved(ctx))


class _GatedDerivative(_NoDerivative):
    """Saves its inputs and computes the gates and ups again, so they never outlive a pass."""

    @staticmethod
    def forward(
        ctx: Any, op: OpOverload, keys: DispatchKeySet, options: dict[str, Any], *inputs: Any
    ) -> Any:
        result = _NoDerivative.forward(ctx, op, keys, options, *inputs)
        ctx.gives_x = "x" in ctx.wanted
        _save(ctx, options, inputs, ctx.names)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad, saved = grads[0], _saved(ctx)
        product = torch.ops.fp4.grouped_gemm if "offsets" in saved else torch.ops.fp4.gemm
        # What separate ops would pass on. On a GPU a wider type would triple the product after it.
        dtype = torch.promote_types(grad.dtype, saved["x"].dtype)
        with torch._C._DisableAutocast():
            sums = product.default(
                **saved, **_chosen(ctx, _WEIGHT_OPTIONS), out_dtype=torch.float32
            )
            grad = gate_gradient(grad, sums, dtype, **_chosen(ctx, _GATE_OPTIONS))
        del sums
        return _gradients_of_sums(ctx, grad, saved)


def _save(ctx: Any, options: dict[str, Any], inputs: Sequence[Any], names: Sequence[str]) -> None:
    kept = {name: input for name, input in zip(ctx.names, inputs, strict=True) if name in names}
    ctx.options, ctx.saved_names = options, list(kept)
    ctx.save_for_backward(*kept.values())


def _saved(ctx: Any) -> dict[str, Any]:
    """Call it once in a pass: activation checkpointing unpacks a tensor only once."""
    return dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))


def _chosen(ctx: Any, names: Sequence[str]) -> dict[str, Any]:
    return {name: ctx.options[name] for name in names if name in ctx.options}


def _gradients_of_sums(ctx: Any, grad: Tensor, saved: dict[str, Any]) -> tuple[Tensor | None, ...]:
    """All the gradients, from that of `x @ w.T + bias`."""
    fp4, offsets, known = torch.ops.fp4, saved.get("offsets"), {}
    if ctx.gives_x:
        weight = [saved.get(name) for name in _WEIGHT_TENSORS]
        options = _chosen(ctx, _WEIGHT_OPTIONS) | {"dtype": ctx.wanted["x"][1]}
        if offsets is None:
            known["x"] = fp4._input_gradient.default(grad, *weight, **options)
        else:
            known["x"] = fp4._grouped_input_gradient.default(grad, *weight, offsets, **options)
    if "bias" in ctx.wanted:
        rows = grad if offsets is None else fp4._sum_groups.default(grad, offsets)
        known["bias"] = _bias_gradient(rows, *ctx.wanted["bias"])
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


_fp4 = torch.ops.fp4
for _product in (_fp4.gemm, _fp4.gemv, _fp4.grouped_gemm):
    _register_functional(_product.default, _ProductDerivative)
for _product in (_fp4.swiglu, _fp4.grouped_swiglu):
    _register_functional(_product.default, _GatedDerivative)
for _op in (_fp4.dequantize, _fp4._input_gradient, _fp4._grouped_input_gradient, _fp4._sum_groups):
    _register_functional(_op.default, _NoDerivative)
_register_out(_fp4.gemm.out)
_register_out(_fp4.gemv.out)
# Its results are integers, which carry no gradient.
library.impl("quantize", torch.library.fallthrough_kernel, "Autograd")
