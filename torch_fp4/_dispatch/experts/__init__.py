"""The kernels of `fp4::experts`. Importing this registers them.

The op runs fused where the back end can, and is otherwise composed of the grouped products. So is
a call that needs a gradient, which then has those products' derivatives.
"""

from typing import Any

import torch
from torch import DispatchKeySet, Tensor

from torch_fp4._checks.experts import ExpertsArguments
from torch_fp4._dispatch.experts.composed import compose, compose_in_chunks
from torch_fp4._dispatch.gradients import batching
from torch_fp4._dispatch.gradients.derivatives import below_autograd
from torch_fp4._dispatch.gradients.missing import refuse_tangents
from torch_fp4._private_names.torch import any_requires_grad
from torch_fp4.ops import library

_OP = torch.ops.fp4.experts.default
_FUSED = torch.ops.fp4._fused_experts.default._op


def _kernel(*tensors: Tensor, **options: Any) -> Tensor:
    result: Tensor | None = _FUSED(*tensors, **options)
    return compose_in_chunks(ExpertsArguments(*tensors, **options)) if result is None else result


def _autograd_kernel(keys: DispatchKeySet, *tensors: Tensor, **options: Any) -> Any:
    refuse_tangents(_OP, tensors)
    if not (torch.is_grad_enabled() and any_requires_grad(*tensors)):
        return below_autograd(_OP, keys, options, *tensors)
    layer = ExpertsArguments(*tensors, **options)
    layer.check()
    return compose(layer)


library.impl(_OP, _kernel, "CPU")
library.impl(_OP, _kernel, "CUDA")
library.impl(_OP, _autograd_kernel, "Autograd", with_keyset=True)
library.impl("_fused_experts", torch.library.fallthrough_kernel, "Autograd")
batching.register(_OP)
