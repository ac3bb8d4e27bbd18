"""Merges any of PEFT's adapters into a packed module, and takes it out again exactly.

PEFT merges into a float copy of one layer at a time. What that changed is rounded into the bytes.
"""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from peft.tuners.tuners_utils import (
    BaseTuner,
    BaseTunerLayer,
    check_adapters_to_merge,
    onload_layer,
)
from torch import Tensor
from torch.nn import Module

from torch_fp4._models.expansion import check_at_hand, check_known, matrix_of
from torch_fp4._models.merging import add_to_expert, add_to_layer
from torch_fp4._private_names.torch import DisableAutocast
from torch_fp4.integrations._group_offloading import check_no_group_on_disk
from torch_fp4.integrations._guards.wrapping import holds_packed, wrap
from torch_fp4.integrations._peft.experts import is_on_packed_experts, projection_name, updates_of
from torch_fp4.integrations._peft.ties import record_broken_ties, untied
from torch_fp4.integrations._peft.variants import float_base
from torch_fp4.nn._embedding import Embedding
from torch_fp4.nn._packed import PackedModule
from torch_fp4.nn._unfused_experts import UnfusedExperts

_ACTION = "merging an adapter"
# Rounding cannot be undone by subtracting, so a merged layer keeps its earlier state, on the host.
_UNMERGED = "_fp4_unmerged_state"
# `load_adapter` puts the adapter's renamings in place of the model's, which saving would reverse.
_MARKS_OF_AN_ADAPTER = ("peft_config", "_hf_peft_config_loaded", "_weight_conversions")


def install() -> None:
    wrap(BaseTuner, "_check_merge_allowed", _check_allowed)
    for kind in _descendants(BaseTunerLayer):
        wrap(kind, "merge", _merge)
        wrap(kind, "unmerge", _unmerge)


def _descendants(kind: type[Any]) -> Iterator[type]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)


def _packed_base(layer: Any) -> PackedModule | None:
    base = layer.get_base_layer()
    if isinstance(base, UnfusedExperts) and is_on_packed_experts(layer):
        raise ValueError(
            "an adapter cannot be merged into experts that have FP8 weights, rotations or AWQ's "
            "scales; call dequantize_model first"
        )
    if is_on_packed_experts(layer):
        base = getattr(base, projection_name(layer))
    return base if isinstance(base, PackedModule) else None


def _check_allowed(check: Callable[..., None], tuner: Any) -> None:
    check(tuner)
    _check_bases(tuner.model)


def _check_bases(model: Module) -> None:
    if holds_packed(model):
        check_no_group_on_disk(model, _ACTION)
    holders: dict[int, str] = {}
    # A layer with no adapter of its own, as `layer_replication` may leave, would change too.
    adapted = {_packed_base(each) for each in model.modules() if isinstance(each, BaseTunerLayer)}
    for name, module in model.named_modules():
        if isinstance(module, PackedModule) and module not in adapted:
            holders[id(module.weight)] = name
    embeddings = {each.weight.data_ptr() for each in model.modules() if isinstance(each, Embedding)}
    for name, layer in model.named_modules():
        if isinstance(layer, BaseTunerLayer) and (base := _packed_base(layer)) is not None:
            check_at_hand(_ACTION, name, base)
            if base.weight.data_ptr() in embeddings:
                raise ValueError(
                    f"the adapter of {name} cannot be merged into the bytes of a packed embedding; "
                    "call dequantize_model first"
                )
            if (other := holders.setdefault(id(base.weight), name)) != name:
                raise ValueError(
                    f"the adapter of {name} cannot be merged without changing {other}, as the two "
                    "share one packed weight"
                )


