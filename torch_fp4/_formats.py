"""What the Python side knows of the formats and the scale layouts. csrc/core holds the same."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Format:
    name: str
    block_size: int
    scale_dtype: torch.dtype
    unit_scale: int  # the byte that means 1
    nan_scale: int  # no byte from this one on is a valid scale
    rules: tuple[str, ...]


@dataclass(frozen=True)
class ScaleLayout:
    name: str
    row_multiple: int
    column_multiple: int

    def padded(self, rows: int, columns: int) -> tuple[int, int]:
        return _round_up(rows, self.row_multiple), _round_up(columns, self.column_multiple)


def _round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


NVFP4 = Format("nvfp4", 16, torch.float8_e4m3fn, 0x38, 0x7F, ("max", "search"))
MXFP4 = Format("mxfp4", 32, torch.float8_e8m0fnu, 0x7F, 0xFF, ("even", "floor", "rceil", "search"))
FORMATS = {format.name: format for format in (NVFP4, MXFP4)}

ROW = ScaleLayout("row", 1, 1)
BLOCKED = ScaleLayout("blocked", 128, 4)
AITER = ScaleLayout("aiter", 256, 8)
SCALE_LAYOUTS = {layout.name: layout for layout in (ROW, BLOCKED, AITER)}

PRECISIONS = ("exact", "fp8")

CODE_DTYPES = (torch.uint8, torch.float4_e2m1fn_x2)
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
