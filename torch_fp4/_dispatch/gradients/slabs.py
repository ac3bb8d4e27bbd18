"""Expands a packed weight one slab at a time, from any layout.

A slab holds code * block scale, which is exact in bfloat16. Global scales stay out of it and are
applied in float32.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_fp4 import _checks, layouts
from torch_fp4._formats import ROW, Format, ScaleLayout

_AITER_TILE = 16  # rows and bytes


@dataclass(frozen=True)
class Weight:
    codes: Tensor  # uint8 [L, N, K/2]
    scale: Tensor  # uint8 [L, padded rows, padded columns]
    global_scale: Tensor | None  # [L, 1, 1] or [L, 1, N]
    format: Format
    is_shuffled: bool
    scale_layout: ScaleLayout
    # For each slice of the product, the slice of w that it takes. Only with row layouts.
    order: Tensor | None = None

    def pick(self, stack: Tensor, slices: slice) -> Tensor:
        return stack[slices] if self.order is None else stack.index_select(0, self.order[slices])

    def only(self, index: int) -> "Weight":
        global_scale = None if self.global_scale is None else self.global_scale[index, None]
        codes, scale = self.codes[index, None], self.scale[index, None]
        return replace(self, codes=codes, scale=scale, global_scale=global_scale)

    def slab(self, slices: slice, rows: slice, columns: slice, dtype: torch.dtype) -> Tensor:
        if self.is_shuffled:
            codes = self.codes[slices, rows]
            row_tiles = codes.shape[1] // _AITER_TILE
            tiles = codes.reshape(len(codes), row_tiles, -1, _AITER_TILE, _AITER_TILE)
            tiles = tiles[:, :, _divided(columns, 2 * _AITER_TILE)]
            codes = tiles.transpose(2, 3).reshape(*codes.shape[:2], -1)
        else:
            codes = self.pick(self.codes[:, rows, _divided(columns, 2)], slices)
        blocks = _divided(columns, self.format.block_size)
        if self.scale_layout is ROW:
            scale = self.pick(self.scale[:, rows, blocks], slices)
        else:
            scale = layouts._window(self.scale[slices], self.scale_layout, rows, blocks)
        values: Tensor = torch.ops.fp4.dequantize.default(
            codes, scale, format=self.format.name, scale_layout=self.scale_layout.name, dtype=dtype
        )
        return values


def _divided(span: slice, divisor: int) -> slice:
    return slice(span.start // divisor, span.stop // divisor)


def read_weight(
    w: Tensor,
    w_scale: Tensor,
    global_scale: Tensor | None,
    format: str | None,
    w_layout: str = "row",
    w_scale_layout: str = "row",
) -> Weight:
    layout = _checks.parse_scale_layout("w_scale_layout", w_scale_layout)
    scales = _checks.Scales("w_scale", w_scale, layout, w, w.dim() - 2)
    found = _checks.check_scales(format, "w", [scales])
    codes = w.view(torch.uint8).reshape(-1, *w.shape[-2:])
    padded = layout.padded(w.shape[-2], 2 * w.shape[-1] // found.block_size)
    scale = w_scale.view(torch.uint8).reshape(-1, *padded)
    if global_scale is not None:
        per_slice = global_scale.shape[-1] if global_scale.dim() else 1
        global_scale = global_scale.reshape(-1, 1, per_slice).expand(len(codes), 1, per_slice)
    return Weight(codes, scale, global_scale, found, w_layout == "aiter", layout)
