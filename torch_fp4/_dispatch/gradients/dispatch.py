"""The kernels that put each op on autograd's tape, or keep it off.

Under `inference_mode` torch skips the Autograd kernels, and the ADInplaceOrView ones too when all
tensors were made in that mode.
"""

from typing import Any

import torch
from torch import DispatchKeySet, Tensor

from torch_fp4._dispatch.gradients import batching
from torch_fp4._dispatch.gradients.derivatives import (
    GatedDerivative,
    NoDerivative,
    NonlinearDerivative,
    ProductDerivative,
    below_autograd,
)
from torch_fp4._dispatch.gradients.missing import refuse_tangents
from torch_fp4._dispatch.gradients.transforms import apply_at_this_level
from torch_fp4._private_names.torch import (
    AutoDispatchBelowADInplaceOrView,
    OpOverload,
    after_ADInplaceOrView_keyset,
    any_requires_grad,
    are_functorch_transforms_active,
)
from torch_fp4.ops import library


def _register_functional(op: OpOverload, derivative: type[NoDerivative]) -> None:
    def kernel(keys: DispatchKeySet, *inputs: Tensor | None, **options: Any) -> Any:
        refuse_tangents(op, inputs)
        if torch.is_grad_enabled() and any_requires_grad(*inputs):
            if are_functorch_transforms_active():
                return apply_at_this_level(derivative, op, keys, options, *inputs)
            return derivative.apply(op, keys, options, *inputs)
        return below_autograd(op, keys, options, *inputs)

    library.impl(op, kernel, "Autograd", with_keyset=True)
    batching.register(op)


def _register_out(op: OpOverload) -> None:
    """One Python kernel does the work of both keys, as each costs microseconds."""

    def kernel(keys: DispatchKeySet, *inputs: Tensor | None, out: Tensor, **options: Any) -> None:
        if out.requires_grad:
            raise ValueError("out must not require a gradient, got a tensor that does")
        if torch.is_grad_enabled() and any_requires_grad(*inputs):
            name = next(
                argument.name
                for argument, input in zip(op._schema.arguments, inputs, strict=False)
                if input is not None and input.requires_grad
            )
            raise ValueError(
                f"{name} must not require a gradient when out is given, got a tensor that does; "
                "detach it, or call under torch.no_grad()"
            )
        refuse_tangents(op, inputs)
        with AutoDispatchBelowADInplaceOrView():
            below = keys & after_ADInplaceOrView_keyset
            op.redispatch(below, *inputs, out=out, **options)
        # Otherwise a backward pass that saved `out` would use the new values without a word.
        torch.autograd.graph.increment_version(out)

    library.impl(op, torch.library.fallthrough_kernel, "Autograd")
    library.impl(op, kernel, "ADInplaceOrView", with_keyset=True)


_fp4 = torch.ops.fp4
for _product in (_fp4.gemm, _fp4.gemv, _fp4.grouped_gemm, _fp4.gemm_add):
    _register_functional(_product.default, ProductDerivative)
_register_functional(_fp4.norm_gemm.default, NonlinearDerivative)
for _product in (_fp4.swiglu, _fp4.grouped_swiglu, _fp4.norm_swiglu):
    _register_functional(_product.default, GatedDerivative)
for _op in (_fp4.dequantize, _fp4._input_gradient, _fp4._grouped_input_gradient, _fp4._sum_groups):
    _register_functional(_op.default, NoDerivative)
_register_out(_fp4.gemm.out)
_register_out(_fp4.gemv.out)
# Its results are integers, which carry no gradient.
library.impl("quantize", torch.library.fallthrough_kernel, "Autograd")
batching.register(_fp4.quantize.default)
batching.register(_fp4._missing_gradient.default)
