"""Finds the layers that a checkpoint rotates at run time, and gives them their rotations.

A packed layer runs its rotation. A float one takes it into its weight, and is then like any other.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import regex
import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel

from torch_fp4._checkpoints.checkpoint import Checkpoint
from torch_fp4._checkpoints.experts import NUMBERED_PARTS, PARTS
from torch_fp4._checkpoints.stored import Stored
from torch_fp4._checkpoints.transforms import Targeted, Transform, read_matrix, transforms_in
from torch_fp4._models.selection import has_own_forward
from torch_fp4.integrations._transformers.renaming import Renaming
from torch_fp4.integrations._transformers.sources import Source
from torch_fp4.nn._packed import Device, PackedModule
from torch_fp4.nn._rotation import Rotation

# A regular expression can take for ever, and counted repeats are unrolled as it is compiled.
_MAX_MATCHING_SECONDS = 5
_MAX_PATTERN_LENGTH = 1000
_BEFORE_FOLDING = "_fp4_row_before_folding"
_UNNUMBERED = {NUMBERED_PARTS[part]: name for part, name in PARTS.items()}


@dataclass(frozen=True)
class _Layer:
    name: str  # in the model's terms
    stored_name: str
    module: Module | None  # None for one matrix of an expert
    shape: tuple[int, ...]  # of its weight, if it has one

    @property
    def spellings(self) -> set[str]:
        """The exporter's model may have had either name."""
        owner, _, own_name = self.name.rpartition(".")
        return {self.name, self.stored_name, f"{owner}.{_UNNUMBERED.get(own_name, own_name)}"}

    @property
    def classes(self) -> set[str]:
        own = {each.__name__ for each in type(self.module).__mro__ if issubclass(each, Module)}
        # Experts' matrices and routers are linear layers to some exporters.
        return own | {"Linear"} if len(self.shape) == 2 and "Embedding" not in own else own


class Rotations:
    """Those of a checkpoint. Make this while the model is still float."""

    def __init__(self, model: PreTrainedModel, checkpoint: Checkpoint, renaming: Renaming) -> None:
        self._checkpoint = checkpoint
        self._where = checkpoint.convention.where if checkpoint.convention else checkpoint.name
        self._layers: dict[_Layer, dict[str, Rotation]] = {}
        self._on_device: dict[tuple[Rotation, str], Rotation] = {}
        self._holders: list[tuple[str, Any, list[Rotation]]] = []
        entries = transforms_in(checkpoint.convention.settings) if checkpoint.convention else []
        layers = list(_layers_of(model, checkpoint, renaming)) if entries else []
        self._read(list(self._matches(entries, layers)))
        self._by_stored_name = {each.stored_name: self._layers[each] for each in self._layers}

    def of(self, stored_name: str) -> list[Rotation]:
        return list(self._by_stored_name.get(stored_name, {}).values())

    def give(self, name: str, holder: Module, rotations: list[Rotation]) -> None:
        """They join the packed module in `attach`, as the loader would copy them for each layer."""
        self._holders.append((name, holder, rotations))

    def attach(self, device_of: Callable[[str], Device]) -> None:
        for name, holder, rotations in self._holders:
            for each in rotations:
                device = device_of(f"{name}.weight")
                if (key := (each, str(device))) not in self._on_device:
                    self._on_device[key] = Rotation(each.transform, each.weight.to(device))
                holder.add_rotation(self._on_device[key].train(holder.training))

    def with_float_layers(
        self, model: PreTrainedModel, renaming: Renaming, sources: list[Source]
    ) -> list[Source]:
        """`sources`, and what fills the rotated layers that have stayed in float."""
        if not self._layers:
            return sources
        by_target = {source.targets[0]: source for source in sources}
        claimed = {stored.name for source in sources for stored in source.stored}
        state, ties = model.state_dict(), model.all_tied_weights_keys
        destinations = renaming.destinations(self._checkpoint.plain).values()
        # A new head for another task has nothing stored, and is not rotated.
        filled = {*by_target, *(name for each in destinations for name in each.names)}
        for layer, rotations in self._layers.items():
            if f"{layer.name}.weight" in (*ties, *ties.values()):
                raise self._unsupported(layer, "whose weight is tied to another")
            if layer.module is None:
                weight = f"{layer.stored_name}.weight"
                is_float = weight in self._checkpoint.plain and weight not in claimed
                if is_float and renaming.destination(weight).names[0] in state:
                    raise self._unsupported(layer, "a float weight that transformers rearranges")
            elif not isinstance(holder := model.get_submodule(layer.name), PackedModule):
                for key in ("weight", "bias") if "output" in rotations else ("weight",):
                    target = f"{layer.name}.{key}"
                    if target in state and target in filled:
                        source = by_target.get(target) or self._plain(layer, key, state[target])
                        by_target[target] = _folding(source, rotations, state[target].dtype, holder)
        return list(by_target.values())

    def _plain(self, layer: _Layer, key: str, like: Tensor) -> Source:
        stored = self._checkpoint.plain.get(f"{layer.stored_name}.{key}")
        if stored is None or stored.shape != like.shape:
            raise self._unsupported(layer, f"which has no stored {key} of {list(like.shape)}")
        target = f"{layer.name}.{key}"
        return Source([stored], [target], lambda device: {target: stored.read()})

    def _matches(
        self, entries: list[Targeted], layers: list[_Layer]
    ) -> Iterator[tuple[_Layer, Transform]]:
        matcher = _Matcher(self._where)
        for entry in entries:
            targeted = matcher.among(layers, entry.targets)
            ignored = set(matcher.among(targeted, entry.ignore))
            for layer in (each for each in targeted if each not in ignored):
                module = layer.module
                if module is not None and (
                    not isinstance(module, torch.nn.Linear) or has_own_forward(module)
                ):
                    raise self._unsupported(
                        layer, f"a {type(module).__name__} (list it in ignore if it was not)"
                    )
                yield layer, entry.transform

    def _read(self, matches: list[tuple[_Layer, Transform]]) -> None:
        unused = dict(self._checkpoint.transforms)
        copies: dict[tuple[str, int, bool], list[Stored]] = {}
        for layer, transform in matches:
            names = (transform.tensor_name(layer.stored_name, each) for each in ("weight", "perm"))
            key = transform.matrix_key(self._size(layer, transform))
            copies.setdefault(key, []).extend(unused.pop(each) for each in names if each in unused)
        for stored in unused.values():
            raise ValueError(f"{stored} is of a layer that no transform_config targets")

        matrices: dict[tuple[str, int, bool], Tensor] = {}
        shared: dict[tuple[Transform, int], Rotation] = {}
        for layer, transform in matches:
            key = transform.matrix_key(size := self._size(layer, transform))
            if key not in matrices:
                matrices[key] = read_matrix(transform, size, copies[key], self._where)
            if (transform, size) not in shared:
                shared[transform, size] = Rotation(transform.once_read(), matrices[key])
            if transform.side in (own := self._layers.setdefault(layer, {})):
                # A saved config has its keys sorted, so their order is lost.
                raise self._unsupported(layer, f"twice at its {transform.side}")
            own[transform.side] = shared[transform, size]

    def _size(self, layer: _Layer, transform: Transform) -> int:
        width = layer.shape[1 if transform.side == "input" else 0]
        if not width or width % (transform.block or width):
            raise self._unsupported(layer, f"of width {width}, in blocks of {transform.block}")
        return transform.block or width

    def _unsupported(self, layer: _Layer, cause: str) -> ValueError:
        return ValueError(
            f"the transform_config of {self._where} rotates {layer.name}, {cause}, "
            "which is not supported"
        )