def _merge(merge: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    if (base := _packed_base(layer)) is None:
        return merge(layer, *args, **kwargs)
    check_at_hand(_ACTION, "a packed layer", base)
    before = {name: each.to("cpu", copy=True) for name, each in base.state_dict().items()}
    merged = list(layer.merged_adapters)
    try:
        with torch.no_grad(), DisableAutocast():
            if is_on_packed_experts(layer):
                _merge_into_experts(layer, base, *args, **kwargs)
            else:
                _merge_into_layer(layer, base, lambda: merge(layer, *args, **kwargs))
    except BaseException:
        _restore(base, before)
        layer.merged_adapters[:] = merged
        raise
    if layer.merged and not merged:
        vars(layer)[_UNMERGED] = before


def _merge_into_layer(layer: Any, base: Any, merge: Callable[[], None]) -> None:
    check_known(_ACTION, "its base layer", base)
    merged = len(layer.merged_adapters)
    with float_base(layer) as floats:
        merge()
    if len(layer.merged_adapters) > merged:
        add_to_layer(base, _finite(floats.weight.float() - matrix_of(base)))
        if base.bias is not None:
            with torch.inference_mode():  # the bias may have been made in that mode
                base.bias.copy_(_finite(floats.bias))


def _merge_into_experts(
    layer: Any, base: Any, safe_merge: bool = False, adapter_names: list[str] | None = None
) -> None:
    names = [each for each in check_adapters_to_merge(layer, adapter_names) if each in layer.lora_A]
    updates = updates_of(layer, names)
    for expert in range(len(base.weight)) if updates else ():
        products = (
            scaling * (left[expert].float() @ right[expert].float())
            for left, right, scaling in updates
        )
        add_to_expert(base, expert, _finite(sum(products, next(products))))
    layer.merged_adapters += names


def _finite(update: Tensor) -> Tensor:
    if not update.isfinite().all():
        raise ValueError("the adapter was not merged, as it would put NaN or Inf into a weight")
    return update


def _unmerge(unmerge: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    base = _packed_base(layer)
    if base is None and _UNMERGED in vars(layer):
        raise ValueError(
            "the adapter was merged into a packed layer, whose rounding a float one cannot undo; "
            "unmerge it before dequantize_model"
        )
    if base is None or not layer.merged:
        return unmerge(layer, *args, **kwargs)
    if _UNMERGED not in vars(layer):
        raise ValueError("the adapter was merged before its layer was quantised, so it must stay")
    _restore(base, vars(layer).pop(_UNMERGED))
    layer.merged_adapters.clear()


@torch.inference_mode()
def _restore(base: Module, state: dict[str, Tensor]) -> None:
    for name, tensor in base.state_dict().items():
        tensor.copy_(state[name])


def merge_and_unload(model: Any) -> Any:
    """All layers are merged before any is unwrapped, so that a failure can be undone."""
    model = getattr(model, "_orig_mod", model)
    if not (layers := [each for each in model.modules() if isinstance(each, BaseTunerLayer)]):
        raise ValueError(
            "peft_model has no adapter on its layers; one that learns a prompt cannot be merged"
        )
    _check_bases(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All adapters are already merged")
        warnings.filterwarnings("ignore", "Model with `tie_word_embeddings=True`")
        with untied(model, layers):
            _merge_all_or_none(layers)
        has_own_way = hasattr(model, "merge_and_unload")
        base = model.merge_and_unload() if has_own_way else _unload_injected(model)
    record_broken_ties(base)
    return base


def _merge_all_or_none(layers: list[Any]) -> None:
    unmerged = [layer for layer in layers if not layer.merged]
    try:
        for layer in layers:
            with onload_layer(layer):
                layer.merge(safe_merge=True)
    except BaseException:
        for layer in (each for each in unmerged if each.merged):
            with onload_layer(layer):
                layer.unmerge()
        raise


def _unload_injected(model: Any) -> Any:
    """transformers' and diffusers' `add_adapter` put the layers in with no PEFT model around."""

    def unwrap(parent: Module) -> None:
        for name, child in parent.named_children():
            if own_way := getattr(child, "unload_and_optionally_merge_module", None):
                setattr(parent, name, own_way(merge=True, safe_merge=True, adapter_names=None))
            elif isinstance(child, BaseTunerLayer):
                setattr(parent, name, child.get_base_layer())
            else:
                unwrap(child)

    unwrap(model)
    for mark in _MARKS_OF_AN_ADAPTER:
        vars(model).pop(mark, None)
    return model
