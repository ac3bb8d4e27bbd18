"""Decoding steps on a static cache.

A graph needs tensors that stay in place, and transformers' `DynamicCache` makes new ones for every
token. So a segment of up to `SEGMENT_STEPS` steps borrows the cache: it gives each layer room for
that many more tokens, records one graph, and at its end appends what the steps wrote. Memory thus
follows the tokens that exist, and not `max_new_tokens`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from torch_fp4.integrations._transformers.generation import step
from torch_fp4.integrations._transformers.generation.attention import LayerCache
from torch_fp4.integrations._transformers.generation.graphs import Record

SEGMENT_STEPS = 512


class Decoder:
    """Continues from a prompt's cache, its mask and its positions."""

    def __init__(
        self,
        model: Any,
        cache: DynamicCache,
        mask: Tensor | None,
        positions: Tensor,
        record: Record,
    ) -> None:
        self._model, self._cache, self._record = model, cache, record
        self._decoder, self._device = model.get_decoder(), model.device
        self._mask = None if mask is None or mask.all() else mask.to(self._device, torch.bool)
        self._next_position = positions[:, -1].to(self._device) + 1
        self._segment: _Segment | None = None

    def __enter__(self) -> "Decoder":
        return self

    def __exit__(self, *error: object) -> None:
        self._end_segment()

    def start_step(self, tokens: Tensor, steps_left: float) -> Tensor:
        """Launches a step and returns its logits. It leaves no trace without `keep_step`."""
        x = self._decoder.embed_tokens(tokens.to(self._device))
        if self._segment is None or self._segment.is_full:
            self._end_segment()
            offsets = torch.arange(min(steps_left, SEGMENT_STEPS), device=self._device)
            positions = self._next_position.expand(len(x)) + offsets[:, None]
            self._segment = _Segment(
                self._decoder, self._cache, self._mask, positions, x, self._record
            )
        return step.logits(self._model, self._segment.run(x))

    def keep_step(self) -> None:
        assert self._segment is not None
        self._segment.steps += 1

    def _end_segment(self) -> None:
        if self._segment is not None:
            segment, self._segment = self._segment, None
            segment.append_to(self._cache)
            self._next_position = self._next_position + segment.steps


class _Segment:
    def __init__(
        self,
        decoder: Any,
        cache: DynamicCache,
        mask: Tensor | None,
        positions: Tensor,
        like: Tensor,
        record: Record,
    ) -> None:
        """`positions` is [steps, batch], and `like` has the shape of a step's embeddings."""
        self.steps, self._room = 0, len(positions)
        self._x = x = torch.empty_like(like)
        self._index = index = like.new_zeros(1, dtype=torch.int32)
        self._layers = layers = _make_room(cache, mask, self._room, index)
        self._rotations = rotations = step.rotations(decoder, positions, like)

        # It must not refer to `self`, or the graph would wait for the garbage collector.
        def run_layers() -> Tensor:
            own = {kind: table.index_select(0, index)[0] for kind, table in rotations.items()}
            with torch.autocast(x.device.type, enabled=False):
                result = step.hidden_states(decoder, x, layers, own)
            index.add_(1)
            return result

        self._replay = record(run_layers)

    @property
    def is_full(self) -> bool:
        return self.steps == self._room

    def run(self, x: Tensor) -> Tensor:
        self._x.copy_(x)
        return self._replay()

    def append_to(self, cache: DynamicCache) -> None:
        """A layer at a time, so that the cache is never held twice."""
        layer: Any
        for layer in cache.layers:
            own = self._layers.pop(0)
            new = slice(own.held, own.held + self.steps)
            layer.update(own.keys[:, :, new], own.values[:, :, new])


def _make_room(
    cache: DynamicCache, mask: Tensor | None, room: int, index: Tensor
) -> list[LayerCache]:
    """Moves each layer's keys and values to the start of longer tensors."""
    length, masks = cache.get_seq_length(), {}
    if mask is not None:
        mask = F.pad(mask, (0, length + room - mask.shape[1]), value=True)
    layers = []
    layer: Any
    for layer in cache.layers:
        held = layer.keys.shape[2]  # a sliding layer has dropped the earlier ones
        if mask is not None and held not in masks:
            masks[held] = mask[:, length - held :].contiguous()
        keys, values = (F.pad(x, (0, 0, 0, room)).contiguous() for x in (layer.keys, layer.values))
        layer.keys, layer.values = keys[:, :, :held], values[:, :, :held]
        layers.append(LayerCache(keys, values, masks.get(held), held, index))
    return layers
