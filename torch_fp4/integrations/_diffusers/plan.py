"""Swaps packed layers into a model that is still empty, and says what fills them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torch_fp4._checkpoints.checkpoint import Checkpoint
from torch_fp4._checkpoints.fp8 import Fp8Layer
from torch_fp4._checkpoints.layers import PackedLayer
from torch_fp4._checkpoints.stored import FLOAT_DTYPES, Stored
from torch_fp4._formats import FORMATS
from torch_fp4._models.quantization import (
    Recipe,
    check_finite_weights,
    placeholder_for,
    report,
    report_expanded,
)
from torch_fp4._models.selection import has_own_forward, is_linear, why_weight_is_read
from torch_fp4._quantized import Quantized

# ComfyUI pads both sides of a weight to a multiple of this.
_PADDING = 16


@dataclass(frozen=True)
class Weight:
    """One of the model's weights: a stored layer, or some of its rows."""

    layer: PackedLayer
    rows: Tensor | None = None
    is_weight_only: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.layer.shape
        return rows if self.rows is None else len(self.rows), columns

    def read(self, out_features: int) -> Quantized:
        """A copy, so that the model outlives its file."""
        whole = self.layer.read()
        rows = torch.arange(out_features) if self.rows is None else self.rows
        global_scale = _copy(whole.global_scale)
        return Quantized(whole.codes[rows], whole.scale[rows], global_scale, whole.format)


