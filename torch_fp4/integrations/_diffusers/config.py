"""What is asked of the quantiser."""

import enum
from collections.abc import Iterable

from diffusers.quantizers.quantization_config import QuantizationConfigMixin

from torch_fp4 import _checks
from torch_fp4.integrations._recipe_config import METHOD, RecipeConfig

COMFYUI, MODELOPT = LAYOUTS = ("comfyui", "modelopt")


class Method(str, enum.Enum):
    """diffusers reads a method's `value`."""

    TORCH_FP4 = METHOD


class Fp4Config(RecipeConfig, QuantizationConfigMixin):
    """As `quantization_config`, quantises a float checkpoint while it loads, a layer at a time.

    The options are those of `quantize_model`, and so are the bytes. A checkpoint that is FP4
    already loads as it is stored, and only `quantize_x`, `precision` and `layout` apply to it.
    `layout` is "comfyui" or "modelopt", for a single NVFP4 file that does not say which wrote it.
    """

    quant_method = Method.TORCH_FP4  # type: ignore[assignment]

    def __init__(
        self,
        format: str = "nvfp4",
        *,
        rule: str | None = "search",
        quantize_x: bool = False,
        precision: str = "exact",
        skip: str | Iterable[str] = (),
        share_global_scales: bool = True,
        layout: str | None = None,
    ) -> None:
        super().__init__(
            format,
            rule=rule,
            quantize_x=quantize_x,
            precision=precision,
            skip=skip,
            share_global_scales=share_global_scales,
        )
        if layout is not None:
            _checks.check_choice("layout", layout, LAYOUTS)
        self.layout = layout

    to_diff_dict = RecipeConfig.to_dict  # which `repr` calls
