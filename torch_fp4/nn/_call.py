"""How a layer calls its op. Eager decoding waits for the host, so each microsecond here counts."""

from contextlib import nullcontext
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_fp4._private_names.torch import (
    AutoDispatchBelowAutograd,
    DisableTorchFunctionSubclass,
    OpOverload,
    are_functorch_transforms_active,
    len_torch_dispatch_stack,
)


def may_differentiate() -> bool:
    return (
        torch.is_grad_enabled()
        or forward_ad._current_level >= 0
        or are_functorch_transforms_active()
    )


def call_op(op: OpOverload, operands: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
    """Skips the bytes' `__torch_function__`, and under `no_grad` the Python kernel for autograd."""
    is_plain = not torch.compiler.is_dynamo_compiling() and type(operands[0]) is Tensor
    if not is_plain or len_torch_dispatch_stack():
        return cast(Tensor, op(*operands, **options))
    autograd: Any = nullcontext() if may_differentiate() else AutoDispatchBelowAutograd()
    with autograd, DisableTorchFunctionSubclass():
        result: Tensor = op._op(*operands, **options)
    return result
