"""The calibration data as calls of the model."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from torch.nn import Embedding, Module

from torch_fp4._checks import dtype_name
from torch_fp4._models.calibration.statistics import Tokens
from torch_fp4._private_names.torch import tree_map_only

_EXPECTED = "'auto', or an iterable of batches of token ids or of dicts of the model's arguments"
_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "labels")


@dataclass(frozen=True)
class Batch:
    name: str
    args: tuple[Tensor, ...]
    kwargs: dict[str, Any]
    is_real: Tensor | None = None  # for each token, if some are padding

    def run(self, model: Module) -> None:
        device = next(model.parameters()).device
        inputs = self.args, self.kwargs
        # A model may write to its input, which is the caller's and is run again.
        args, kwargs = tree_map_only(Tensor, lambda each: each.to(device, copy=True), inputs)
        try:
            model(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(
                f"{type(model).__name__} fails on {self.name} ({self._contents()}): {error}"
            ) from error

    def _contents(self) -> str:
        parts = [_describe(each) for each in self.args]
        given = {key: each for key, each in self.kwargs.items() if key != "use_cache"}
        return ", ".join(parts + [f"{key}: {_describe(each)}" for key, each in given.items()])

    def real_rows(self, rows: Tensor | None) -> Tensor | None:
        """Rows that are not this batch's tokens, such as an image's patches, all stay."""
        if rows is None or self.is_real is None or len(rows) != len(self.is_real):
            return rows
        return rows[self.is_real.to(rows.device)]

    def without_padding(self, tokens: Tokens) -> Tokens:
        return Tokens._make(map(self.real_rows, tokens))


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{dtype_name(value.dtype)} {list(value.shape)}"
    return type(value).__name__


def read_batches(model: Module, calibration: Any) -> list[Batch]:
    if isinstance(calibration, str | bytes):
        raise ValueError(f"calibration must be {_EXPECTED}, got {calibration[:40]!r}")
    if not isinstance(calibration, Iterable):
        raise TypeError(f"calibration must be {_EXPECTED}, got {type(calibration).__name__}")
    items = [calibration] if isinstance(calibration, Mapping) else calibration
    if not isinstance(items, Collection):  # a generator may refill one tensor for every batch
        items = map(_copied, items)
    batches = [_batch(model, item, f"batch {n} of calibration") for n, item in enumerate(items)]
    if not batches:
        raise ValueError("calibration must give at least one batch, got none")
    return batches


def _copied(item: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, dict(item) if isinstance(item, Mapping) else item)


def _batch(model: Any, item: Any, name: str) -> Batch:
    # A layer is run several times on a batch, and a cache would grow with each.
    get_config = getattr(getattr(model, "config", None), "get_text_config", None)
    has_cache = get_config is not None and hasattr(get_config(), "use_cache")
    options = {"use_cache": False} if has_cache else {}
    if not isinstance(item, Mapping):
        tensor = _tensor(item, name)
        if not tensor.is_floating_point():
            tensor = token_ids(model, tensor, name)
        return Batch(name, (tensor,), options)

    kwargs = dict(item)
    if has_cache and kwargs.get("past_key_values") is not None:
        raise ValueError(f"{name} must not have past_key_values, which would grow with each run")
    if kwargs.get("input_ids") is not None:
        if getattr(labels := kwargs.get("labels"), "ndim", None) == 0 or isinstance(labels, Number):
            kwargs["labels"] = torch.as_tensor(labels)[None]  # the class of one sequence
        given = [key for key in _PER_TOKEN if kwargs.get(key) is not None]
        kwargs |= {key: _tensor(kwargs[key], f"{key} in {name}") for key in given}
        kwargs["input_ids"] = token_ids(model, kwargs["input_ids"], name)
    mask = kwargs.get("attention_mask")
    is_padded = isinstance(mask, Tensor) and mask.dim() == 2 and not mask.all()
    return Batch(name, (), kwargs | options, mask.flatten() != 0 if is_padded else None)  # type: ignore[union-attr]


def _tensor(item: Any, name: str) -> Tensor:
    """One sequence becomes a batch of one."""
    if isinstance(item, list | tuple) and len(item) == 1 and isinstance(item[0], Tensor):
        item = item[0]  # as a DataLoader gives a TensorDataset's
    try:
        tensor = torch.as_tensor(item)
    except (TypeError, ValueError, RuntimeError):
        hint = "; tokenise text first" if isinstance(item, str) else ""
        raise ValueError(
            f"{name} must be a tensor, or lists of token ids of one length, "
            f"got {type(item).__name__}{hint}"
        ) from None
    if not tensor.dim() or not tensor.numel():
        raise ValueError(f"{name} must hold a sequence or more, got shape {list(tensor.shape)}")
    return torch.atleast_2d(tensor)  # type: ignore[no-any-return]


def token_ids(model: Any, ids: Tensor, name: str) -> Tensor:
    """On a GPU, an id or a position out of range would end the process's use of it."""
    if not (size := vocabulary_size(model)):
        return ids
    if ids.is_floating_point() or ids.dtype == torch.bool:
        raise ValueError(f"{name} must hold token ids, which are integers, got {ids.dtype}")
    ids = ids.long()  # tokenised data sets are often stored as uint16
    if (wrong := ids[(ids < 0) | (ids >= size)]).numel():
        raise ValueError(f"{name} must hold token ids from 0 to {size - 1}, got {int(wrong[0])}")
    context = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    if context and ids.shape[-1] > context and _has_table_of_positions(model, context):
        raise ValueError(
            f"{name} must hold sequences of at most {context} tokens, got {ids.shape[-1]}"
        )
    return ids


def _has_table_of_positions(model: Any, context: int) -> bool:
    """Rotary positions have no end. OPT's table has two more rows than its context."""
    tables = {each for each in model.modules() if isinstance(each, Embedding)}
    sizes = {each.num_embeddings for each in tables} - {vocabulary_size(model)}
    return not sizes.isdisjoint((context, context + 2))


def vocabulary_size(model: Any) -> int | None:
    try:
        return getattr(model.get_input_embeddings(), "num_embeddings", None)
    except (AttributeError, NotImplementedError):
        return None
