"""Fits an FP4 checkpoint's layers into a model that is still empty."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import Embedding, Module
from transformers import PreTrainedModel

from torch_fp4._checkpoints.checkpoint import Checkpoint
from torch_fp4._checkpoints.folder import CONFIG
from torch_fp4._checkpoints.fp8 import Fp8Layer
from torch_fp4._checkpoints.layers import OtherLayer, PackedLayer, PackedStack
from torch_fp4._models.quantization import placeholder_for, report_expanded
from torch_fp4._models.selection import (
    has_own_forward,
    holds_float_experts,
    is_linear,
    why_weight_is_read,
)
from torch_fp4._models.stored_experts import StoredExperts, gather_experts
from torch_fp4.integrations._transformers.config import Request
from torch_fp4.integrations._transformers.fit import check_spare, module_of, put_placeholder
from torch_fp4.integrations._transformers.renaming import Destination, Renaming
from torch_fp4.integrations._transformers.sources import Source
from torch_fp4.nn._experts import Experts
from torch_fp4.nn._fp8_linear import Fp8Linear
from torch_fp4.nn._linear import Linear, float_weight, is_conv1d
from torch_fp4.nn._packed import Device
from torch_fp4.nn._scaled_linear import ScaledLinear


def place_packed_layers(
    model: PreTrainedModel, checkpoint: Checkpoint, renaming: Renaming, request: Request
) -> list[Source]:
    """Swaps in placeholders, and returns what fills them."""
    layers = {
        key: each for key, each in checkpoint.layers.items() if not isinstance(each, OtherLayer)
    }
    sources, expanded = [], {}
    for owner, stored in list(experts_in(model, checkpoint, renaming)):
        sources.append(_place_experts(model, owner, stored, request.defers_experts))
        for each in stored.packed:
            del layers[each]

    for weight, destination in renaming.destinations(f"{each}.weight" for each in layers).items():
        layer = layers[weight.removesuffix(".weight")]
        if (name := _linear_for(model, layer, destination)) is None:
            continue
        assert isinstance(layer, PackedLayer | Fp8Layer)
        if reason := _why_expanded(model, name):
            expanded[name] = reason
            read = partial(_read_expanded, name, layer, model.get_submodule(name))
            sources.append(Source(layer.tensors, [f"{name}.weight"], read))
        elif isinstance(layer, Fp8Layer):
            sources.append(_place_fp8(model, name, layer))
        else:
            sources.append(_place_linear(model, name, layer, request.quantize_x))
    report_expanded(expanded)
    return sources


def _why_expanded(model: PreTrainedModel, name: str) -> str | None:
    if isinstance(module := model.get_submodule(name), Embedding):
        return "an embedding"
    if has_own_forward(module):
        return f"{type(module).__name__} has its own forward"
    return why_weight_is_read(model, name)


def _matrix_of(module: Module) -> Tensor:
    return module.weight if isinstance(module, Embedding) else float_weight(module)


def experts_in(
    model: PreTrainedModel, checkpoint: Checkpoint, renaming: Renaming
) -> Iterator[tuple[str, StoredExperts]]:
    """The stored experts that belong to the model's experts modules, with those modules' names."""
    modules = {
        name
        for name, module in model.named_modules()
        if isinstance(module, Experts) or holds_float_experts(name, module)
    }
    for stored in gather_experts(checkpoint):
        name = renaming.renamed(f"{stored.stored_name}.down_proj").rpartition(".")[0]
        if name in modules:
            modules.remove(name)
            yield name, stored


def _place_experts(
    model: PreTrainedModel, name: str, stored: StoredExperts, is_deferred: bool
) -> Source:
    ties = model.all_tied_weights_keys
    if any(each.startswith(f"{name}.") for each in (*ties, *ties.values())):
        raise ValueError(f"{stored.first.codes} is packed, but {CONFIG} ties it to another")
    for layer in stored.layers.values():
        if layer.pre_quant_scale:
            raise ValueError(f"{layer.pre_quant_scale} is AWQ's scale, which experts cannot take")
    original = model.get_submodule(name)

    def read(device: Device) -> dict[str, Tensor]:
        experts = stored.empty_module(original)
        if not is_deferred:
            stored.fill(experts, device)
        return experts.state_dict(prefix=f"{name}.")

    targets = put_placeholder(model, name, stored.empty_module(original))
    return Source(stored.tensors, targets, read)


def _linear_for(
    model: PreTrainedModel, layer: PackedLayer | PackedStack | Fp8Layer, to: Destination
) -> str | None:
    """The name of the layer in the model, or None if the model rightly does without it."""
    (weight, *_), model_name = to.names, type(model).__name__
    if (original := module_of(model, weight)) is None or isinstance(layer, PackedStack):
        check_spare(model, layer.codes, weight)
        return None
    if isinstance(layer, Fp8Layer) and holds_float_experts(weight, original):
        raise ValueError(f"{layer.codes} is an expert's weight in FP8, which is not supported")
    if to.pattern is not None:
        raise ValueError(f"{layer.codes} is packed, but {model_name} must rearrange that weight")
    if not is_linear(original) and not isinstance(original, Embedding):
        raise ValueError(
            f"{layer.codes} is packed, but belongs to a {type(original).__name__}; "
            "only linear layers and embeddings can be read packed"
        )
    if weight in model.all_tied_weights_keys:
        raise ValueError(
            f"{layer.codes} is packed, but {CONFIG} ties it to another weight; "
            "set tie_word_embeddings to false there"
        )
    if (shape := _matrix_of(original).shape) != layer.shape:
        raise ValueError(
            f"{layer.codes} holds a weight of shape {list(layer.shape)}, "
            f"where {CONFIG} implies {list(shape)}"
        )
    return weight.removesuffix(".weight")


def _place_linear(
    model: PreTrainedModel, name: str, layer: PackedLayer, quantize_x: bool
) -> Source:
    stored, layer = layer.tensors, layer if quantize_x else layer.for_weight_only()
    kind = ScaledLinear if layer.pre_quant_scale else Linear
    placeholder = placeholder_for(model.get_submodule(name), layer.scheme, quantize_x, kind)
    if layer.input_global_scale:
        placeholder.input_global_scale = torch.empty((), dtype=torch.float32, device="meta")

    def read(device: Device) -> dict[str, Tensor]:
        weight = layer.read()
        state = {
            "weight": weight.codes,
            "weight_scale": weight.scale,
            "weight_global_scale": weight.global_scale,
            "input_global_scale": layer.read_input_global_scale(),
            "pre_quant_scale": layer.read_pre_quant_scale(),
        }
        return {f"{name}.{key}": each for key, each in state.items() if each is not None}

    return Source(stored, _put_linear(model, name, placeholder), read)


def _place_fp8(model: PreTrainedModel, name: str, layer: Fp8Layer) -> Source:
    original, (rows, columns) = model.get_submodule(name), layer.shape
    has_bias, dtype = original.bias is not None, float_weight(original).dtype
    placeholder = Fp8Linear(
        columns, rows, has_bias, format=layer.scheme, device="meta", dtype=dtype
    )

    def read(device: Device) -> dict[str, Tensor]:
        weight = layer.read()
        return {f"{name}.weight": weight.codes, f"{name}.weight_scale": weight.scale}

    return Source(layer.tensors, _put_linear(model, name, placeholder), read)


def _put_linear(model: PreTrainedModel, name: str, placeholder: Module) -> list[str]:
    """The bias is a float tensor like any other, which transformers loads."""
    return [each for each in put_placeholder(model, name, placeholder) if each != f"{name}.bias"]


def _read_expanded(
    name: str, layer: PackedLayer | Fp8Layer, original: Module, device: Device
) -> dict[str, Tensor]:
    values = layer.read().dequantize()
    if isinstance(layer, PackedLayer) and (factors := layer.read_pre_quant_scale()) is not None:
        values = values * factors
    values = values.to(_matrix_of(original).dtype)
    return {f"{name}.weight": values.T.contiguous() if is_conv1d(original) else values}
