"""Keeps a packed embedding packed, together with the modules that are tied to it."""

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel

from torch_fp4._checkpoints.layers import PackedLayer
from torch_fp4._models.quantization import placeholder_for
from torch_fp4._models.selection import has_own_forward, why_weight_is_read
from torch_fp4.integrations._transformers.fit import put_placeholder
from torch_fp4.integrations._transformers.sources import Source, packed_state
from torch_fp4.nn._embedding import Embedding, is_plain_lookup
from torch_fp4.nn._packed import Device


def tied_to(model: PreTrainedModel, name: str) -> list[str]:
    """The modules that share the weight of this one, such as the output head."""
    ties = model.all_tied_weights_keys
    return [each.removesuffix(".weight") for each in ties if ties[each] == f"{name}.weight"]


def why_embedding_is_expanded(model: PreTrainedModel, name: str, stored: set[str]) -> str | None:
    """`stored` has the model's names for the checkpoint's float tensors."""
    if not stored:  # OLMo's norms have no weights
        return "transformers takes a model's dtype from a float weight, and it has no other"
    for each in (name, *tied_to(model, name)):
        module = model.get_submodule(each)
        if f"{each}.weight" in stored:
            return f"it is tied to {each}, which is stored in float"
        if not _is_plain(module):
            return f"{type(module).__name__} has its own forward"
        if reason := why_weight_is_read(model, each):
            return reason
    return None


def _is_plain(module: Module) -> bool:
    if isinstance(module, torch.nn.Embedding):
        return is_plain_lookup(module)
    return isinstance(module, torch.nn.Linear) and not has_own_forward(module)


def place_embedding(model: PreTrainedModel, name: str, layer: PackedLayer) -> Source:
    """transformers ties the block scales too, once they are in its table. It ties no buffer."""
    tied = tied_to(model, name)
    targets = put_placeholder(model, name, _placeholder(model.get_submodule(name), layer.scheme))
    for each in tied:
        put_placeholder(model, each, _placeholder(model.get_submodule(each), layer.scheme))
        model.all_tied_weights_keys[f"{each}.weight_scale"] = f"{name}.weight_scale"
    copies = [f"{each}.weight_global_scale" for each in tied if layer.global_scale]

    def read(device: Device) -> dict[str, Tensor]:
        state = packed_state(name, layer.read())
        return state | {key: state[f"{name}.weight_global_scale"].clone() for key in copies}

    return Source(layer.tensors, targets + copies, read)


def _placeholder(module: Module, format: str) -> Module:
    if isinstance(module, torch.nn.Embedding):
        return Embedding(module, format)
    return placeholder_for(module, format, quantize_x=False)
