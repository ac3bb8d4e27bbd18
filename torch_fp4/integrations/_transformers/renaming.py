"""A checkpoint's names and a model's differ for many families; transformers keeps the table."""

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

# What checkpoints call the three matrices of an expert. Mixtral and its kin number them.
PARTS = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
NUMBERED_PARTS = {"gate": "w1", "up": "w3", "down": "w2"}


class Renaming:
    def __init__(self, model: PreTrainedModel) -> None:
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._prefix = model.base_model_prefix
        self._state = model.state_dict()

    def to_model(self, name: str) -> str | None:
        """None for a tensor that transformers splits, stacks or reorders as it loads it."""
        renamed, converted = rename_source_key(
            name, self._renamings, self._converters, self._prefix, self._state
        )
        if renamed not in self._state and name in self._state:
            return name
        return None if converted else renamed

    def owner_in_model(self, name: str) -> str:
        """The name of the module that holds this tensor, however its values are arranged."""
        renamed, _ = rename_source_key(name, self._renamings, [], self._prefix, self._state)
        return (name if name in self._state else renamed).rpartition(".")[0]

    def expert_parts(self) -> dict[str, str]:
        patterns = (pattern for each in self._converters for pattern in each.source_patterns)
        return NUMBERED_PARTS if any("experts.*.w1" in each for each in patterns) else PARTS

    def is_converted_on_saving(self, name: str) -> bool:
        reverse = [converter.reverse_transform() for converter in self._converters]
        return rename_source_key(name, [], reverse)[1] is not None  # type: ignore[arg-type]
