"""transformers' saving, and the loading of what it saved, on a model with any packed part."""

import sys
from collections.abc import Callable
from typing import Any

from torch_fp4.integrations._guards.wrapping import by_name, holds_packed, wrap
from torch_fp4.nn import Experts
from torch_fp4.nn._saved_form import adapter_on_experts


def guard_checkpoints() -> None:
    if base := getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None):
        wrap(base, "save_pretrained", _save)
        wrap(base, "_load_from_state_dict", _load)
        wrap(base, "load_adapter", _load_adapter)


def _save(save: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if not holds_packed(model):
        return save(model, *args, **kwargs)
    from torch_fp4.integrations._transformers.saving import save_by_own_method

    return save_by_own_method(save, model, **by_name(save, args, kwargs))


def _load(
    load: Callable[..., Any], model: Any, state: dict[str, Any], prefix: str, *rest: Any
) -> Any:
    if holds_packed(model):
        from torch_fp4.integrations._transformers.resuming import rename_saved_tensors

        rename_saved_tensors(model, state, prefix)
    return load(model, state, prefix, *rest)


def _load_adapter(load: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """This way of loading passes by `load_state_dict`, and only lists the tensors left over."""
    report = load(model, *args, **kwargs)
    names = (name for name, each in model.named_modules() if isinstance(each, Experts))
    experts = tuple(f"{name.replace('.base_layer', '')}." for name in names)
    for key in getattr(report, "unexpected_keys", ()):
        if key.startswith(experts):
            raise adapter_on_experts(key)
        if "lora_magnitude_vector" in key and holds_packed(model):
            raise ValueError(
                f"transformers' load_adapter left out DoRA's {key}; load the base model again, "
                "and the adapter with peft.PeftModel.from_pretrained"
            )
    return report
