"""What the `Fp4Config` classes of transformers and diffusers have in common."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from torch_fp4._models.quantization import Recipe

METHOD = "torch_fp4"


class RecipeConfig:
    """A `Recipe` as attributes. It goes before a library's `QuantizationConfigMixin` as a base."""

    quantize_x: bool
    precision = "exact"  # for a pickle that is older than the option

    def __init__(
        self,
        format: str = "nvfp4",
        *,
        rule: str | None = "search",
        quantize_x: bool = False,
        precision: str = "exact",
        skip: str | Iterable[str] = (),
        share_global_scales: bool = True,
    ) -> None:
        recipe = Recipe.of(format, rule, quantize_x, skip, share_global_scales, precision)
        vars(self).update(dataclasses.asdict(recipe))

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        options = {key: value for key, value in config_dict.items() if key != "quant_method"}
        return super().from_dict(options, *args, **kwargs)  # type: ignore[misc]

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD, **vars(self)}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.to_dict() == other.to_dict()


def recipe_of(config: RecipeConfig) -> Recipe:
    fields = dataclasses.fields(Recipe)
    return Recipe.of(**{field.name: getattr(config, field.name) for field in fields})


def asks_for_quantizing(recipe: Recipe) -> bool:
    """Whether it sets an option that cannot apply to a checkpoint which is FP4 already."""
    at_run_time = RecipeConfig(quantize_x=recipe.quantize_x, precision=recipe.precision)
    return recipe != recipe_of(at_run_time)
