"""The groups of rows that `offsets` describes, worked out on its device with no host wait."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_fp4.ops import TAGS, library

# A float32 copy of a whole gradient would break the limit on scratch memory.
_WIDENED_ELEMENTS = 2**22


def bounds(offsets: Tensor, rows: int) -> Tensor:
    """int64 `[E + 1]`: zero, then each offset clamped between the one before and `rows`."""
    ends = offsets.long().clamp(0, rows).cummax(0).values
    return torch.nn.functional.pad(ends, (1, 0))


class Bands(NamedTuple):
    """Runs of equally many rows, each within one group."""

    groups: Tensor  # [bands]
    rows: Tensor  # [bands, height]; what pads a band names the row after the tensor's last


def cut_into_bands(offsets: Tensor, rows: int) -> Bands:
    """As many bands as any routing needs: fewer than two for each group, of the mean height."""
    groups = len(offsets)
    height = -(-rows // groups)
    count = (rows + min(groups, rows) * (height - 1)) // height
    edges = bounds(offsets, rows)
    bands_of_group = (edges.diff() + (height - 1)) // height
    band_ends = bands_of_group.cumsum(0)

    band = torch.arange(count, device=offsets.device)
    # Spare bands go to the last group, and lie past its end.
    group = torch.searchsorted(band_ends, band, right=True).clamp(max=groups - 1)
    first_row = edges[group] + (band - (band_ends - bands_of_group)[group]) * height
    row = first_row[:, None] + torch.arange(height, device=offsets.device)
    return Bands(group, row.masked_fill_(row >= edges[group + 1, None], rows))


def _allocate_sums(values: Tensor, offsets: Tensor) -> Tensor:
    return values.new_empty(offsets.shape[0], values.shape[1], dtype=torch.float32)


def _sum_groups(values: Tensor, offsets: Tensor) -> Tensor:
    """The float32 sum of each group's rows. `index_add` has atomics, so is not repeatable."""
    if values.numel() == 0 or offsets.numel() == 0:
        return _allocate_sums(values, offsets).zero_()
    edges = bounds(offsets, len(values))
    sums = [
        torch.segment_reduce(columns.float(), "sum", offsets=edges, unsafe=True, initial=0)
        for columns in values.split(max(1, _WIDENED_ELEMENTS // len(values)), dim=1)
    ]
    return torch.cat(sums, dim=1)


library.define("_sum_groups(Tensor values, Tensor offsets) -> Tensor", tags=TAGS)
library.impl("_sum_groups", _sum_groups, "CompositeExplicitAutograd")
torch.library.register_fake("fp4::_sum_groups", _allocate_sums, lib=library)
