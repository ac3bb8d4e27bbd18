"""`fp4::swiglu` for MLPs that compute `down_proj(silu(gate_proj(x)) * up_proj(x))` and no more."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, SupportsIndex

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from torch_fp4._formats import FLOAT_DTYPES
from torch_fp4._models.selection import has_hooks

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_SILU_CLASSES = {"torch.nn.modules.activation.SiLU", "transformers.activations.SiLUActivation"}


@dataclass(frozen=True)
class _Formula:
    """Stands in for a tensor. It can be multiplied and given to SiLU, and all else raises."""

    text: str

    def __mul__(self, other: "_Formula") -> "_Formula":
        return _Formula(" * ".join(sorted([self.text, other.text])))

    def __bool__(self) -> bool:
        raise TypeError("a branch on the input")

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any, options: Any = None
    ) -> Any:
        return _call("silu", *args) if function is F.silu else NotImplemented


def _call(name: str, argument: _Formula) -> _Formula:
    return _Formula(f"{name}({argument.text})")


def _is_silu(module: Module) -> bool:
    return f"{type(module).__module__}.{type(module).__name__}" in _SILU_CLASSES


def is_silu_mlp(mlp: Module) -> bool:
    """Runs the MLP's forward on stand-ins. One that reads a setting or another child fails."""
    if len(inspect.signature(type(mlp).forward).parameters) != 2:
        return False
    children = {name: partial(_call, name) for name in _PROJECTIONS}
    for name, child in mlp.named_children():
        if _is_silu(child):
            children[name] = partial(_call, "silu")
    try:
        result = type(mlp).forward(SimpleNamespace(**children), _Formula("x"))
    except Exception:  # whatever the code makes of the stand-ins
        return False
    return bool(result == _Formula("down_proj(silu(gate_proj(x)) * up_proj(x))"))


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
        gated = torch.ops.fp4.swiglu.default(
            x,
            fused.weight,
            fused.weight_scale,
            fused.weight_global_scale,
            fused.bias,
            format=fused.format,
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
