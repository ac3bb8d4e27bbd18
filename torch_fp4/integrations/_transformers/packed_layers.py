"""Fits an FP4 checkpoint's layers into a model that is still empty."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import Embedding, Module
from transformers import PreTrainedModel

from torch_fp4._checkpoints.checkpoint import Checkpoint
from torch_fp4._checkpoints.folder import CONFIG
from torch_fp4._checkpoints.fp8 import Fp8Layer, Fp8Stack
from torch_fp4._checkpoints.layers import OtherLayer, PackedLayer, PackedStack
from torch_fp4._models.quantization import fp8_placeholder_for, placeholder_for, report_expanded
from torch_fp4._models.selection import (
    has_own_forward,
    holds_float_experts,
    is_linear,
    why_weight_is_read,
)
from torch_fp4._models.stored_experts import StoredExperts, gather_experts
from torch_fp4.integrations._transformers.config import Request
from torch_fp4.integrations._transformers.embeddings import (
    place_embedding,
    why_embedding_is_expanded,
)
from torch_fp4.integrations._transformers.fit import check_spare, module_of, put_placeholder
from torch_fp4.integrations._transformers.mamba import leave_fused_kernel, mixer_above
from torch_fp4.integrations._transformers.renaming import Destination, Renaming
from torch_fp4.integrations._transformers.rotations import Rotations
from torch_fp4.integrations._transformers.sources import Source, packed_state
from torch_fp4.nn._embedding import float_matrix
from torch_fp4.nn._experts import Experts
from torch_fp4.nn._fp8_linear import Fp8Linear
from torch_fp4.nn._linear import Linear, is_conv1d
from torch_fp4.nn._packed import Device
from torch_fp4.nn._rotation import RotatedFp8Linear, RotatedLinear
from torch_fp4.nn._scaled_linear import ScaledLinear
from torch_fp4.nn._unfused_experts import UnfusedExperts


def place_packed_layers(
    model: PreTrainedModel,
    checkpoint: Checkpoint,
    renaming: Renaming,
    request: Request,
    rotations: Rotations,
) -> list[Source]:
    """Swaps in placeholders, and returns what fills them."""
    layers = {
        key: each for key, each in checkpoint.layers.items() if not isinstance(each, OtherLayer)
    }
    sources, expanded = [], {}
    floats = {name for to in renaming.destinations(checkpoint.plain).values() for name in to.names}
    for owner, stored in list(experts_in(model, checkpoint, renaming)):
        sources.append(_place_experts(model, owner, stored, request.defers_experts, rotations))
        for each in stored.packed:
            del layers[each]

    for weight, destination in renaming.destinations(f"{each}.weight" for each in layers).items():
        layer = layers[weight.removesuffix(".weight")]
        if (name := _linear_for(model, layer, destination)) is None:
            continue
        assert isinstance(layer, PackedLayer | Fp8Layer)
        if reason := _why_expanded(model, name, layer, floats):
            expanded[name] = reason
            read = partial(_read_expanded, name, layer, model.get_submodule(name))
            sources.append(Source(layer.tensors, [f"{name}.weight"], read))
            continue
        if mixer := mixer_above(model, name):
            mixer.register_forward_pre_hook(leave_fused_kernel)
        own = rotations.of(layer.codes.owner)
        if isinstance(layer, Fp8Layer):
            sources.append(_place_fp8(model, name, layer, bool(own)))
        elif isinstance(model.get_submodule(name), Embedding):
            sources.append(place_embedding(model, name, layer))
        else:
            sources.append(_place_linear(model, name, layer, request.quantize_x, bool(own)))
        rotations.give(name, model.get_submodule(name), own)
    report_expanded(expanded)
    return sources


def _why_expanded(
    model: PreTrainedModel, name: str, layer: PackedLayer | Fp8Layer, floats: set[str]
) -> str | None:
    if isinstance(module := model.get_submodule(name), Embedding):
        if isinstance(layer, Fp8Layer) or layer.pre_quant_scale:
            return "an embedding in FP8, or with AWQ's scale"
        return why_embedding_is_expanded(model, name, floats)
    if has_own_forward(module):
        return f"{type(module).__name__} has its own forward"
    return None if mixer_above(model, name) else why_weight_is_read(model, name)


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
    model: PreTrainedModel, name: str, stored: StoredExperts, may_defer: bool, rotations: Rotations
) -> Source:
    ties = model.all_tied_weights_keys
    if any(each.startswith(f"{name}.") for each in (*ties, *ties.values())):
        raise ValueError(f"{stored.first.codes} is packed, but {CONFIG} ties it to another")
    original, is_rotated = model.get_submodule(name), any(map(rotations.of, stored.layers))
    placeholder = stored.empty_module(original, is_rotated)
    for part, layers in stored.names_by_part(placeholder).items() if is_rotated else ():
        own = rotations.of(layers[0])
        if other := next((each for each in layers if rotations.of(each) != own), None):
            raise ValueError(
                f"{stored.layers[other].codes} is not rotated as {layers[0]} is "
                "(transform_config), but a layer's experts must be alike"
            )
        rotations.give(f"{name}.down", placeholder._parts()[part][0], own)

    def read(device: Device) -> dict[str, Tensor]:
        experts = stored.empty_module(original, is_rotated)
        if not may_defer or isinstance(experts, UnfusedExperts):
            stored.fill(experts, device)
        return experts.state_dict(prefix=f"{name}.")

    return Source(stored.tensors, put_placeholder(model, name, placeholder), read)


def _linear_for(
    model: PreTrainedModel, layer: PackedLayer | PackedStack | Fp8Layer | Fp8Stack, to: Destination
) -> str | None:
    """The name of the layer in the model, or None if the model rightly does without it."""
    (weight, *_), model_name = to.names, type(model).__name__
    original = module_of(model, weight)
    if original is None or isinstance(layer, PackedStack | Fp8Stack):
        check_spare(model, layer.codes, weight)
        return None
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
    if (shape := float_matrix(original).shape) != layer.shape:
        raise ValueError(
            f"{layer.codes} holds a weight of shape {list(layer.shape)}, "
            f"where {CONFIG} implies {list(shape)}"
        )
    return weight.removesuffix(".weight")


def _place_linear(
    model: PreTrainedModel, name: str, layer: PackedLayer, quantize_x: bool, is_rotated: bool
) -> Source:
    stored, layer = layer.tensors, layer if quantize_x else layer.for_weight_only()
    # Only ModelOpt has the one, and only compressed-tensors the other.
    kind = ScaledLinear if layer.pre_quant_scale else RotatedLinear if is_rotated else Linear
    placeholder = placeholder_for(model.get_submodule(name), layer.scheme, quantize_x, kind)
    if layer.input_global_scale:
        placeholder.input_global_scale = torch.empty((), dtype=torch.float32, device="meta")

    def read(device: Device) -> dict[str, Tensor]:
        return packed_state(
            name,
            layer.read(),
            input_global_scale=layer.read_input_global_scale(),
            pre_quant_scale=layer.read_pre_quant_scale(),
        )

    return Source(stored, _put_linear(model, name, placeholder), read)


def _place_fp8(model: PreTrainedModel, name: str, layer: Fp8Layer, is_rotated: bool) -> Source:
    kind = RotatedFp8Linear if is_rotated else Fp8Linear
    placeholder = fp8_placeholder_for(model.get_submodule(name), layer.scheme, kind)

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
    values = values.to(float_matrix(original).dtype)
    return {f"{name}.weight": values.T.contiguous() if is_conv1d(original) else values}
