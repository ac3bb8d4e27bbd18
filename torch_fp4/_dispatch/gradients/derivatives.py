"""The derivatives of the products, as autograd functions over the ops' own arguments."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import DispatchKeySet, Tensor

from torch_fp4._dispatch.gradients import input_gradient, missing  # noqa: F401
from torch_fp4._dispatch.gradients.gate import gate_gradient
from torch_fp4._dispatch.gradients.norm import norm_gradients
from torch_fp4._formats import FLOAT_DTYPES
from torch_fp4._private_names.torch import (
    AutoDispatchBelowAutograd,
    DisableAutocast,
    OpOverload,
    after_autograd_keyset,
)

_WEIGHT_TENSORS = ("w", "w_scale", "w_global_scale")
_WEIGHT_OPTIONS = ("format", "w_layout", "w_scale_layout")
_GATE_OPTIONS = ("interleaved", "alpha", "limit", "up_shift")
_NORM_OPTIONS = ("eps", "norm_shift")
_WITHOUT_GATE = {
    "fp4::swiglu": "gemm",
    "fp4::grouped_swiglu": "grouped_gemm",
    "fp4::norm_swiglu": "norm_gemm",
}


def below_autograd(
    op: OpOverload, keys: DispatchKeySet, options: dict[str, Any], *inputs: Tensor | None
) -> Any:
    with AutoDispatchBelowAutograd():
        return op.redispatch(keys & after_autograd_keyset, *inputs, **options)


class NoDerivative(torch.autograd.Function):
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
        return below_autograd(op, keys, options, *inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _in_order(ctx, grads[0], {})


def _in_order(ctx: Any, grad: Tensor, known: dict[str, Tensor]) -> tuple[Tensor | None, ...]:
    """What `backward` returns. A gradient that is wanted and not known raises when it runs."""
    unknown = {
        name: torch.ops.fp4._missing_gradient(grad, *like, f"{ctx.op_name} in {name}")
        for name, like in ctx.wanted.items()
        if name not in known
    }
    return None, None, None, *map((known | unknown).get, ctx.names)


class ProductDerivative(NoDerivative):
    """No gradient depends on x, so x is not saved, and `quantize_x` passes them through."""

    @staticmethod
    def forward(
        ctx: Any, op: OpOverload, keys: DispatchKeySet, options: dict[str, Any], *inputs: Any
    ) -> Any:
        result = NoDerivative.forward(ctx, op, keys, options, *inputs)
        ctx.gives_x = "x" in ctx.wanted and inputs[0].dtype in FLOAT_DTYPES
        _save(ctx, options, inputs, ("offsets", *(_WEIGHT_TENSORS if ctx.gives_x else ())))
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _gradients_of_sums(ctx, grads[0], _saved(ctx))


class NonlinearDerivative(ProductDerivative):
    """The gradients of a norm or a gate depend on the inputs, so it saves them all."""

    @staticmethod
    def forward(
        ctx: Any, op: OpOverload, keys: DispatchKeySet, options: dict[str, Any], *inputs: Any
    ) -> Any:
        result = NoDerivative.forward(ctx, op, keys, options, *inputs)
        ctx.gives_x = "x" in ctx.wanted
        _save(ctx, options, inputs, ctx.names)
        return result


class GatedDerivative(NonlinearDerivative):
    """Computes the gates and ups again, so that they never outlive a pass.

    It does so exactly: under `precision="fp8"` too, the gradients are those of the exact product.
    """

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad, saved = grads[0], _saved(ctx)
        product = getattr(torch.ops.fp4, _WITHOUT_GATE[ctx.op_name])
        # What separate ops would pass on. On a GPU a wider type would triple the product after it.
        dtype = torch.promote_types(grad.dtype, saved["x"].dtype)
        with DisableAutocast():
            sums = product.default(
                **saved, **_chosen(ctx, _WEIGHT_OPTIONS + _NORM_OPTIONS), out_dtype=torch.float32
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
    weight, options = [saved.get(name) for name in _WEIGHT_TENSORS], _chosen(ctx, _WEIGHT_OPTIONS)
    if "norm_weight" in saved and (ctx.gives_x or "norm_weight" in ctx.wanted):
        of_normed = fp4._input_gradient.default(grad, *weight, **options, dtype=torch.float32)
        inputs = saved["x"], saved["norm_weight"]
        both = norm_gradients(of_normed, *inputs, **_chosen(ctx, _NORM_OPTIONS))
        known = {name: both[name] for name in both if name in ctx.wanted}
    elif ctx.gives_x:
        options["dtype"] = ctx.wanted["x"][1]
        if offsets is None:
            known["x"] = fp4._input_gradient.default(grad, *weight, **options)
        else:
            known["x"] = fp4._grouped_input_gradient.default(grad, *weight, offsets, **options)
    if "bias" in ctx.wanted:
        rows = grad if offsets is None else fp4._sum_groups.default(grad, offsets)
        known["bias"] = _bias_gradient(rows, *ctx.wanted["bias"])
    if "residual" in ctx.wanted:
        known["residual"] = grad.to(ctx.wanted["residual"][1])
    return _in_order(ctx, grad, known)


def _bias_gradient(grad: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    # A bias of [L, N] keeps the first dimension. An empty list would make torch sum over all.
    token_dims = list(range(len(shape) - 1, grad.dim() - 1))
    return (grad.sum(token_dims, dtype=torch.float32) if token_dims else grad).to(dtype)
