"""Gives a packed model its float modules back, and puts right what other libraries know of it."""

import copy
import sys
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.nn import Module

from torch_fp4._models.dequantization import dequantize_in_place, packed_modules
from torch_fp4._models.names import bare
from torch_fp4._models.quantization import Placement, report_expanded
from torch_fp4.integrations._group_offloading import check_no_group_on_disk
from torch_fp4.nn._linear import is_conv1d

_MARKS_OF_A_MODEL = ("hf_quantizer", "hqq_quantized", "quantization_method", "_weight_conversions")
_MARKS_OF_A_CONFIG = ("quantization_config", "_is_quantized")


def dequantize(model: Module, dtype: torch.dtype | None = None) -> None:
    if not (names := list(packed_modules(model))):
        return
    _expand(model, names, dtype)
    for part in model.modules():
        for mark in _MARKS_OF_A_MODEL:
            vars(part).pop(mark, None)
    for _, part in _transformers_models(model):
        for mark in _MARKS_OF_A_CONFIG:
            vars(part.config).pop(mark, None)


def expand_to_train(model: Module, names: Collection[str], reason: str) -> None:
    if names:
        _expand(model, names, None)
        report_expanded(dict.fromkeys(names, reason))


def _expand(model: Module, names: Collection[str], dtype: torch.dtype | None) -> None:
    check_no_group_on_disk(model, "dequantising")
    placement = Placement()
    if any(hasattr(module, "_hf_hook") for module in model.modules()):
        from torch_fp4.integrations._accelerate import Dispatched

        placement = Dispatched()
    has_adapter = any(hasattr(module, "base_layer") for module in model.modules())
    dequantize_in_place(model, names, _Blanks(model), placement, dtype, not has_adapter)
    for _, part in _transformers_models(model):
        ties, tensors = getattr(part, "all_tied_weights_keys", {}), part.state_dict(keep_vars=True)
        for key in [
            each for each in ties if each.endswith(".weight_scale") and each not in tensors
        ]:
            del ties[key]
    for name in names:
        while name.endswith(".base_layer"):
            name = name.removesuffix(".base_layer")
            _tell_adapter_of_layout(model.get_submodule(name))


def _tell_adapter_of_layout(adapter: Any) -> None:
    """A packed weight is always [out, in], and some float ones are transposed."""
    base = adapter.get_base_layer()
    if getattr(base, "is_transposed", False):
        adapter._did_swap_in_out_features = False
    for part in adapter.modules() if is_conv1d(base) else ():
        if hasattr(part, "fan_in_fan_out"):
            part.fan_in_fan_out = True


def _transformers_models(model: Module) -> Iterator[tuple[str, Any]]:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return ((name, part) for name, part in model.named_modules() if isinstance(part, base))


class _Blanks:
    """A packed module does not remember its float class, so the model is built again, empty."""

    def __init__(self, model: Module) -> None:
        self._modules: dict[str, tuple[Module, dict[int, Any]]] = {}
        for prefix, part in _transformers_models(model):
            if bare(prefix) not in self._modules:
                self._add(prefix, part)

    def _add(self, prefix: str, model: Any) -> None:
        from torch_fp4.integrations._transformers.architecture import blank_model

        try:
            blank = blank_model(type(model), model.config)
        except TypeError:
            return  # the class takes arguments that only its user knows
        # Experts look their implementation up in their config, so they must get the model's own.
        configs = dict(zip(map(id, _configs(blank.config)), _configs(model.config), strict=True))
        for name, module in blank.named_modules(prefix=prefix):
            self._modules[bare(name)] = module, configs

    def __call__(self, name: str) -> Module | None:
        module, configs = self._modules.get(bare(name), (None, {}))
        return copy.deepcopy(module, memo=dict(configs))


def _configs(config: Any) -> Iterator[Any]:
    yield config
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            yield from _configs(inner)
