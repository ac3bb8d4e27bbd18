"""Quantises a float checkpoint's layers as they are read, one group at a time."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel

from torch_fp4._checkpoints.checkpoint import Checkpoint
from torch_fp4._checkpoints.folder import CONFIG
from torch_fp4._checkpoints.stored import Stored
from torch_fp4._models.quantization import Recipe, check_finite_weights, placeholder_for, report
from torch_fp4._models.selection import TIED, Selection
from torch_fp4.integrations._transformers.fit import check_spare, put_placeholder
from torch_fp4.integrations._transformers.renaming import Destination, Renaming
from torch_fp4.integrations._transformers.sources import Source
from torch_fp4.nn._packed import Device


def place_float_layers(
    model: PreTrainedModel,
    checkpoint: Checkpoint,
    destinations: dict[str, Destination],
    recipe: Recipe,
    device: Device,
    in_fp8: list[str],
) -> list[Source]:
    """Swaps in placeholders, and returns what fills them. `device` does the work, if given.

    `in_fp8` names the weights that transformers cannot read for itself, even to leave in float.
    """
    # transformers' converters look at the model that they fill, so a float one is kept for them.
    floats = copy.deepcopy(model)
    feeding: dict[str, list[str]] = {}
    for stored_name, destination in destinations.items():
        for name in destination.names:
            feeding.setdefault(name, []).append(stored_name)
    selection = _select(model, recipe, set(feeding))
    quantizer = _Quantizer(checkpoint, floats, Renaming(floats), recipe, selection, device)

    sources = []
    for groups, stored_names in _batches(floats, recipe.groups(model, selection.chosen), feeding):
        targets: list[str] = []
        consumed: set[str] = set()
        for name in (name for group in groups for name in group):
            original = floats.get_submodule(name)
            placeholder = placeholder_for(original, recipe.format, recipe.quantize_x)
            for alias in selection.chosen[name]:
                targets += put_placeholder(model, alias, placeholder)
            consumed.update(_state_of(floats, name))
        # A tensor that transformers splits may also hold a layer that stays in float.
        targets += {name for each in stored_names for name in destinations[each].names} - consumed
        stored = [checkpoint.plain[each] for each in stored_names]
        sources.append(Source([*stored], targets, partial(quantizer.read, groups, stored)))

    claimed, state = (
        {each.name for source in sources for each in source.stored},
        floats.state_dict(),
    )
    left = (destinations[each].names for each in in_fp8 if each not in claimed)
    for names in {names[0]: names for names in left}.values():
        stored = [checkpoint.plain[each] for each in feeding[names[0]]]
        if names[0] in state:
            read = partial(quantizer.convert, stored, state[names[0]].dtype)
            sources.append(Source([*stored], names, read))
        else:
            check_spare(model, stored[0], names[0])
    return sources


def _select(model: PreTrainedModel, recipe: Recipe, stored: set[str]) -> Selection:
    selection, ties = recipe.select(model), model.all_tied_weights_keys
    tied = {*ties, *ties.values()}  # transformers ties them only after loading
    for name in list(selection.chosen):
        state = set(_state_of(model, name))
        if state & tied or not state <= stored:
            del selection.chosen[name]
            selection.reasons[name] = TIED if state & tied else "it is not in the checkpoint"
    report(selection)
    return selection


def _batches(
    floats: Module, groups: list[list[str]], feeding: dict[str, list[str]]
) -> Iterator[tuple[list[list[str]], list[str]]]:
    """Groups and their stored tensors. Groups that share a tensor are read together."""
    batches: list[tuple[list[list[str]], dict[str, None]]] = []
    batch_of: dict[str, int] = {}
    for group in groups:
        names = (key for name in group for key in _state_of(floats, name))
        stored = dict.fromkeys(each for key in names for each in feeding[key])
        index = next((batch_of[each] for each in stored if each in batch_of), len(batches))
        if index == len(batches):
            batches.append(([], {}))
        batches[index][0].append(group)
        batches[index][1].update(stored)
        batch_of |= dict.fromkeys(stored, index)
    return ((together, list(stored)) for together, stored in batches)


def _state_of(model: Module, name: str) -> dict[str, Tensor]:
    return model.get_submodule(name).state_dict(prefix=f"{name}.")


@dataclass(frozen=True)
class _Quantizer:
    checkpoint: Checkpoint
    floats: PreTrainedModel
    renaming: Renaming
    recipe: Recipe
    selection: Selection
    device: Device

    def read(
        self, groups: list[list[str]], stored: list[Stored], home: Device
    ) -> dict[str, Tensor]:
        device = home if self.device is None else self.device
        dtype = next(self.floats.get_submodule(groups[0][0]).parameters()).dtype
        tensors = self.convert(stored, dtype, device)
        for group in groups:
            modules = [self._filled(name, tensors) for name in group]
            for name, packed in zip(group, self.recipe.pack(modules), strict=True):
                for alias in self.selection.chosen[name]:
                    tensors |= packed.state_dict(prefix=f"{alias}.")
        return tensors

    def convert(
        self, stored: list[Stored], dtype: torch.dtype, device: Device
    ) -> dict[str, Tensor]:
        return self.renaming.convert(
            {each.name: partial(_read_as, each, device, dtype) for each in stored}
        )

    def _filled(self, name: str, tensors: dict[str, Tensor]) -> Module:
        """A copy of the float module, into which its tensors are moved."""
        module, state = copy.deepcopy(self.floats.get_submodule(name)), {}
        for key, empty in module.state_dict().items():
            state[key] = tensors.pop(f"{name}.{key}")
            if state[key].shape != empty.shape:
                raise ValueError(
                    f"{name}.{key} has shape {list(state[key].shape)} in {self.checkpoint.name}, "
                    f"where {CONFIG} implies {list(empty.shape)}"
                )
        module.load_state_dict(state, assign=True)
        check_finite_weights(name, module)
        return module


def _read_as(stored: Stored, device: Device, dtype: torch.dtype) -> Tensor:
    return stored.read().to(device, dtype)
