"""What is asked of the quantiser."""

import dataclasses
import enum
from collections.abc import Iterable
from typing import Any

from diffusers.quantizers.quantization_config import QuantizationConfigMixin

from torch_fp4 import _checks
from torch_fp4._models.quantization import Recipe

COMFYUI, MODELOPT = LAYOUTS = ("comfyui", "modelopt")


class Method(str, enum.Enum):
    """diffusers reads a method's `value`."""

    TORCH_FP4 = "torch_fp4"


class Fp4Config(QuantizationConfigMixin):
    """As `quantization_config`, quantises a float checkpoint while it loads, a layer at a time.

    The options are those of `quantize_model`, and so are the bytes. A checkpoint that is FP4
    already loads as it is stored, and only `quantize_x` and `layout` apply to it. `layout` is
    "comfyui" or "modelopt", for a single NVFP4 file that does not say which of them wrote it.
    """

    quant_method = Method.TORCH_FP4  # type: ignore[assignment]
    quantize_x: bool

    def __init__(
        self,
        format: str = "nvfp4",
        *,
        rule: str | None = "search",
        quantize_x: bool = False,
        skip: str | Iterable[str] = (),
        share_global_scales: bool = True,
        layout: str | None = None,
    ) -> None:
        recipe = Recipe.of(format, rule, quantize_x, skip, share_global_scales)
        if layout is not None:
            _checks.check_choice("layout", layout, LAYOUTS)
        vars(self).update(dataclasses.asdict(recipe))
        self.layout = layout

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        options = {key: value for key, value in config_dict.items() if key != "quant_method"}
        return super().from_dict(options, *args, **kwargs)

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": Method.TORCH_FP4.value, **vars(self)}

    to_diff_dict = to_dict  # which `repr` calls

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fp4Config) and self.to_dict() == other.to_dict()


def recipe_of(config: Fp4Config) -> Recipe:
    return Recipe.of(**{key: value for key, value in vars(config).items() if key != "layout"})
