"""diffusers' saving, loading and fusing, and FLUX.1's `load_lora_weights`."""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module

from torch_fp4._formats import FLOAT_DTYPES
from torch_fp4.integrations._dequantizing import expand_to_train
from torch_fp4.integrations._group_offloading import check_no_group_on_disk
from torch_fp4.integrations._guards.wrapping import by_name, holds_packed, wrap
from torch_fp4.nn import Linear
from torch_fp4.nn._fp8_linear import Fp8Linear

_FUSED = ("to_q", "to_k", "to_v", "add_q_proj", "add_k_proj", "add_v_proj")


def guard_owner(owner: Module) -> None:
    """For a module that has just been given a packed layer."""
    homes = [base.__module__ for base in type(owner).__mro__]
    if any(home.startswith("diffusers.") for home in homes):
        wrap(type(owner), "fuse_projections", _fuse)
    if "diffusers.models.transformers.transformer_flux" in homes:
        loader = importlib.import_module("diffusers.loaders.lora_pipeline").FluxLoraLoaderMixin
        wrap(loader, "_calculate_module_shape", _shape_of_values)
        wrap(loader, "_maybe_expand_transformer_param_shape_or_error_", _widen)


def guard_base_classes() -> None:
    if models := sys.modules.get("diffusers.models.modeling_utils"):
        wrap(models.ModelMixin, "save_pretrained", _save_model)
        wrap(models.ModelMixin, "_load_from_state_dict", _load)
        pipelines = importlib.import_module("diffusers.pipelines.pipeline_utils")
        wrap(pipelines.DiffusionPipeline, "save_pretrained", _save_pipeline)
    if adapters := sys.modules.get("diffusers.loaders.peft"):
        wrap(adapters.PeftAdapterMixin, "fuse_lora", _change_weights)
        wrap(adapters.PeftAdapterMixin, "unfuse_lora", _change_weights)


def _change_weights(change: Callable[..., Any], model: Module, *args: Any, **kwargs: Any) -> Any:
    if holds_packed(model):
        check_no_group_on_disk(model, "fusing or unfusing a LoRA")
    return change(model, *args, **kwargs)


def _load(
    load: Callable[..., Any], model: Module, state: dict[str, Any], prefix: str, *rest: Any
) -> Any:
    """A model may have had its FP8 layers in float when it was saved, as loading once did that."""
    in_float = [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, Fp8Linear)
        and getattr(state.get(f"{prefix}{name}.weight"), "dtype", None) in FLOAT_DTYPES
        and f"{prefix}{name}.weight_scale" not in state
    ]
    expand_to_train(model, in_float, "the state has it in float")
    return load(model, state, prefix, *rest)


def _save_model(save: Callable[..., Any], model: Module, *args: Any, **kwargs: Any) -> Any:
    if not holds_packed(model):
        return save(model, *args, **kwargs)
    from torch_fp4.integrations._diffusers import saving

    return saving.save(save, model, **by_name(save, args, kwargs))


def _save_pipeline(save: Callable[..., Any], pipeline: Any, *args: Any, **kwargs: Any) -> Any:
    """Its parts are saved in turn, so a packed one must be refused before the first of them."""
    options = by_name(save, args, kwargs)
    for name in pipeline.config:
        part = vars(pipeline).get(name)
        part = getattr(part, "_orig_mod", part)  # what torch.compile wrapped
        if isinstance(part, sys.modules["diffusers"].ModelMixin) and holds_packed(part):
            from torch_fp4.integrations._diffusers import saving

            saving.export(part, Path(options["save_directory"], name), options)
    return save(pipeline, *args, **kwargs)


def _fuse(fuse: Callable[..., Any], attention: Module, *args: Any, **kwargs: Any) -> Any:
    if any(name in _FUSED and holds_packed(child) for name, child in attention.named_children()):
        raise ValueError(
            "fuse_qkv_projections cannot join packed FP4 layers, as it takes their bytes for "
            "weights; call it on the float model, before quantize_model"
        )
    return fuse(attention, *args, **kwargs)


def _widen(
    widen: Callable[..., bool],
    loader: type,
    transformer: Module,
    lora_state_dict: dict[str, torch.Tensor] | None = None,
    *args: Any,
    **kwargs: Any,
) -> bool:
    """A control LoRA has more inputs than its layer, which diffusers then pads with zeros."""
    modules = {name.removesuffix(".base_layer"): each for name, each in transformer.named_modules()}
    for key, tensor in (lora_state_dict or {}).items():
        name, _, matrix = key.removeprefix("transformer.").rpartition(".lora_")
        if isinstance(layer := modules.get(name), Linear | Fp8Linear) and (
            (matrix == "A.weight" and tensor.shape[1] > layer.in_features)
            or (matrix == "B.weight" and tensor.shape[0] > layer.out_features)
        ):
            raise ValueError(
                f"the LoRA would widen {name}, which is packed; quantise with skip={name!r}"
            )
    return widen(loader, transformer, lora_state_dict, *args, **kwargs)


def _shape_of_values(
    shape_of_weight: Callable[..., torch.Size],
    model: Module,
    base_module: Module | None = None,
    base_weight_param_name: str | None = None,
) -> torch.Size:
    """From the shape of the codes, the loader would conclude that it must widen every layer."""
    shape = shape_of_weight(model, base_module, base_weight_param_name)
    if base_module is None:
        base_module = model.get_submodule(str(base_weight_param_name).removesuffix(".weight"))
    if isinstance(base_module, Linear):
        return torch.Size([base_module.out_features, base_module.in_features])
    return shape
