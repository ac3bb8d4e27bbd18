"""Refuses the PEFT adapters that a packed model cannot take, before any is injected."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module, Parameter

from torch_fp4._models.fusion import FusedPart
from torch_fp4.integrations._guards.wrapping import wrap
from torch_fp4.nn import Experts, Linear
from torch_fp4.nn._fp8_linear import Fp8Linear
from torch_fp4.nn._saved_form import adapter_on_experts

# They compute with the base layer's weight, or build themselves in its shape or dtype.
_METHODS_THAT_READ_THE_WEIGHT = {
    *("ADAMSS", "DEFT", "DELORA", "FROD", "GLORA", "HIRA", "HRA", "LN_TUNING", "LOHA", "LOKR"),
    *("OSF", "PACA", "PEANUT", "PSOFT", "SHIRA", "SUPERTUNING", "TINYLORA", "UNILORA"),
}
_OPTIONS_THAT_READ_THE_WEIGHT = {"use_dora": "DoRA", "use_bdlora": "BD-LoRA", "kasa_config": "KaSA"}
_STARTS_THAT_READ_THE_WEIGHT = {
    "astra": "Astra",
    "corda": "CorDA",
    "loftq": "LoftQ",
    "lora_ga": "LoRA-GA",
    "mica": "MiCA",
    "olora": "OLoRA",
    "orthogonal": "orthogonal initialisation",
    "pissa": "PiSSA",
}
_FLOAT_STACKS = ("gate_up_proj", "up_proj", "down_proj")
_UNCHECKED = "_fp4_targets_are_unchecked"


def guard_tuners(base_tuner: type) -> None:
    wrap(base_tuner, "inject_adapter", _inject)
    wrap(base_tuner, "_check_new_adapter_config", _check_config)
    wrap(base_tuner, "_check_target_module_compatiblity", _check_targets)


def _inject(
    inject: Callable[..., Any],
    tuner: Any,
    model: Module,
    adapter_name: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """PEFT finds experts by their float parameters, and passes over those that have none.

    Empty ones stand in while it resolves its targets, so that it decides as for the float model.
    """
    for module in () if _is_stored(tuner.peft_config[adapter_name]) else _experts(model):
        for name in _FLOAT_STACKS:
            module.register_parameter(name, Parameter(torch.empty(0, 0, 0), requires_grad=False))
    vars(tuner)[_UNCHECKED] = True
    try:
        return inject(tuner, model, adapter_name, *args, **kwargs)
    finally:
        vars(tuner).pop(_UNCHECKED, None)
        for module in _experts(model):  # `layer_replication` may have made more
            for name in _FLOAT_STACKS:
                module._parameters.pop(name, None)


def _is_stored(config: Any) -> bool:
    """Such an adapter is judged by its tensors: some name the experts, and hold nothing of them."""
    return bool(config.inference_mode)


def _experts(model: Module) -> list[Experts]:
    return [each for each in model.modules() if isinstance(each, Experts)]


def _check_config(check: Callable[..., None], tuner: Any, config: Any) -> None:
    """By now PEFT has turned the names of experts' projections into `target_parameters`."""
    check(tuner, config)
    if _is_stored(config):
        return
    targets = tuple(f".{each}" for each in getattr(config, "target_parameters", None) or ())
    for name, module in tuner.model.named_modules():
        if isinstance(module, Experts):
            for key in (*_FLOAT_STACKS, *dict(module.named_parameters())):
                if f".{name}.{key}".endswith(targets):
                    raise adapter_on_experts(f"{name}.{key}")


def _check_targets(
    check: Callable[..., None], tuner: Any, config: Any, model: Module, *args: Any, **kwargs: Any
) -> None:
    """PEFT calls this for each target, once it has resolved "all-linear" and the defaults."""
    check(tuner, config, model, *args, **kwargs)
    if not vars(tuner).pop(_UNCHECKED, False):
        return
    parts = [each for each in model.modules() if isinstance(each, FusedPart)]
    fused, method = {*parts, *(part.fused for part in parts)}, _method_that_reads_the_weight(config)
    for name, module in model.named_modules():
        if module in fused and tuner._check_target_module_exists(config, name):
            raise ValueError(
                f"the adapter targets {name}, but fuse_projections has joined that layer with "
                "others, and an adapter on it would never run; add the adapter before fusing"
            )
        # An earlier adapter may have wrapped the layer.
        is_packed = isinstance(getattr(module, "base_layer", module), Linear | Fp8Linear)
        if method and is_packed and tuner._check_target_module_exists(config, name):
            raise ValueError(
                f"{method} needs the float weight of {name}, which is packed in FP4; use plain "
                "LoRA, or leave the layer in float with quantize_model's skip="
            )


def _method_that_reads_the_weight(config: Any) -> str | None:
    for option, variant in _OPTIONS_THAT_READ_THE_WEIGHT.items():
        if getattr(config, option, None):
            return variant
    start = str(getattr(config, "init_lora_weights", "")).lower().partition("_niter_")[0]
    if start in _STARTS_THAT_READ_THE_WEIGHT:
        return _STARTS_THAT_READ_THE_WEIGHT[start]
    if config.peft_type in _METHODS_THAT_READ_THE_WEIGHT:
        return type(config).__name__.removesuffix("Config")
    return None
