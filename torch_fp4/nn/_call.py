"""How a layer calls its op. Eager decoding waits for the host, so each microsecond here counts."""

from contextlib import nullcontext
from typing import Any, cast

import torch
from torch import _C, Tensor
from torch._ops import OpOverload
from torch.autograd import forward_ad


def call_op(op: OpOverload, operands: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
    """Skips the bytes' `__torch_function__`, and under `no_grad` the Python kernel for autograd."""
    is_plain = not torch.compiler.is_dynamo_compiling() and type(operands[0]) is Tensor
    if not is_plain or _C._len_torch_dispatch_stack():
        return cast(Tensor, op(*operands, **options))
    may_differentiate = (
        torch.is_grad_enabled()
        or forward_ad._current_level >= 0
        or _C._are_functorch_transforms_active()
    )
    autograd: Any = nullcontext() if may_differentiate else _C._AutoDispatchBelowAutograd()
    with autograd, _C.DisableTorchFunctionSubclass():
        result: Tensor = op._op(*operands, **options)
    return result
