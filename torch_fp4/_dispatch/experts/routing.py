"""Puts tokens in the order of their experts and back again, without waiting for the device.

An assignment is one of a token's k choices, and becomes one row of the grouped products. Rows are
permuted and never added to, so neither pass has a sum whose order could vary.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Comparing all pairs is one kernel under inductor, where a library sort is several.
_MOST_ASSIGNMENTS_COMPARED = 512


class Routing(NamedTuple):
    rows: Tensor  # [tokens, k]: the row of each assignment
    offsets: Tensor  # int32 [experts]: where each expert's rows end

    def dispatch(self, x: Tensor) -> Tensor:
        """From [tokens, width] to a row for each assignment."""
        shape = (self.rows.numel(), x.shape[1])
        if x.shape[0] == 1:
            return x.expand(shape)
        return x.new_empty(shape).index_put_((self.rows,), x.unsqueeze(1))

    def combine(self, y: Tensor, weights: Tensor) -> Tensor:
        """Each token's weighted sum of its rows of y, in float32."""
        end = self.offsets[-1] if self.offsets.shape[0] else 0
        # The rows past the end are zero, but their weights may be NaN.
        factors = weights.float().where(self.rows < end, 0)
        return (y[self.rows] * factors.unsqueeze(-1)).sum(1)


def route(top_k_index: Tensor, experts: int) -> Routing:
    """A stable sort by expert. Indices that name no expert get rows past the last offset."""
    keys = top_k_index.flatten().long()
    keys = keys.masked_fill(keys < 0, experts).clamp(max=experts)
    is_short = keys.shape[0] <= _MOST_ASSIGNMENTS_COMPARED
    if torch.compiler.is_exporting():  # one program must serve every number of tokens
        # It brings sympy, which would slow every import.
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        is_short = statically_known_true(is_short)
    rows, offsets = (_by_comparing if is_short else _by_sorting)(keys, experts)
    return Routing(rows.view(top_k_index.shape), offsets)


def _by_comparing(keys: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """A row is the number of assignments before it, and so is an offset: one sum gives both."""
    count = keys.shape[0]
    distinct = torch.arange(count, device=keys.device).add(keys, alpha=count)
    ends = torch.arange(1, experts + 1, device=keys.device) * count
    before = (distinct < torch.cat([ends, distinct]).unsqueeze(1)).sum(1, dtype=torch.int32)
    return before[experts:], before[:experts]


def _by_sorting(keys: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    # A radix sort makes a pass for each byte of the key.
    dtype = torch.int16 if experts <= torch.iinfo(torch.int16).max else torch.int32
    ascending, order = keys.to(dtype).sort(stable=True)
    each_expert = torch.arange(experts, dtype=dtype, device=keys.device)
    offsets = torch.searchsorted(ascending, each_expert, right=True, out_int32=True)
    each_row = torch.arange(keys.shape[0], device=keys.device)
    return torch.empty_like(order).scatter_(0, order, each_row), offsets
