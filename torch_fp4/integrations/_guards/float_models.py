"""Where a library asks for float weights: a model's own `dequantize`, and TRL's trainers."""

import sys
from collections.abc import Callable
from typing import Any

from torch_fp4.integrations._dequantizing import dequantize, expand_to_train
from torch_fp4.integrations._guards.wrapping import holds_packed, wrap
from torch_fp4.nn._packed import PackedModule


def guard_models() -> None:
    if base := getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None):
        wrap(base, "dequantize", _dequantize)
        wrap(base, "add_model_tags", _add_tags)
    if base := getattr(sys.modules.get("diffusers.models.modeling_utils"), "ModelMixin", None):
        wrap(base, "dequantize", _dequantize)


def _dequantize(usual: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if not holds_packed(model):
        return usual(model, *args, **kwargs)
    dequantize(model, *args, **kwargs)
    return model


def _add_tags(add: Callable[..., None], model: Any, tags: list[str] | str) -> None:
    """TRL's trainers multiply by the head's weight themselves, a chunk of tokens at a time.

    Each tags its model as it is built, which is the one sign of it that the model gets.
    """
    add(model, tags)
    if "trl" in model.model_tags and isinstance(
        head := model.get_output_embeddings(), PackedModule
    ):
        names = [name for name, module in model.named_modules() if module is head]
        expand_to_train(model, names, "TRL's trainers read its weight directly")
