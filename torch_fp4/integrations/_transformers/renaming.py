"""A checkpoint's names and a model's differ for many families; transformers keeps the table."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from torch import Tensor
from transformers import PreTrainedModel

from torch_fp4._checkpoints.experts import NUMBERED_PARTS, PARTS
from torch_fp4._private_names.transformers import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    get_model_conversion_mapping,
    rename_source_key,
)


class Destination(NamedTuple):
    """Where transformers puts a stored tensor."""

    names: list[str]  # in the model. There are several if the tensor is split
    pattern: str | None  # that of the converter which splits, stacks or reorders it


class Renaming:
    def __init__(self, model: PreTrainedModel) -> None:
        transforms = get_model_conversion_mapping(model)
        self._model = model
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._by_pattern = {key: each for each in self._converters for key in each.source_patterns}
        self._state = model.state_dict()

    def destination(self, name: str) -> Destination:
        renamed, pattern = self._apply(name, self._converters)
        if pattern is None:
            return Destination([renamed], None)
        targets = self._by_pattern[pattern].target_patterns
        return Destination([renamed.replace(targets[0], each) for each in targets], pattern)

    def destinations(self, names: Iterable[str]) -> dict[str, Destination]:
        """In transformers' order, on which some renamings and all stacks depend."""
        return {name: self.destination(name) for name in sorted(names, key=dot_natural_key)}

    def renamed(self, name: str) -> str:
        """The name in the model's terms, however the values are arranged."""
        return self._apply(name, [])[0]

    def convert(self, readers: Mapping[str, Callable[[], Tensor]]) -> dict[str, Tensor]:
        """The model's tensors that these stored ones make. Each is read only when it is needed."""
        tensors, pending = {}, {}
        for name, ((first, *_), pattern) in self.destinations(readers).items():
            if pattern is None:
                tensors[first] = readers[name]()
                continue
            if first not in pending:
                pending[first] = copy.deepcopy(self._by_pattern[pattern])
            pending[first].add_tensor(first, name, pattern, readers[name])  # type: ignore[arg-type]
        for first, converter in pending.items():
            converted = converter.convert(first, model=self._model, config=self._model.config)
            for name, value in converted.items():
                tensors[name] = value[0] if isinstance(value, list) else value
        return tensors

    def expert_parts(self) -> dict[str, str]:
        return NUMBERED_PARTS if any("experts.*.w1" in each for each in self._by_pattern) else PARTS

    def _apply(self, name: str, converters: list[WeightConverter]) -> tuple[str, str | None]:
        renamed, pattern = rename_source_key(
            name, self._renamings, converters, self._model.base_model_prefix, self._state
        )
        if renamed not in self._state and name in self._state:
            return name, None
        return renamed, pattern
