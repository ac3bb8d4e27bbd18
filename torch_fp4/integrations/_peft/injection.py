"""Readies a packed model for an adapter, and refuses one that it cannot take before any change."""

from collections.abc import Callable
from typing import Any

from peft.tuners import tuners_utils
from torch.nn import Module

from torch_fp4._models.dequantization import packed_modules
from torch_fp4._models.expansion import bias_of
from torch_fp4._models.fusion import FusedPart
from torch_fp4.integrations._dequantizing import expand_to_train
from torch_fp4.integrations._guards.wrapping import holds_packed, wrap
from torch_fp4.integrations._peft import experts, variants
from torch_fp4.nn._embedding import Embedding
from torch_fp4.nn._packed import PackedModule

# They compute with the base layer's weight, or build themselves in its shape or dtype.
_METHODS_THAT_READ_THE_WEIGHT = {
    *("ADAMSS", "DEFT", "DELORA", "FROD", "GLORA", "HIRA", "HRA", "LN_TUNING", "LOHA", "LOKR"),
    *("OSF", "PACA", "PEANUT", "PSOFT", "SHIRA", "SUPERTUNING", "TINYLORA", "UNILORA"),
}
_OPTIONS_THAT_READ_THE_WEIGHT = {"use_bdlora": "BD-LoRA", "kasa_config": "KaSA"}
_STARTS_THAT_READ_THE_WEIGHT = {
    "astra": "Astra",
    "corda": "CorDA",
    "loftq": "LoftQ",
    "lora_ga": "LoRA-GA",
    "mica": "MiCA",
    "orthogonal": "orthogonal initialisation",
}
# A LoRA layer has one variant, and on a packed layer OLoRA and PiSSA are variants too.
_VARIANTS = {
    "alora_invocation_tokens": "aLoRA",
    "arrow_config": "Arrow",
    "monteclora_config": "MonteCLoRA",
    "use_dora": "DoRA",
    "velora_config": "VeLoRA",
}
_UNCHECKED = "_fp4_targets_are_unchecked"


def install() -> None:
    wrap(tuners_utils.BaseTuner, "inject_adapter", _inject)
    wrap(tuners_utils.BaseTuner, "_check_new_adapter_config", _check_config)
    wrap(tuners_utils.BaseTuner, "_check_target_module_compatiblity", _check_targets)
    wrap(tuners_utils, "set_additional_trainable_modules", _copy_trained_modules)


def _inject(
    inject: Callable[..., Any],
    tuner: Any,
    model: Module,
    adapter_name: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not holds_packed(model):
        return inject(tuner, model, adapter_name, *args, **kwargs)
    vars(tuner)[_UNCHECKED] = True
    try:
        with experts.seen_as_float(model, tuner.peft_config[adapter_name], adapter_name):
            return inject(tuner, model, adapter_name, *args, **kwargs)
    finally:
        vars(tuner).pop(_UNCHECKED, None)


def _check_config(check: Callable[..., None], tuner: Any, config: Any) -> None:
    """By now PEFT has turned the names of experts' projections into `target_parameters`."""
    check(tuner, config)
    if targets := getattr(config, "target_parameters", None):
        experts.check_targets(tuner.model, targets, _start_that_reads_the_weight(config))


def _check_targets(
    check: Callable[..., None], tuner: Any, config: Any, model: Module, *args: Any, **kwargs: Any
) -> None:
    """PEFT calls this for each target, once it has resolved "all-linear" and the defaults."""
    check(tuner, config, model, *args, **kwargs)
    if not vars(tuner).pop(_UNCHECKED, False):
        return
    parts = [each for each in model.modules() if isinstance(each, FusedPart)]
    fused = {*parts, *(part.fused for part in parts)}
    for name, module in model.named_modules():
        if module in fused and (
            tuner._check_target_module_exists(config, name) or _is_trained_whole(config, name)
        ):
            raise ValueError(
                f"the adapter targets {name}, but fuse_projections has joined that layer with "
                "others, and an adapter on it would never run; add the adapter before fusing"
            )
        # An earlier adapter may have wrapped the layer.
        base = getattr(module, "base_layer", module)
        method = _method_unfit_for(base, config) if isinstance(base, PackedModule) else None
        if method and tuner._check_target_module_exists(config, name):
            raise ValueError(
                f"{method} needs the float weight of {name}, which is packed in FP4; use plain "
                "LoRA, call dequantize_model first, or leave the layer in float with skip="
            )


def _start_that_reads_the_weight(config: Any) -> str | None:
    start = str(getattr(config, "init_lora_weights", "")).lower().partition("_niter_")[0]
    return (_STARTS_THAT_READ_THE_WEIGHT | variants.STARTS).get(start)


def _method_unfit_for(layer: PackedModule, config: Any) -> str | None:
    if method := _method_that_reads_the_weight(config):
        return method
    dora = "DoRA" if getattr(config, "use_dora", False) else None
    if isinstance(layer, Embedding):
        return dora
    # These take the layer for a matrix and a bias, which a rotation of its output would change.
    if bias_of(layer) is not layer.bias:
        return dora or _start_that_reads_the_weight(config)
    return None


def _method_that_reads_the_weight(config: Any) -> str | None:
    for option, variant in _OPTIONS_THAT_READ_THE_WEIGHT.items():
        if getattr(config, option, None):
            return variant
    if start := _start_that_reads_the_weight(config):
        if start not in variants.STARTS.values():
            return start
        for option, variant in _VARIANTS.items():
            if getattr(config, option, None):
                return f"{start} with {variant}"
    if config.peft_type in _METHODS_THAT_READ_THE_WEIGHT:
        return type(config).__name__.removesuffix("Config")
    return None


def _copy_trained_modules(
    copy: Callable[..., None], model: Module, peft_config: Any, *args: Any, **kwargs: Any
) -> None:
    names = [name for name in packed_modules(model) if _is_trained_whole(peft_config, name)]
    expand_to_train(model, names, "it is among the adapter's modules_to_save")
    if getattr(peft_config, "trainable_token_indices", None):
        names = [name for name, each in model.named_modules() if isinstance(each, Embedding)]
        expand_to_train(model, names, "the adapter has trainable_token_indices")
    copy(model, peft_config, *args, **kwargs)


def _is_trained_whole(config: Any, name: str) -> bool:
    return any(f".{each}." in f".{name}." for each in getattr(config, "modules_to_save", ()) or ())
