"""Lets `load_state_dict` take back a saved file, as Trainer expects when it resumes.

This gives the file's tensors the model's names. The packed modules then read their saved form.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel

from torch_fp4._checkpoints.exporters.compressed_tensors import CompressedTensors
from torch_fp4._checkpoints.exporters.modelopt import ModelOpt
from torch_fp4._formats import FLOAT_DTYPES, MXFP4, NVFP4
from torch_fp4._models.fusion import FusedPart
from torch_fp4._models.names import unwrapped
from torch_fp4._models.selection import is_linear
from torch_fp4.integrations._dequantizing import expand_to_train
from torch_fp4.integrations._transformers.export import has_awq_scales
from torch_fp4.integrations._transformers.mamba import mixer_above
from torch_fp4.integrations._transformers.matrices import ties_to_embeddings
from torch_fp4.integrations._transformers.renaming import Renaming
from torch_fp4.integrations._transformers.rotations import lacks_folded_rotation
from torch_fp4.nn import Experts, Linear
from torch_fp4.nn._embedding import Embedding, float_matrix
from torch_fp4.nn._fp8_linear import Fp8Linear
from torch_fp4.nn._linear import is_conv1d
from torch_fp4.nn._packed import PackedModule
from torch_fp4.nn._rotation import Rotation


def rename_saved_tensors(model: PreTrainedModel, state: dict[str, Any], prefix: str) -> None:
    _expand_as_stored(model, state, prefix)
    modules = dict(model.named_modules(remove_duplicate=False))
    _take_rotations(modules, state, prefix)
    _expand_where_float(modules, state, prefix)
    _rename(model, modules, state, prefix)
    for name, module in modules.items():
        if lacks_folded_rotation(module, state.get(key := f"{prefix}{name}.weight")):
            raise ValueError(f"{key} lacks its rotation; load the folder with from_pretrained")
    if has_awq_scales(model):
        _respell_modelopt(modules, state, prefix)
    if any(isinstance(each, Embedding) for each in modules.values()):
        _repeat_for_tied(model, state, prefix)


def _rename(
    model: PreTrainedModel, modules: dict[str, Module], state: dict[str, Any], prefix: str
) -> None:
    known = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    known |= {name for name, _ in model.named_buffers(remove_duplicate=False)}
    names = (key.removeprefix(prefix) for key in state if key.startswith(prefix))
    if not (unknown := [name for name in names if name not in known]):
        return

    packed = {
        unwrapped(name): name
        for name, module in modules.items()
        if isinstance(module, Linear | Fp8Linear | Embedding | Experts | FusedPart)
    }
    floats = {unwrapped(name): name for name in known}
    renaming = Renaming(model)
    readers: dict[str, Callable[[], Tensor]] = {}
    for name, destination in renaming.destinations(unknown).items():
        if all(each in floats and not _within(packed, each) for each in destination.names):
            readers[name] = state.pop(prefix + name).detach
        elif inside := _within(packed, name) or _within(packed, renaming.renamed(name)):
            state[prefix + inside] = state.pop(prefix + name)
    state.update({prefix + floats[name]: each for name, each in renaming.convert(readers).items()})


def _expand_as_stored(model: PreTrainedModel, state: dict[str, Any], prefix: str) -> None:
    """A model may have had these in float when it was saved, as loading once expanded them."""
    names = [
        name
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, Embedding)
        or (isinstance(module, PackedModule) and mixer_above(model, name))
    ]
    if names:
        weights = {key: each for key, each in state.items() if key.endswith(".weight")}
        floats = {key.removeprefix(prefix) for key, each in weights.items() if _is_float(each)}
        floats = set(map(Renaming(model).renamed, floats))
        names = [name for name in names if f"{name}.weight" in floats]
        expand_to_train(model, names, "the state has it in float")


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in FLOAT_DTYPES


def _expand_where_float(modules: dict[str, Module], state: dict[str, Any], prefix: str) -> None:
    """A state may hold a layer packed that this model has in float, to read its weight."""
    for name, module in modules.items():
        own = f"{prefix}{name}."
        has_matrix = is_linear(module) or isinstance(module, torch.nn.Embedding)
        if has_matrix and not isinstance(module, PackedModule) and f"{own}weight_scale" in state:
            scale, (rows, columns) = state[f"{own}weight_scale"], float_matrix(module).shape
            format = NVFP4 if scale.shape[-1] * NVFP4.block_size == columns else MXFP4
            layer = Linear(columns, rows, bias=False, format=format.name)
            keys = [key for key in state if key.startswith(own) and key != f"{own}bias"]
            layer.load_state_dict({key.removeprefix(own): state.pop(key) for key in keys})
            values = layer._quantized().dequantize()
            state[f"{own}weight"] = values.T if is_conv1d(module) else values


def _take_rotations(modules: dict[str, Module], state: dict[str, Any], prefix: str) -> None:
    """A file has each matrix once, where a state has it for every layer. None is ever trained."""
    rotations = {name: each for name, each in modules.items() if isinstance(each, Rotation)}
    endings = tuple({each.transform.tensor_name("") for each in rotations.values()})
    for key in [key for key in state if key.startswith(prefix) and key.endswith(endings)]:
        matrix = state.pop(key).float().cpu()
        same = {each for each in set(rotations.values()) if torch.equal(each.weight.cpu(), matrix)}
        if not same:
            raise ValueError(f"{key} is not the model's own; load the folder with from_pretrained")
        held = {name: each for name, each in rotations.items() if each in same}
        state.update({f"{prefix}{name}.weight": each.weight for name, each in held.items()})


def _respell_modelopt(modules: dict[str, Module], state: dict[str, Any], prefix: str) -> None:
    """A model with AWQ's scales is saved under ModelOpt's names, which modules refuse.

    Another file with those names may have its nibbles swapped, so the codes must be the model's.
    """
    for name, module in modules.items():
        own = f"{prefix}{name}."
        if isinstance(module, Linear | Embedding):
            if f"{own}{ModelOpt.weight_global_scale}" in state:
                _check_same_codes(f"{own}weight", state, module.weight)
                state[f"{own}weight_global_scale"] = state.pop(f"{own}weight_scale_2")
            if f"{own}{ModelOpt.input_global_scale}" in state and isinstance(module, Linear):
                state[f"{own}input_global_scale"] = state.pop(f"{own}input_scale")
        elif isinstance(module, Experts):
            for key in [key for key in state if key.startswith(own) and key[len(own)].isdigit()]:
                layer, _, own_name = key.rpartition(".")
                if own_name == ModelOpt.weight_global_scale:
                    divisor = state.pop(key).reciprocal()
                    state[f"{layer}.{CompressedTensors.weight_global_scale}"] = divisor
                elif own_name == ModelOpt.codes and state[key].dtype == torch.uint8:
                    state[f"{layer}.{CompressedTensors.codes}"] = state.pop(key)


def _check_same_codes(key: str, state: dict[str, Any], held: Tensor) -> None:
    if key in state and (held.is_meta or not torch.equal(state[key].to(held.device), held)):
        raise ValueError(
            f"{key} is in ModelOpt's form, and is not the model's own; "
            "load the folder with from_pretrained"
        )


def _repeat_for_tied(model: PreTrainedModel, state: dict[str, Any], prefix: str) -> None:
    """A file has only the embedding, and each tied module has a global scale of its own."""
    for tied, embedding in ties_to_embeddings(model).items():
        source, target = f"{prefix}{embedding}.", f"{prefix}{tied}."
        if not any(key.startswith(f"{target}weight") for key in state):
            keys = [key for key in state if key.startswith(source)]
            state.update({target + key.removeprefix(source): state[key] for key in keys})


def _within(packed: dict[str, str], name: str) -> str | None:
    """The name under the packed module that holds it, wrappers included."""
    parts = name.split(".")
    for depth in range(1, len(parts)):
        if module := packed.get(".".join(parts[:depth])):
            return ".".join([module, *parts[depth:]])
    return None
