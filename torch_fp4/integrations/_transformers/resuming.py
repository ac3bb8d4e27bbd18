"""Lets `load_state_dict` take back a saved file, as Trainer expects when it resumes.

This gives the file's tensors the model's names. The packed modules then read their saved form.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from torch_fp4._models.fusion import FusedPart
from torch_fp4.integrations._transformers.export import unwrapped
from torch_fp4.integrations._transformers.renaming import Renaming
from torch_fp4.nn import Experts, Linear


def rename_saved_tensors(model: PreTrainedModel, state: dict[str, Any], prefix: str) -> None:
    modules = dict(model.named_modules(remove_duplicate=False))
    known = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    known |= {name for name, _ in model.named_buffers(remove_duplicate=False)}
    names = (key.removeprefix(prefix) for key in state if key.startswith(prefix))
    if not (unknown := [name for name in names if name not in known]):
        return

    packed = {
        unwrapped(name): name
        for name, module in modules.items()
        if isinstance(module, Linear | Experts | FusedPart)
    }
    floats = {unwrapped(name): name for name in known}
    renaming = Renaming(model)
    readers: dict[str, Callable[[], Tensor]] = {}
    for name, destination in renaming.destinations(unknown).items():
        if inside := _within(packed, name) or _within(packed, renaming.renamed(name)):
            state[prefix + inside] = state.pop(prefix + name)
        elif all(each in floats for each in destination.names):
            readers[name] = state.pop(prefix + name).detach
    state.update({prefix + floats[name]: each for name, each in renaming.convert(readers).items()})


def _within(packed: dict[str, str], name: str) -> str | None:
    """The name under the packed module that holds it, wrappers included."""
    parts = name.split(".")
    for depth in range(1, len(parts)):
        if module := packed.get(".".join(parts[:depth])):
            return ".".join([module, *parts[depth:]])
    return None
