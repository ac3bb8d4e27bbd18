"""Hands packed modules' tensors to transformers' loader, which then places or offloads them.

Left to itself, the loader would cast E4M3 scales by value, hold two copies of every stack of
experts, and turn our refusals into a report. So it reads none of these tensors: it asks us.
"""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torch_fp4._checkpoints.stored import Stored
from torch_fp4._private_names.transformers import (
    Concatenate,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from torch_fp4._quantized import Quantized
from torch_fp4.nn._packed import Device

_SUPPLIED, _COPIED = "torch_fp4_supplied", "torch_fp4_copied"


@dataclass(frozen=True)
class Source:
    """Some of the model's tensors, and how they come from some of the checkpoint's."""

    stored: list[Stored]
    targets: list[str]  # the first is a parameter
    read: Callable[[Device], dict[str, Tensor]]


def packed_state(name: str, weight: Quantized, **others: Tensor | None) -> dict[str, Tensor]:
    """The tensors of the module `name`, without those that it lacks."""
    state = {
        "weight": weight.codes,
        "weight_scale": weight.scale,
        "weight_global_scale": weight.global_scale,
        **others,
    }
    return {f"{name}.{key}": each for key, each in state.items() if each is not None}


def with_sources(
    transforms: list[Any],
    sources: Iterable[Source],
    read: Callable[[Source], dict[str, Tensor]],
    floats: Iterable[str],
    marks: dict[str, str],
) -> list[Any]:
    """transformers' renamings and converters, with ours around them.

    `floats` are the checkpoint's other tensors. They load as usual, but are copied when they are
    offloaded to disk: PEFT takes every tensor of an offloaded file as it is stored, packed or not.
    Ours act through `marks`, which this fills. Clear it before an adapter's tensors follow.
    """
    copies = copy.deepcopy(transforms)  # they remember what they have matched
    renamings = [each for each in copies if isinstance(each, WeightRenaming)]
    converters = [each for each in copies if isinstance(each, WeightConverter)]
    by_stored = {stored.name: source for source in sources for stored in source.stored}
    for name in sorted({*by_stored, *floats}, key=dot_natural_key):
        renamed, _ = rename_source_key(name, renamings, [])
        if name in by_stored:
            marks[renamed] = f"{_SUPPLIED}:{by_stored[name].targets[0]}"
        elif rename_source_key(renamed, [], converters)[1] is None:
            marks[renamed] = f"{_COPIED}:{renamed}"
    by_target = {source.targets[0]: source for source in by_stored.values()}
    # The marks come last, so that the other renamings notice their use and are reversed on saving.
    return [_Supply(by_target, read), _Copy(_COPIED), *transforms, _Mark(marks)]


class _Mark(WeightRenaming):
    """Marks stored tensors for our converters, so that nothing else takes them for the model's."""

    def __init__(self, marks: dict[str, str]) -> None:
        super().__init__(_SUPPLIED, _SUPPLIED)
        self._marks = marks

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        marked = self._marks.get(source_key)
        return (marked, _SUPPLIED) if marked else (source_key, None)


class _OfMarked(WeightConverter):
    def __init__(self, mark: str) -> None:
        super().__init__(mark, mark, [Concatenate()])  # it insists on an operation

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        mark, _, target = source_key.partition(":")
        return (target, mark) if mark in self.source_patterns else (source_key, None)


class _Copy(_OfMarked):
    def convert(self, layer_name: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {layer_name: self.materialize_tensors()[_COPIED]}


class _Supply(_OfMarked):
    """Answers with what a source reads."""

    def __init__(
        self, sources: dict[str, Source], read: Callable[[Source], dict[str, Tensor]]
    ) -> None:
        super().__init__(_SUPPLIED)
        self._sources, self._read = sources, read

    def add_tensor(self, *args: Any, **kwargs: Any) -> None:
        pass

    def convert(self, layer_name: str, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        return self._read(self._sources[layer_name])

    def __deepcopy__(self, memo: Any) -> "_Supply":
        return self  # the loader makes a copy for each tensor