def _layers_of(
    model: PreTrainedModel, checkpoint: Checkpoint, renaming: Renaming
) -> Iterator[_Layer]:
    shapes = {name: getattr(each, "shape", ()) for name, each in checkpoint.layers.items()}
    shapes |= {key.removesuffix(".weight"): each.shape for key, each in checkpoint.plain.items()}
    stored_names = {
        renaming.renamed(f"{name}.weight").removesuffix(".weight"): name
        for name, shape in shapes.items()
        if len(shape) == 2 and name not in checkpoint.plain
    }
    for name, module in model.named_modules(remove_duplicate=False):
        shape = getattr(module._parameters.get("weight"), "shape", ())
        yield _Layer(name, stored_names.pop(name, name), module, tuple(shape))
    for name, stored_name in stored_names.items():
        yield _Layer(name, stored_name, None, shapes[stored_name])


class _Matcher:
    """Evaluates targets as compressed-tensors does, within a limit on time."""

    def __init__(self, where: str) -> None:
        self._where, self._deadline = where, time.process_time() + _MAX_MATCHING_SECONDS

    def among(self, layers: Iterable[_Layer], targets: list[str]) -> list[_Layer]:
        exact, found = set(targets), []
        try:
            patterns = [self._compiled(each) for each in exact if each.startswith("re:")]
            for layer in layers:
                names = layer.spellings
                self._time_left()
                if not exact.isdisjoint(names | layer.classes) or any(
                    pattern.match(name, timeout=self._time_left())
                    for pattern in patterns
                    for name in names
                ):
                    found.append(layer)
        except TimeoutError:
            raise ValueError(
                f"matching the targets of the transform_config of {self._where} takes over the "
                f"limit of {_MAX_MATCHING_SECONDS} s"
            ) from None
        return found

    def _time_left(self) -> float:
        if (left := self._deadline - time.process_time()) <= 0:
            raise TimeoutError
        return left

    def _compiled(self, target: str) -> Any:
        self._time_left()
        refusal = f"the transform_config of {self._where} has the target {target[:100]!r}, which"
        if len(target) > _MAX_PATTERN_LENGTH or "{" in target:
            raise ValueError(
                f"{refusal} is past the limits: {_MAX_PATTERN_LENGTH} characters, and no braces"
            )
        try:
            return regex.compile(target.removeprefix("re:"))
        except (regex.error, RecursionError) as error:
            raise ValueError(f"{refusal} is no regular expression: {error}") from None


def _folding(
    source: Source, rotations: dict[str, Rotation], dtype: torch.dtype, layer: Module
) -> Source:
    def read(device: Device) -> dict[str, Tensor]:
        ((name, values),) = source.read(device).items()
        if values.dim() == 1:  # a bias
            return {name: rotations["output"](values.float()).to(dtype)}
        folded = values
        for rotation in rotations.values():
            folded = rotation.folded_into(folded)
        if not values.is_meta and not _is_alike(row := _first_row(values), _first_row(folded)):
            vars(layer)[_BEFORE_FOLDING] = row
        return {name: folded.to(dtype)}

    return replace(source, read=read)


def lacks_folded_rotation(layer: Module, weight: Any) -> bool:
    """Whether this is the layer's weight as its checkpoint stores it, before it was rotated.

    No name tells that from the rotated weight, which is what a saved model has.
    """
    row = vars(layer).get(_BEFORE_FOLDING)
    has_values = isinstance(weight, Tensor) and not weight.is_meta
    return row is not None and has_values and _is_alike(row, _first_row(weight))


def _first_row(weight: Tensor) -> Tensor:
    return weight[0].detach().to("cpu", torch.float32, copy=True)


def _is_alike(first: Tensor, second: Tensor) -> bool:
    """As far as bfloat16 tells."""
    return first.shape == second.shape and torch.allclose(first, second, rtol=2**-7, atol=0)
