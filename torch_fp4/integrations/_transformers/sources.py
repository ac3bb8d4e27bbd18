"""Hands packed modules' tensors to transformers' loader, which then places or offloads them.

Left to itself, the loader would cast E4M3 scales by value, hold two copies of every stack of
experts, and turn our refusals into a report. So it reads none of these tensors: it asks us.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers.core_model_loading import (
    Concatenate,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from torch_fp4._checkpoints.stored import Stored
from torch_fp4.nn._packed import Device

_PATTERN = "torch_fp4_source"


@dataclass(frozen=True)
class Source:
    """Some of the model's tensors, and how they come from some of the checkpoint's."""

    stored: list[Stored]
    targets: list[str]  # the first is a parameter
    read: Callable[[Device], dict[str, Tensor]]


def with_sources(
    transforms: list[Any], sources: Iterable[Source], read: Callable[[Source], dict[str, Tensor]]
) -> list[Any]:
    """transformers' renamings and converters, with two more that take the sources' tensors."""
    by_stored = {stored.name: source for source in sources for stored in source.stored}
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    # Ours comes last, so that the others notice their use and are reversed on saving.
    claims = {
        rename_source_key(name, renamings, [])[0]: by_stored[name].targets[0]
        for name in sorted(by_stored, key=dot_natural_key)
    }
    by_target = {source.targets[0]: source for source in by_stored.values()}
    return [_Supply(by_target, read), *transforms, _Claim(claims)]


class _Claim(WeightRenaming):
    """Marks a source's stored tensors, so that nothing else takes them for the model's."""

    def __init__(self, claims: dict[str, str]) -> None:
        super().__init__(_PATTERN, _PATTERN)
        self._claims = claims

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        if target := self._claims.get(source_key):
            return f"{_PATTERN}:{target}", _PATTERN
        return source_key, None


class _Supply(WeightConverter):
    """Answers for the marked tensors with what their source reads."""

    def __init__(
        self, sources: dict[str, Source], read: Callable[[Source], dict[str, Tensor]]
    ) -> None:
        super().__init__(_PATTERN, _PATTERN, [Concatenate()])  # it insists on an operation
        self._sources, self._read = sources, read

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        mark, _, target = source_key.partition(":")
        return (target, _PATTERN) if mark == _PATTERN else (source_key, None)

    def add_tensor(self, *args: Any, **kwargs: Any) -> None:
        pass

    def convert(self, layer_name: str, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        return self._read(self._sources[layer_name])

    def __deepcopy__(self, memo: Any) -> "_Supply":
        return self  # the loader makes a copy for each tensor
