"""Tells whether a tensor has been written to between two calls, eager or compiled."""

import torch
from torch import Tensor

from torch_fp4._private_names.torch import CompileContext, is_any_autocast_enabled

_library = torch.library.Library("_fusion", "DEF")
_library.define("version_as_shape(Tensor x) -> Tensor")


def stamp_of(x: Tensor) -> tuple[object, ...] | None:
    """Equal for two calls only if a product with x would be. None where torch counts no writes."""
    version: object
    if torch.compiler.is_dynamo_compiling():
        # A stored program would keep the op. In torch 2.11, is_exporting() holds for any compile.
        if torch.compiler._is_exporting_flag:
            return None
        _, is_counted, *version = torch.ops._fusion.version_as_shape.default(x).shape
        if not is_counted:
            return None
    elif not isinstance(x, Tensor) or x.is_inference():
        return None
    else:
        version = x._version
    return version, torch.is_grad_enabled(), is_any_autocast_enabled()


def _while_tracing(x: Tensor) -> Tensor:
    """Dynamo cannot branch on a version, but can on a shape. The unused result is then dropped.

    A fake tensor counts only the writes in its own graph, so the shape names that graph too.
    """
    if x.is_inference():
        return x.new_empty(0, 0)
    return x.new_empty(0, 1, x._version, hash(CompileContext.current_compile_id()) % 2**31)


_library.impl("version_as_shape", lambda x: x.new_empty(0), "CompositeExplicitAutograd")
_library.impl("version_as_shape", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("_fusion::version_as_shape", _while_tracing, lib=_library)
