"""Swaps a model's float linear layers and experts for packed ones."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch.nn import Module

from torch_fp4 import _checks
from torch_fp4._formats import FORMATS, NVFP4
from torch_fp4._models.names import outside_adapter
from torch_fp4._models.selection import (
    Selection,
    holds_float_experts,
    is_linear,
    select,
)
from torch_fp4._quantized import Quantized, nvfp4_global_scale, quantize
from torch_fp4.nn._experts import (
    check_finite_experts,
    empty_like,
    quantize_experts,
    say_that_experts_are_weight_only,
)
from torch_fp4.nn._float_experts import FloatExperts
from torch_fp4.nn._fp8_linear import Fp8Linear
from torch_fp4.nn._linear import Linear, float_weight, replacement_for
from torch_fp4.nn._packed import check_finite
from torch_fp4.nn._precision import set_precision

_logger = logging.getLogger("torch_fp4")
_MOST_NAMES_SPELT_OUT = 8
_FUSED_BY_ENGINES = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


@dataclass(frozen=True)
class Recipe:
    """The options of `quantize_model`. Quantising a checkpoint as it loads follows them too."""

    format: str
    rule: str | None
    quantize_x: bool
    skip: tuple[str, ...]
    share_global_scales: bool
    precision: str = "exact"

    @classmethod
    def of(
        cls,
        format: str,
        rule: str | None,
        quantize_x: bool,
        skip: str | Iterable[str],
        share_global_scales: bool,
        precision: str = "exact",
    ) -> "Recipe":
        parsed = _checks.parse_format(format)
        if rule is not None:
            _checks.check_choice("rule", rule, parsed.rules, f" for {format}")
        _checks.check_precision(precision)
        patterns = (skip,) if isinstance(skip, str) else tuple(skip)
        return cls(format, rule, quantize_x, patterns, share_global_scales, precision)

    def select(self, model: Module) -> Selection:
        return select(model, FORMATS[self.format], self.skip)

    def groups(self, model: Module, chosen: Iterable[str]) -> list[list[str]]:
        """The names of the modules that are packed together, to get one global scale."""
        if self.share_global_scales and self.format == NVFP4.name:
            return as_engines_group(model, chosen)
        return [[name] for name in chosen]

    def pack(self, floats: Sequence[Module]) -> Sequence[Module]:
        """The replacements of one group's modules."""
        if not is_linear(floats[0]):
            source = FloatExperts.of(floats[0])
            experts = quantize_experts(source, self.format, self.rule, self.share_global_scales)
            return [experts.train(floats[0].training)]
        layers = _quantize_together(floats, self.format, self.rule)
        for layer in layers:
            layer.quantize_x = self.quantize_x
        return layers


def fused_by_engines(in_features: Mapping[str, int]) -> list[list[str]]:
    """Among these layers, the siblings that a serving engine runs as one, with one global scale."""
    groups: dict[tuple[object, ...], list[str]] = {}
    for name, width in in_features.items():
        parent, _, own_name = outside_adapter(name).rpartition(".")
        for family in _FUSED_BY_ENGINES:
            if own_name in family:
                groups.setdefault((parent, family, width), []).append(name)
    return [names for names in groups.values() if len(names) > 1]


def as_engines_group(model: Module, names: Iterable[str]) -> list[list[str]]:
    """These float modules, each alone or with the siblings that an engine fuses it with."""
    groups = {name: [name] for name in names}
    layers = {name: model.get_submodule(name) for name in groups}
    widths = {name: float_weight(each).shape[1] for name, each in layers.items() if is_linear(each)}
    for first, *others in fused_by_engines(widths):
        groups[first] += [groups.pop(name)[0] for name in others]
    return list(groups.values())


class Placement:
    """Where a model's weights are. Here they are simply in their modules."""

    def select(self, model: Module, recipe: Recipe) -> Selection:
        return recipe.select(model)

    def at_hand(self, modules: Sequence[Module]) -> AbstractContextManager[None]:
        return nullcontext()

    def inherit(self, packed: Module, original: Module) -> None:
        pass


