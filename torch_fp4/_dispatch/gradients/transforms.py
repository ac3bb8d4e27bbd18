"""The derivatives under `torch.func.grad`, `vjp` and `jacrev`.

Each transform wraps the tensors in a level of its own and runs an op's Autograd kernel once for
that level. `autograd.Function.apply` would hand the call to the transforms a second time, and they
refuse that from inside a kernel. They use the same single-level base class themselves.
"""

import functools
from typing import Any

import torch

from torch_fp4._private_names.torch import (
    SingleLevelFunction,
    enable_single_level_autograd_function,
    set_fwd_grad_enabled,
)


@functools.cache
def _for_one_level(derivative: Any) -> Any:
    def forward(ctx: Any, *arguments: Any) -> Any:
        # `apply` has turned both modes off, which would hide the call from the outer levels.
        with torch.enable_grad(), set_fwd_grad_enabled(True):
            return derivative.forward(ctx, *arguments)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(derivative.backward)}
    return type(derivative.__name__, (SingleLevelFunction,), methods)


def apply_at_this_level(derivative: type[torch.autograd.Function], *arguments: Any) -> Any:
    with enable_single_level_autograd_function():
        return _for_one_level(derivative).apply(*arguments)
