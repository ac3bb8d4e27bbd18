"""Experts that a checkpoint stores stacked, with one tensor for a projection of all of them.

gpt-oss splits each row into its blocks. ModelOpt keeps the float order, [experts, in, out].
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torch_fp4._checkpoints import scales
from torch_fp4._checkpoints.conventions import GPT_OSS, MODELOPT, Convention
from torch_fp4._checkpoints.layers import (
    CODE_DTYPES,
    SCALE_DTYPES,
    check_one_float,
    describe,
    take_scale,
)
from torch_fp4._checkpoints.shards import Stored
from torch_fp4._formats import FORMATS, MXFP4, NVFP4, Format
from torch_fp4._quantized import Quantized

_STACK = re.compile(r".*\.(gate_up|down)_proj")


@dataclass(frozen=True)
class PackedStack:
    format: Format
    codes: Stored
    scale: Stored
    global_scale: Stored | None = None
    is_transposed: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, rows, blocks = self.scale.shape
        if self.is_transposed:
            rows, blocks = blocks, rows
        return experts, rows, blocks * self.format.block_size

    def read(self, experts: range) -> Iterator[Quantized]:
        """Of a mapped file, this touches only the pages of these experts."""
        codes, scale = (each.read().view(torch.uint8) for each in (self.codes, self.scale))
        global_scale = None
        if self.global_scale:
            global_scale = self.global_scale.read().float().reshape(())
            scales.check_global_scale(str(self.global_scale), global_scale)
        codes, oriented = (codes.mT, scale.mT) if self.is_transposed else (codes.flatten(2), scale)
        for expert in experts:
            where = f"expert {expert} of {self.scale}"
            scales.check_block_scales(where, scale[expert], self.format.name)
            yield Quantized(codes[expert], oriented[expert], global_scale, self.format.name)


def take_stacks(
    tensors: dict[str, Stored], convention: Convention | None
) -> dict[str, PackedStack]:
    """Moves the stacks out of `tensors`, unread, and returns them by the float weight's name."""
    stacks = {}
    for name, stored in list(tensors.items()):
        if convention is GPT_OSS and name.endswith("_blocks"):
            if _STACK.fullmatch(weight := name.removesuffix("_blocks")):
                stacks[weight] = _take_blocks(tensors, weight)
        elif convention is MODELOPT and stored.dtype in CODE_DTYPES and _STACK.fullmatch(name):
            stacks[name] = _take_transposed(tensors, name)
    return stacks


def _take_blocks(tensors: dict[str, Stored], weight: str) -> PackedStack:
    codes = tensors.pop(f"{weight}_blocks")
    scale = take_scale(tensors, f"{weight}_scales", codes)
    # The header of a 4-bit tensor counts elements, not bytes.
    if (codes.dtype, codes.shape[3:]) not in (("U8", (16,)), ("F4", (32,))):
        raise ValueError(f"{codes} must be U8 [experts, rows, blocks, 16], got {describe(codes)}")
    if scale.shape != codes.shape[:3] or scale.dtype not in SCALE_DTYPES[MXFP4.name]:
        raise ValueError(f"{scale} must be U8 {list(codes.shape[:3])}, got {describe(scale)}")
    return PackedStack(MXFP4, codes, scale)


def _take_transposed(tensors: dict[str, Stored], weight: str) -> PackedStack:
    codes = tensors.pop(weight)
    scale = take_scale(tensors, f"{weight}_weight_scale", codes)
    if codes.dtype != "U8" or len(codes.shape) != 3:
        raise ValueError(f"{codes} must be U8 [experts, in/2, out], got {describe(codes)}")
    experts, half_k, rows = codes.shape
    for name, format in FORMATS.items():
        fits = scale.shape == (experts, 2 * half_k / format.block_size, rows)
        if fits and scale.dtype in SCALE_DTYPES[name]:
            break
    else:
        raise ValueError(
            f"{scale} must have a scale for each block of {describe(codes)} along its second "
            f"dimension, got {describe(scale)}"
        )
    global_scale = None
    if format is NVFP4:
        global_scale = take_scale(tensors, f"{weight}_weight_scale_2", codes)
        check_one_float(global_scale)
        tensors.pop(f"{weight}_input_scale", None)  # experts are weight-only
    return PackedStack(format, codes, scale, global_scale, is_transposed=True)
