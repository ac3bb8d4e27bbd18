"""`quantize_model`: swaps a model's float linear layers and experts for packed ones."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch.nn import Module

from torch_fp4 import _checks
from torch_fp4._formats import NVFP4
from torch_fp4._models.fusion import row_range, sibling_groups
from torch_fp4._models.selection import holds_float_experts, is_linear, select
from torch_fp4._quantized import quantize
from torch_fp4.nn._experts import (
    check_finite_experts,
    quantize_experts,
    say_that_experts_are_weight_only,
)
from torch_fp4.nn._float_experts import FloatExperts
from torch_fp4.nn._linear import Linear, float_weight, replacement_for
from torch_fp4.nn._packed import check_finite

_Model = TypeVar("_Model", bound=Module)
_logger = logging.getLogger("torch_fp4")
_MOST_NAMES_SPELT_OUT = 8


def quantize_model(
    model: _Model,
    format: str,
    *,
    rule: str | None = "search",
    quantize_x: bool = False,
    skip: str | Iterable[str] = (),
    share_global_scales: bool = False,
    progress: bool = False,
) -> _Model:
    """Replace the linear layers and experts of `model` by packed ones, in place, and return it.

    The output head, routers and layers that cannot be packed stay as they are, and the logger
    "torch_fp4" says which and why. `skip` names more: "down_proj", "layers.0" or "layers.*.mlp".
    `share_global_scales` gives q/k/v one NVFP4 global scale and gate/up another, as vLLM expects.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if is_linear(model):
        raise ValueError("a single layer cannot be replaced in place; use nn.Linear.from_float")
    if holds_float_experts("", model):
        raise ValueError("a single module cannot be replaced in place; use nn.Experts.from_float")
    parsed = _checks.parse_format(format)
    if rule is not None:
        _checks.check_choice("rule", rule, parsed.rules, f" for {format}")
    selection = select(model, parsed, [skip] if isinstance(skip, str) else list(skip))
    # Every refusal comes before the first change.
    for name in selection.chosen:
        _check_finite(name, model.get_submodule(name))

    groups = _groups(model, selection.chosen, share_global_scales and parsed is NVFP4)
    for names in _with_bar(groups) if progress else groups:
        floats = [model.get_submodule(name) for name in names]
        layers: Sequence[Module]
        if is_linear(floats[0]):
            layers = _quantize_together(floats, format, rule)
            for linear in layers:
                linear.quantize_x = quantize_x
        else:
            experts = quantize_experts(
                FloatExperts.of(floats[0]), format, rule, share_global_scales
            )
            layers = [experts.train(floats[0].training)]
        for name, layer in zip(names, layers, strict=True):
            for alias in selection.chosen[name]:
                model.set_submodule(alias, layer)

    if selection.chosen:
        _adapt_owners(model)
    _report(selection.reasons, len(selection.chosen))
    if quantize_x:
        say_that_experts_are_weight_only(model)
    return model


def _check_finite(name: str, module: Module) -> None:
    if is_linear(module):
        check_finite(f"{name}.weight", float_weight(module))
    else:
        check_finite_experts(name, FloatExperts.of(module))


def _groups(model: Module, chosen: Iterable[str], join_siblings: bool) -> list[list[str]]:
    """The names of the layers that get one global scale."""
    groups = {name: [name] for name in chosen}
    for _, names in sibling_groups(model) if join_siblings else ():
        if all(name in groups for name in names) and _can_stack(model, names):
            groups[names[0]] = [groups.pop(name)[0] for name in names]
    return list(groups.values())


def _with_bar(groups: Iterable[list[str]]) -> Iterator[list[str]]:
    from tqdm import tqdm

    yield from tqdm(groups, "Quantising", unit="layer")


def _can_stack(model: Module, names: list[str]) -> bool:
    weights = [float_weight(model.get_submodule(name)) for name in names]
    return len({(weight.shape[1], weight.device) for weight in weights}) == 1


def _quantize_together(layers: list[Module], format: str, rule: str | None) -> list[Linear]:
    weights = [float_weight(layer) for layer in layers]
    if len(layers) == 1:
        return [replacement_for(layers[0], quantize(weights[0], format, rule=rule))]
    stacked = quantize(torch.cat(weights), format, rule=rule)
    replacements, start = [], 0
    for layer, weight in zip(layers, weights, strict=True):
        rows = row_range(stacked, start, len(weight), copy=True)
        replacements.append(replacement_for(layer, rows))
        start += len(weight)
    return replacements


def _adapt_owners(model: Module) -> None:
    for module in model.modules():
        # torch's fast paths for these two pass the weights to a float kernel.
        if isinstance(module, torch.nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, torch.nn.TransformerEncoder):
            module.use_nested_tensor = False
    bases = {base.__module__ for base in type(model).__mro__}
    if "transformers.modeling_utils" in bases and getattr(model, "hf_quantizer", None) is None:
        from torch_fp4.integrations._transformers.quantizer import attach_quantizer

        attach_quantizer(model)  # type: ignore[arg-type]


def _report(reasons: Mapping[str, str], quantized: int) -> None:
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        names_by_reason.setdefault(reason, []).append(name)
    for reason, names in names_by_reason.items():
        if len(names) > _MOST_NAMES_SPELT_OUT:
            patterns = dict.fromkeys(re.sub(r"\b\d+\b", "*", name) for name in names)
            names = [f"{len(names)} layers among {', '.join(patterns)}"]
        _logger.warning("Not quantised (%s): %s", reason, ", ".join(names))
    if not quantized:
        _logger.warning("No layer of the model was quantised")