def usable_device(device: torch.device | str | int) -> torch.device:
    """A wrong device is better found before the long work than after."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(
            f"device must be one that torch can use, got {device!r}: {error}"
        ) from None


def checked_selection(model: Module, recipe: Recipe, placement: Placement) -> Selection:
    """Every refusal comes here, before the first change."""
    if is_linear(model):
        raise ValueError("a single layer cannot be replaced in place; use nn.Linear.from_float")
    if holds_float_experts("", model):
        raise ValueError("a single module cannot be replaced in place; use nn.Experts.from_float")
    selection = placement.select(model, recipe)
    for name in selection.chosen:
        with placement.at_hand([model.get_submodule(name)]):
            check_finite_weights(name, model.get_submodule(name))
    return selection


def quantize_in_place(model: Module, recipe: Recipe, placement: Placement, progress: bool) -> None:
    selection = checked_selection(model, recipe, placement)
    groups = recipe.groups(model, selection.chosen)
    for names in _with_bar(groups) if progress else groups:
        floats = [model.get_submodule(name) for name in names]
        with placement.at_hand(floats):
            replacements = recipe.pack(floats)
        for name, original, packed in zip(names, floats, replacements, strict=True):
            placement.inherit(packed, original)
            for alias in selection.chosen[name]:
                model.set_submodule(alias, packed)
    conclude(model, recipe, selection)


def conclude(model: Module, recipe: Recipe, selection: Selection) -> None:
    for name in selection.chosen:  # only now, so that calibration gives the same bytes under each
        set_precision(model.get_submodule(name), recipe.precision)
    if selection.chosen:
        leave_float_fast_paths(model)
    report(selection)
    if recipe.quantize_x:
        say_that_experts_are_weight_only(model)


def placeholder_for(
    module: Module, format: str, quantize_x: bool, kind: type[Linear] = Linear
) -> Module:
    """The packed twin of a float linear layer or of float experts, on the meta device."""
    if not is_linear(module):
        return empty_like(FloatExperts.of(module), format, "meta")
    weight = float_weight(module)
    out_features, in_features = weight.shape
    return kind(
        in_features,
        out_features,
        bias=module.bias is not None,
        format=format,
        quantize_x=quantize_x,
        device="meta",
        dtype=weight.dtype,
    )


def fp8_placeholder_for(layer: Module, format: str, kind: type[Fp8Linear] = Fp8Linear) -> Module:
    weight, has_bias = float_weight(layer), layer.bias is not None
    out_features, in_features = weight.shape
    return kind(
        in_features, out_features, has_bias, format=format, device="meta", dtype=weight.dtype
    )


def check_finite_weights(name: str, module: Module) -> None:
    if is_linear(module):
        check_finite(f"{name}.weight", float_weight(module))
    else:
        check_finite_experts(name, FloatExperts.of(module))


def leave_float_fast_paths(model: Module) -> None:
    """torch's fast paths for these two pass the weights to a float kernel."""
    for module in model.modules():
        if isinstance(module, torch.nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, torch.nn.TransformerEncoder):
            module.use_nested_tensor = False


def report(selection: Selection) -> None:
    for reason, names in _describe_by_reason(selection.reasons):
        _logger.warning("Not quantised (%s): %s", reason, names)
    if not selection.chosen:
        _logger.warning("No layer of the model was quantised")


def report_expanded(reasons: Mapping[str, str]) -> None:
    for reason, names in _describe_by_reason(reasons):
        _logger.warning("Expanded to float (%s): %s", reason, names)


def report_uncalibrated(names: Iterable[str]) -> None:
    for reason, described in _describe_by_reason(dict.fromkeys(names, "no batch reached it")):
        _logger.warning("Quantised without calibration (%s): %s", reason, described)


def _describe_by_reason(reasons: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each reason, and its layers in few words."""
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        names_by_reason.setdefault(reason, []).append(name)
    for reason, names in names_by_reason.items():
        if len(names) > _MOST_NAMES_SPELT_OUT:
            patterns = dict.fromkeys(re.sub(r"\b\d+\b", "*", name) for name in names)
            names = [f"{len(names)} layers among {', '.join(patterns)}"]
        yield reason, ", ".join(names)


def _with_bar(groups: Iterable[list[str]]) -> Iterator[list[str]]:
    from tqdm import tqdm

    yield from tqdm(groups, "Quantising", unit="layer")


def _quantize_together(layers: Sequence[Module], format: str, rule: str | None) -> list[Linear]:
    weights = [float_weight(layer) for layer in layers]
    if len(layers) == 1:
        return [replacement_for(layers[0], quantize(weights[0], format, rule=rule))]
    # The weights' extremes give the same global scale as all of them would, with no copy.
    extremes = weights[0].new_zeros(2 * len(weights), dtype=torch.float32)
    for slot, weight in zip(extremes.view(-1, 2), weights, strict=True):
        if weight.numel():
            slot.copy_(torch.stack(weight.aminmax()))
    replacements, shared = [], nvfp4_global_scale(extremes, rule)
    for layer, weight in zip(layers, weights, strict=True):
        global_scale = shared.to(weight.device, copy=True)
        codes, scale = torch.ops.fp4.quantize(weight, format, global_scale, rule=rule)
        replacements.append(replacement_for(layer, Quantized(codes, scale, global_scale, format)))
    return replacements