def _copy(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.clone()


@dataclass(frozen=True)
class Source:
    """Stored tensors, by name, and the state that stands in their place."""

    stored: list[str]
    read: Callable[[], dict[str, Tensor]]


def packed_layers_of(checkpoint: Checkpoint) -> dict[str, PackedLayer]:
    checkpoint.check_supported()
    if checkpoint.convention and checkpoint.convention.settings.get("transform_config"):
        raise ValueError(
            f"{checkpoint.convention.where} has a transform_config, which is not supported in a "
            "diffusion model"
        )
    layers = {}
    for name, layer in checkpoint.layers.items():
        if isinstance(layer, Fp8Layer):
            continue
        if not isinstance(layer, PackedLayer):
            raise ValueError(f"{layer.tensors[0]} is not supported in a diffusion model")
        applied = (layer.codes, layer.scale, layer.global_scale, layer.input_global_scale)
        if other := next((each for each in layer.tensors if each not in applied), None):
            raise ValueError(f"{other} is not supported in a diffusion model")
        layers[name] = layer
    return layers


def expanded_fp8_of(checkpoint: Checkpoint) -> dict[str, Stored]:
    """The weights of its FP8 layers, which are read as floats."""
    layers = {name: each for name, each in checkpoint.layers.items() if isinstance(each, Fp8Layer)}
    report_expanded(dict.fromkeys(layers, "it is FP8"))
    return {each.codes.name: each.as_float() for each in layers.values()}


def read_float(stored: Stored, dtype: torch.dtype) -> dict[str, Tensor]:
    return {stored.name: stored.read().to(dtype)}


def place_stored(model: Module, weights: Mapping[str, Weight], quantize_x: bool) -> list[Source]:
    """`weights` has the names of the model's layers."""
    modules, sources, expanded = dict(model.named_modules()), [], {}
    for name, weight in weights.items():
        original = _linear_for(modules.get(name), weight, type(model).__name__)
        if reason := _why_float(model, name, weight):
            expanded[name] = reason
            read = partial(_read_expanded, name, weight, original)
        else:
            is_w4a4 = quantize_x and not weight.is_weight_only
            layer = placeholder_for(original, weight.layer.scheme, is_w4a4)
            model.set_submodule(name, layer)
            read = partial(_read_packed, name, weight, layer)
        sources.append(Source([each.name for each in weight.layer.tensors], read))
    report_expanded(expanded)
    return sources


def _linear_for(module: Module | None, weight: Weight, model_name: str) -> torch.nn.Linear:
    codes = weight.layer.codes
    if module is None:
        raise ValueError(f"{codes} has no place in the {model_name} that the config describes")
    if not isinstance(module, torch.nn.Linear) or has_own_forward(module):
        raise ValueError(
            f"{codes} is packed, but belongs to a {type(module).__name__}; "
            "only plain linear layers can stay packed"
        )
    shape = tuple(module.weight.shape)
    padded = tuple(size + -size % _PADDING for size in shape)
    may_be_padded = weight.layer.is_high_nibble_first and weight.rows is None
    if weight.shape != shape and not (may_be_padded and weight.shape == padded):
        raise ValueError(
            f"{codes} gives a weight of shape {list(weight.shape)}, "
            f"where the config implies {list(shape)}"
        )
    return module


def _why_float(model: Module, name: str, weight: Weight) -> str | None:
    if not set(name.split(".")).isdisjoint(getattr(model, "_keep_in_fp32_modules", None) or ()):
        return "the model lists it in _keep_in_fp32_modules"
    block_size = FORMATS[weight.layer.scheme].block_size
    if model.get_parameter(f"{name}.weight").shape[1] % block_size:
        return f"in_features is not a multiple of {block_size}"
    return why_weight_is_read(model, name)


def _read_expanded(name: str, weight: Weight, original: torch.nn.Linear) -> dict[str, Tensor]:
    values = weight.read(original.out_features).dequantize()
    return {f"{name}.weight": values[:, : original.in_features]}


def _read_packed(name: str, weight: Weight, layer: Any) -> dict[str, Tensor]:
    stored = weight.layer if layer.quantize_x else weight.layer.for_weight_only()
    layer.input_global_scale = _copy(stored.read_input_global_scale())
    packed = weight.read(layer.out_features)
    return _state(name, layer, packed.codes, packed.scale, packed.global_scale)


def _state(name: str, layer: Module, codes: Any, scale: Any, global_scale: Any) -> dict[str, Any]:
    # diffusers' loader would round a global scale to the model's dtype, so it never sees one.
    layer.weight_global_scale = global_scale
    return {f"{name}.weight": codes, f"{name}.weight_scale": scale}


def place_quantized(
    model: Module,
    floats: Mapping[str, Stored],
    recipe: Recipe,
    dtype: torch.dtype,
    device_of: Callable[[str], Any],
) -> list[Source]:
    """Each group of layers is quantised when it is asked for, from weights of type `dtype`."""
    selection, sources = recipe.select(model), []
    for name, aliases in list(selection.chosen.items()):
        if len(aliases) > 1 or not is_linear(model.get_submodule(name)):
            del selection.chosen[name]
            selection.reasons[name] = "only quantize_model packs experts and shared layers"

    def read(names: list[str]) -> dict[str, Tensor]:
        layers = []
        state: dict[str, Tensor] = {}
        for name in names:
            weight = floats[f"{name}.weight"].read().to(device_of(name), dtype)
            layers.append(torch.nn.Linear(1, 1, bias=False, device="meta"))
            layers[-1].weight = Parameter(weight, requires_grad=False)
            check_finite_weights(name, layers[-1])
        for name, packed in zip(names, recipe.pack(layers), strict=True):
            held = packed.state_dict()
            parts = held["weight"], held["weight_scale"], packed.weight_global_scale
            state |= _state(name, model.get_submodule(name), *parts)
        return state

    for names in recipe.groups(model, selection.chosen):
        for name in names:
            layer = placeholder_for(model.get_submodule(name), recipe.format, recipe.quantize_x)
            model.set_submodule(name, layer)
        sources.append(Source([f"{name}.weight" for name in names], partial(read, names)))
    report(selection)
    return sources


def check_plain(
    model: Module, plain: Mapping[str, Stored], packed: Mapping[str, Weight], where: str
) -> None:
    """For a model that is still float. diffusers would leave what is missing on the meta device."""
    expected = model.state_dict()
    for name, tensor in expected.items():
        if name.endswith(".weight") and name.removesuffix(".weight") in packed:
            continue
        if (stored := plain.get(name)) is None:
            raise ValueError(f"{where} has no {name}, which {type(model).__name__} needs")
        if stored.shape != tuple(tensor.shape):
            raise ValueError(
                f"{stored} has shape {list(stored.shape)}, "
                f"where the config implies {list(tensor.shape)}"
            )
        if tensor.is_floating_point() and stored.dtype not in FLOAT_DTYPES:
            raise ValueError(f"{stored} must be a float tensor, got {stored.header}")
    for name, stored in plain.items():
        if name not in expected and stored.owner in packed:
            raise ValueError(f"{stored} has no place in the model that the config describes")
