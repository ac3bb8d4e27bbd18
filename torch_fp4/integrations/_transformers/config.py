"""What is asked of the quantiser."""

import dataclasses
from typing import Any

import torch
from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from torch_fp4._checkpoints.checkpoint import Checkpoint
from torch_fp4._models.quantization import Recipe
from torch_fp4.integrations._recipe_config import METHOD, RecipeConfig, recipe_of


@register_quantization_config(METHOD)
class Fp4Config(RecipeConfig, QuantizationConfigMixin):
    """As `quantization_config`, quantises a float checkpoint while it loads, a layer at a time.

    The options are those of `quantize_model`, and so are the bytes. A checkpoint that is FP4
    already loads as it is stored, and only `quantize_x` and `precision` apply to it.
    """

    quant_method = METHOD  # type: ignore[assignment]


@dataclasses.dataclass(repr=False)
class Request(QuantizationConfigMixin):
    """A load in full. With an `Fp4Config`, all but the recipe comes from transformers."""

    quant_method: Any = METHOD
    recipe: Recipe | None = None  # for a float checkpoint
    quantize_x: bool = False
    precision: str = "exact"
    checkpoint: Checkpoint | None = None  # by default, the files that transformers has found
    device: torch.device | None = None  # of the packed modules; by default, the device map's
    quantizing_device: torch.device | None = None  # by default, each module's own
    defers_experts: bool = False  # until the model is split, so that a rank reads only its own

    @classmethod
    def of(cls, config: "Fp4Config | Request") -> "Request":
        if isinstance(config, Request):
            return config
        recipe = recipe_of(config)
        return cls(recipe=recipe, quantize_x=recipe.quantize_x, precision=recipe.precision)

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD}
