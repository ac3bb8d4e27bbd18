"""Lets `load_state_dict` take back a saved file, as Trainer expects when it resumes.

This gives the file's tensors the model's names. The packed modules then read their saved form.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel

from torch_fp4._formats import MXFP4, NVFP4
from torch_fp4._models.fusion import FusedPart
from torch_fp4._models.selection import is_linear
from torch_fp4.integrations._transformers.export import unwrapped
from torch_fp4.integrations._transformers.renaming import Renaming
from torch_fp4.nn import Experts, Linear
from torch_fp4.nn._fp8_linear import Fp8Linear
from torch_fp4.nn._linear import float_weight, is_conv1d


def rename_saved_tensors(model: PreTrainedModel, state: dict[str, Any], prefix: str) -> None:
    modules = dict(model.named_modules(remove_duplicate=False))
    _expand_where_float(modules, state, prefix)
    known = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    known |= {name for name, _ in model.named_buffers(remove_duplicate=False)}
    names = (key.removeprefix(prefix) for key in state if key.startswith(prefix))
    if not (unknown := [name for name in names if name not in known]):
        return

    packed = {
        unwrapped(name): name
        for name, module in modules.items()
        if isinstance(module, Linear | Fp8Linear | Experts | FusedPart)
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


def _expand_where_float(modules: dict[str, Module], state: dict[str, Any], prefix: str) -> None:
    """A state may hold a layer packed that this model has in float, to read its weight."""
    for name, module in modules.items():
        own = f"{prefix}{name}."
        is_float = is_linear(module) and not isinstance(module, Linear | Fp8Linear)
        if is_float and f"{own}weight_scale" in state:
            scale, (rows, columns) = state[f"{own}weight_scale"], float_weight(module).shape
            format = NVFP4 if scale.shape[-1] * NVFP4.block_size == columns else MXFP4
            layer = Linear(columns, rows, bias=False, format=format.name)
            keys = [key for key in state if key.startswith(own) and key != f"{own}bias"]
            layer.load_state_dict({key.removeprefix(own): state.pop(key) for key in keys})
            values = layer._quantized().dequantize()
            state[f"{own}weight"] = values.T if is_conv1d(module) else values


def _within(packed: dict[str, str], name: str) -> str | None:
    """The name under the packed module that holds it, wrappers included."""
    parts = name.split(".")
    for depth in range(1, len(parts)):
        if module := packed.get(".".join(parts[:depth])):
            return ".".join([module, *parts[depth:]])
    return None
