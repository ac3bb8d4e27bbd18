"""diffusers' `fuse_qkv_projections`, and FLUX.1's `load_lora_weights`."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from torch_fp4.integrations._guards.wrapping import holds_packed, wrap
from torch_fp4.nn import Linear

_FUSED = ("to_q", "to_k", "to_v", "add_q_proj", "add_k_proj", "add_v_proj")


def guard_owner(owner: Module) -> None:
    """For a module that has just been given a packed layer."""
    homes = [base.__module__ for base in type(owner).__mro__]
    if any(home.startswith("diffusers.") for home in homes):
        wrap(type(owner), "fuse_projections", _fuse)
    if "diffusers.models.transformers.transformer_flux" in homes:
        loader = importlib.import_module("diffusers.loaders.lora_pipeline").FluxLoraLoaderMixin
        wrap(loader, "_calculate_module_shape", _shape_of_values)


def _fuse(fuse: Callable[..., Any], attention: Module, *args: Any, **kwargs: Any) -> Any:
    if any(name in _FUSED and holds_packed(child) for name, child in attention.named_children()):
        raise ValueError(
            "fuse_qkv_projections cannot join packed FP4 layers, as it takes their bytes for "
            "weights; call it on the float model, before quantize_model"
        )
    return fuse(attention, *args, **kwargs)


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
