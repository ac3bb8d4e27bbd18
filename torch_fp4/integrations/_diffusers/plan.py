"""Swaps packed layers into a model that is still empty, and says what fills them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torch_fp4._checkpoints.checkpoint import Checkpoint
from torch_fp4._checkpoints.fp8 import BLOCK, PER_BLOCK, PER_TENSOR, Fp8Layer, Fp8Weight
from torch_fp4._checkpoints.layers import PackedLayer
from torch_fp4._checkpoints.stored import FLOAT_DTYPES, Stored
from torch_fp4._formats import FORMATS
from torch_fp4._models.quantization import (
    Recipe,
    check_finite_weights,
    fp8_placeholder_for,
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

    layer: PackedLayer | Fp8Layer
    rows: Tensor | None = None
    is_weight_only: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.layer.shape
        return rows if self.rows is None else len(self.rows), columns

    @property
    def cuts_blocks(self) -> bool:
        """Whether some 128 of its rows, which would share FP8 scales, have different ones."""
        if self.layer.scheme != PER_BLOCK or self.rows is None:
            return False
        return any(len((each // BLOCK[0]).unique()) > 1 for each in self.rows.split(BLOCK[0]))

    def values(self, out_features: int) -> Tensor:
        return self.layer.read().dequantize()[self._rows(out_features)]

    def read(self, out_features: int) -> Quantized | Fp8Weight:
        """A copy, so that the model outlives its file."""
        whole, rows = self.layer.read(), self._rows(out_features)
        if isinstance(whole, Fp8Weight):
            of_scale = {PER_TENSOR: rows[:1] * 0, PER_BLOCK: rows[:: BLOCK[0]] // BLOCK[0]}
            scale = whole.scale[of_scale.get(whole.format, rows)]
            return Fp8Weight(whole.codes[rows], scale, whole.format)
        global_scale = _copy(whole.global_scale)
        return Quantized(whole.codes[rows], whole.scale[rows], global_scale, whole.format)

    def _rows(self, out_features: int) -> Tensor:
        return torch.arange(out_features) if self.rows is None else self.rows


def _copy(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.clone()


@dataclass(frozen=True)
class Source:
    """Stored tensors, by name, and the state that stands in their place."""

    stored: list[str]
    read: Callable[[], dict[str, Tensor]]


def packed_layers_of(checkpoint: Checkpoint) -> dict[str, PackedLayer | Fp8Layer]:
    if checkpoint.convention and checkpoint.convention.settings.get("transform_config"):
        raise ValueError(
            f"{checkpoint.convention.where} has a transform_config, which is not supported in a "
            "diffusion model"
        )
    checkpoint.check_supported()
    for stored in checkpoint.transforms.values():
        raise ValueError(f"{stored} is a rotation, which is not supported in a diffusion model")
    layers: dict[str, PackedLayer | Fp8Layer] = {}
    for name, layer in checkpoint.layers.items():
        if isinstance(layer, Fp8Layer):
            layers[name] = layer
            continue
        if not isinstance(layer, PackedLayer):
            raise ValueError(f"{layer.tensors[0]} is not supported in a diffusion model")
        applied = (layer.codes, layer.scale, layer.global_scale, layer.input_global_scale)
        if other := next((each for each in layer.tensors if each not in applied), None):
            raise ValueError(f"{other} is not supported in a diffusion model")
        layers[name] = layer
    return layers


def place_stored(model: Module, weights: Mapping[str, Weight], quantize_x: bool) -> list[Source]:
    """`weights` has the names of the model's layers."""
    modules, sources, expanded = dict(model.named_modules()), [], {}
    for name, weight in weights.items():
        is_fp8 = isinstance(weight.layer, Fp8Layer)
        if is_fp8 and name not in modules:
            continue  # diffusers reports and drops it, as it would a float layer
        original = _linear_for(modules.get(name), weight, type(model).__name__)
        if reason := _why_float(model, name, weight):
            expanded[name] = reason
            read = partial(_read_expanded, name, weight, original.weight.shape)
        elif is_fp8:
            layer: Module = fp8_placeholder_for(original, weight.layer.scheme)
            model.set_submodule(name, layer)
            read = partial(_read_fp8, name, weight, layer)
        else:
            is_w4a4 = quantize_x and not weight.is_weight_only
            layer = placeholder_for(original, weight.layer.scheme, is_w4a4)
            model.set_submodule(name, layer)
            read = partial(_read_packed, name, weight, layer)
        sources.append(Source([each.name for each in weight.layer.tensors], read))
    report_expanded(expanded)
    return sources


def _linear_for(module: Module | None, weight: Weight, model_name: str) -> Any:
    codes = weight.layer.codes
    if module is None:
        raise ValueError(f"{codes} has no place in the {model_name} that the config describes")
    is_fp8 = isinstance(weight.layer, Fp8Layer)
    if not (_is_plain_linear(module) or (is_fp8 and "weight" in module._parameters)):
        raise ValueError(
            f"{codes} is packed, but belongs to a {type(module).__name__}; "
            "only plain linear layers can stay packed"
        )
    shape = tuple(module.get_parameter("weight").shape)
    padded = tuple(size + -size % _PADDING for size in shape)
    may_be_padded = getattr(weight.layer, "is_high_nibble_first", False) and weight.rows is None
    if weight.shape != shape and not (may_be_padded and weight.shape == padded):
        raise ValueError(
            f"{codes} gives a weight of shape {list(weight.shape)}, "
            f"where the config implies {list(shape)}"
        )
    return module


def _is_plain_linear(module: Module) -> bool:
    return isinstance(module, torch.nn.Linear) and not has_own_forward(module)


def _why_float(model: Module, name: str, weight: Weight) -> str | None:
    if not set(name.split(".")).isdisjoint(getattr(model, "_keep_in_fp32_modules", None) or ()):
        return "the model lists it in _keep_in_fp32_modules"
    if not _is_plain_linear(module := model.get_submodule(name)):
        return f"a {type(module).__name__} in FP8"
    if weight.cuts_blocks:
        return "diffusers splits it within a block of FP8 scales"
    format = FORMATS.get(weight.layer.scheme)
    if format and model.get_parameter(f"{name}.weight").shape[1] % format.block_size:
        return f"in_features is not a multiple of {format.block_size}"
    return why_weight_is_read(model, name)


def _read_expanded(name: str, weight: Weight, shape: torch.Size) -> dict[str, Tensor]:
    return {f"{name}.weight": weight.values(shape[0])[:, : shape[1]]}


def _read_fp8(name: str, weight: Weight, layer: Any) -> dict[str, Tensor]:
    stored = weight.read(layer.out_features)
    layer.weight_scale = stored.scale  # past diffusers' loader, as a global scale is
    return {f"{name}.weight": stored.codes}


def _read_packed(name: str, weight: Weight, layer: Any) -> dict[str, Tensor]:
    assert isinstance(weight.layer, PackedLayer)
    stored = weight.layer if layer.quantize_x else weight.layer.for_weight_only()
    layer.input_global_scale = _copy(stored.read_input_global_scale())
    packed: Any = weight.read(layer.out_features)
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
