"""`fp4::swiglu` for MLPs that compute `down_proj(silu(gate_proj(x)) * up_proj(x))` and no more."""

import functools
import inspect
from types import SimpleNamespace
from typing import Any, SupportsIndex

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from torch_fp4._formats import FLOAT_DTYPES
from torch_fp4._models.selection import has_hooks
from torch_fp4.nn._call import call_op
from torch_fp4.nn._precision import keywords

_STAND_INS = {"gate_proj": torch.exp, "up_proj": torch.cos, "down_proj": torch.atan}
_FUNCTIONAL_SILU = ("torch", "nn", "functional", "F", "silu")
_SILU_CLASSES = {"torch.nn.modules.activation.SiLU", "transformers.activations.SiLUActivation"}


def _is_silu(module: Module) -> bool:
    return f"{type(module).__module__}.{type(module).__name__}" in _SILU_CLASSES


def is_silu_mlp(mlp: Module) -> bool:
    """Whether its forward names only its projections and SiLU, and joins them in the usual way."""
    forward = type(mlp).forward
    code = getattr(forward, "__code__", None)
    silus = {name: F.silu for name, child in mlp.named_children() if _is_silu(child)}
    if code is None or len(inspect.signature(forward).parameters) != 2 or code.co_freevars:
        return False
    # With no setting, shape or constant to go by, one trial shows what it computes for every x.
    has_constants = not set(code.co_consts) <= {None, forward.__doc__}
    if has_constants or not set(code.co_names) <= {*_STAND_INS, *silus, *_FUNCTIONAL_SILU}:
        return False
    x = torch.linspace(-3, 3, 8, device="cpu")
    try:
        result = forward(SimpleNamespace(**_STAND_INS, **silus), x)
    except (RuntimeError, TypeError, AttributeError):  # it does something else
        return False
    return isinstance(result, Tensor) and torch.equal(result, (F.silu(x.exp()) * x.cos()).atan())


class _GatedInProduct(Module):
    """A mixin, because torch.compile would compile a forward set on each instance separately."""

    _bypassed: dict[str, Module]

    def forward(self, *args: Tensor, **by_name: Tensor) -> Any:
        children: dict[str, Any] = self._modules
        # A hook, an adapter or W4A4 may come after fusing.
        is_intact = all(
            children[name] is child and not has_hooks(child)
            for name, child in self._bypassed.items()
        )
        fused = children["gate_up_proj"]
        (x,) = *args, *by_name.values()
        if not is_intact or fused.quantize_x or x.dtype not in FLOAT_DTYPES:
            return super().forward(*args, **by_name)
        gated = call_op(
            torch.ops.fp4.swiglu.default,
            (x, *fused._tensors()),
            keywords(fused.format, fused._precision),
        )
        return children["down_proj"](gated)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """pickle cannot look up a class that was made at run time."""
        return _blank, (type(self).__bases__[1],), self.__getstate__()


@functools.cache
def _gated_class(original: type) -> type[Module]:
    return type(original.__name__, (_GatedInProduct, original), {})


def _blank(original: type) -> Module:
    return object.__new__(_gated_class(original))


def gate_in_product(mlp: Module) -> None:
    """For a SiLU MLP whose gate and up are the halves of its `gate_up_proj`."""
    original: type = type(mlp)
    mlp.__class__ = _gated_class(original)
    vars(mlp)["_bypassed"] = {
        name: child
        for name, child in mlp.named_children()
        if name in ("gate_proj", "up_proj", "gate_up_proj") or _is_silu(child)
    }


def leave_gate_to_mlp(mlp: Module) -> None:
    """Undoes `gate_in_product`, if that was done."""
    if isinstance(mlp, _GatedInProduct):
        del mlp._bypassed
        mlp.__class__ = type(mlp).__bases__[1]
