"""A layer's parameters, which hold what the ops take from the moment that they are loaded.

vLLM's loaders find a parameter by its name in the checkpoint, and take this rank's part. We only
convert a tensor on its way to them. Nothing is derived afterwards, so loading again is all that a
reload needs, and the addresses that a CUDA graph has captured stay valid.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from torch_fp4._checkpoints.convention import Convention
from torch_fp4._formats import NVFP4, Format

# Of a layer that has static activation scales, whatever its exporter calls those of NVFP4.
_FP8_INPUT_SCALE = "input_scale"


@dataclass(frozen=True)
class Scheme:
    """How one layer is stored."""

    convention: Convention
    format: Format

    @property
    def codes(self) -> str:
        return self.convention.codes or "weight"  # vLLM renames gpt-oss's "blocks"

    @property
    def global_scale(self) -> str | None:
        return self.convention.weight_global_scale if self.format is NVFP4 else None

    @property
    def input_scales(self) -> set[str]:
        return {self.convention.input_global_scale or _FP8_INPUT_SCALE, _FP8_INPUT_SCALE}

    @property
    def scale_dtype(self) -> torch.dtype:
        return NVFP4.scale_dtype if self.format is NVFP4 else torch.uint8

    def factor(self, global_scale: Tensor) -> Tensor:
        value = global_scale.float().reshape(())
        return value.reciprocal() if self.convention.global_scales_divide else value


def converting(loader: MethodType, convert: Callable[[Tensor, Tensor], Tensor]) -> MethodType:
    """A layer's loader, which is given `convert(parameter, tensor)` in place of the tensor."""

    loader_function = loader.__func__

    @functools.wraps(loader_function)
    def load(layer: Any, param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        return loader_function(layer, param, convert(param, loaded_weight), *args, **kwargs)

    # A method and not a closure over the layer: vLLM knows how to let go of those.
    return MethodType(load, loader.__self__)


def same_bytes(parameter: Tensor, stored: Tensor) -> Tensor:
    """Exporters label the same bytes with several dtypes, and a copy would convert by value."""
    return stored.view(parameter.dtype) if stored.itemsize == 1 else stored


def unused() -> torch.nn.Parameter:
    """Takes an activation scale, which vLLM would otherwise refuse, and drops it.

    It is empty, so vLLM does not miss it in a checkpoint that has none.
    """
    parameter = torch.nn.Parameter(torch.empty(0), requires_grad=False)
    vars(parameter).update(weight_loader=_drop)
    return parameter


def _drop(param: Tensor, *args: Any, **kwargs: Any) -> bool:
    return True


_drop.supports_moe_loading = True  # type: ignore[attr-defined]
