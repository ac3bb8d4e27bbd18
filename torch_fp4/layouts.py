"""Conversions to and from other libraries' orders of scales and codes; see docs/formats.md."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_fp4 import _checks
from torch_fp4._formats import ROW, ScaleLayout

__all__ = ["from_row", "swap_nibbles", "to_row"]


class _Tiling(NamedTuple):
    """A tiled layout splits the row and column indices into digits, and reorders the digits."""

    row_digits: tuple[int, ...]  # their radices within a tile, most significant first
    column_digits: tuple[int, ...]
    order: tuple[int, ...]  # of (slice, row tile, *row digits, column tile, *column digits)

    def split(self, slices: int, rows: int, columns: int) -> tuple[int, ...]:
        row_tiles = rows // math.prod(self.row_digits)
        column_tiles = columns // math.prod(self.column_digits)
        return (slices, row_tiles, *self.row_digits, column_tiles, *self.column_digits)


_TILINGS = {
    "blocked": _Tiling((4, 32), (4,), order=(0, 1, 4, 3, 2, 5)),
    "aiter": _Tiling((2, 16), (2, 4), order=(0, 1, 4, 6, 3, 5, 2)),
}


def _as_bytes(scale: Tensor) -> Tensor:
    # torch cannot pad or copy every narrow dtype.
    if scale.element_size() != 1:
        raise ValueError(f"scale must have a one-byte dtype, got {_checks.dtype_name(scale.dtype)}")
    return scale.view(torch.uint8)


def _window(scale: Tensor, layout: ScaleLayout, rows: slice, columns: slice) -> Tensor:
    """Part of `[L, padded rows, padded cols]` scales, in their layout. It starts at a tile."""
    if layout is ROW:
        return scale[:, rows, columns]
    last_row, last_column = layout.padded(rows.stop, columns.stop)
    height = math.prod(_TILINGS[layout.name].row_digits)
    tile_rows = scale[:, rows.start : last_row].view(len(scale), -1, height * scale.shape[2])
    return tile_rows[:, :, height * columns.start : height * last_column].contiguous()


def from_row(scale: Tensor, layout: str) -> Tensor:
    """Return `[..., rows, cols]` scales as `[..., padded rows, padded cols]` in `layout`.

    The dtype is kept and the padding is zero. A 1-D tensor is one row. "row" returns `scale`.
    """
    target = _checks.parse_scale_layout("layout", layout)
    _checks.check_not_scalar("scale", scale)
    source = torch.atleast_2d(_as_bytes(scale))
    if target is ROW:
        return scale
    *batch, rows, cols = source.shape
    padded_rows, padded_cols = target.padded(rows, cols)
    padded = F.pad(source, (0, padded_cols - cols, 0, padded_rows - rows))
    tiling = _TILINGS[layout]
    digits = padded.reshape(tiling.split(math.prod(batch), padded_rows, padded_cols))
    return digits.permute(tiling.order).contiguous().view(padded.shape).view(scale.dtype)


def to_row(scale: Tensor, layout: str, rows: int, cols: int) -> Tensor:
    """Return scales in `layout`, of any shape, as `[rows, cols]` or `[L, rows, cols]` for L > 1.

    The dtype is kept and the padding is dropped.
    """
    source = _checks.parse_scale_layout("layout", layout)
    if rows < 0 or cols < 0:
        raise ValueError(f"rows and cols must be 0 or more, got {rows} and {cols}")
    padded_rows, padded_cols = source.padded(rows, cols)
    slice_bytes = padded_rows * padded_cols
    slices = scale.numel() // slice_bytes if slice_bytes else math.prod(scale.shape[:-2])
    if scale.numel() != slices * slice_bytes:
        raise ValueError(
            f"scale must have a multiple of {slice_bytes} elements for [{rows}, {cols}] in the "
            f"'{layout}' layout, got shape {list(scale.shape)}"
        )
    data = _as_bytes(scale)
    if source is not ROW:
        _checks.check_tiles_contiguous("scale", scale)
        tiling = _TILINGS[layout]
        sizes = tiling.split(slices, padded_rows, padded_cols)
        stored = data.view([sizes[digit] for digit in tiling.order])
        data = stored.movedim(tuple(range(len(sizes))), tiling.order)
    result = data.reshape(slices, padded_rows, padded_cols)[:, :rows, :cols].contiguous()
    return (result[0] if slices == 1 else result).view(scale.dtype)


def swap_nibbles(codes: Tensor) -> Tensor:
    """Return codes with the halves of each byte exchanged: from or to ComfyUI's order.

    The dtype is kept.
    """
    _checks.check_codes("codes", codes)
    pairs = codes.view(torch.uint8)
    return (pairs << 4 | pairs >> 4).view(codes.dtype)
