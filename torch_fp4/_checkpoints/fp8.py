"""FP8 (E4M3) weights, as checkpoints hold them. Every exporter's scales multiply."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torch_fp4._checkpoints import scales
from torch_fp4._checkpoints.experts import is_stack
from torch_fp4._checkpoints.stored import FLOAT_DTYPES, SCALE_DTYPES, Stored, check_one_float
from torch_fp4._formats import MXFP4

PER_TENSOR, PER_CHANNEL, PER_BLOCK, MXFP8 = "fp8_tensor", "fp8_channel", "fp8_block", "mxfp8"
BLOCK = (128, 128)
# The rows and columns that share a scale, where broadcasting does not say.
_BLOCKS = {PER_BLOCK: BLOCK, MXFP8: (1, MXFP4.block_size)}
# "Inverse" is from the quantiser's side, so that one multiplies too.
SCALE_NAMES = ("weight_scale", "weight_scale_inv", "scale")
_EXPONENT_DTYPES = SCALE_DTYPES[MXFP4.name]
_NAN_CODE = 0x7F


def check_codes(where: str, codes: Tensor) -> None:
    # The largest byte of each sign is NaN. Read as int8, the positive one is the maximum.
    if codes.numel() and (codes.max() == 0xFF or codes.view(torch.int8).max() == _NAN_CODE):
        raise ValueError(f"{where} has a NaN among its FP8 values")


def scale_shape(format: str, rows: int, columns: int) -> tuple[int, ...]:
    if format in _BLOCKS:
        block_rows, block_columns = _BLOCKS[format]
        return -(-rows // block_rows), -(-columns // block_columns)
    return (rows, 1) if format == PER_CHANNEL else (1,)


class Fp8Weight(NamedTuple):
    codes: Tensor  # uint8 [out, in]. Both may have a first dimension for experts
    scale: Tensor  # of `scale_shape`: float32, or for MXFP8 the bytes of E8M0
    format: str

    def dequantize(self, start: int = 0, stop: int | None = None) -> Tensor:
        """These rows in float32. `start` must be the first row of a block."""
        values = self.codes[..., start:stop, :].view(torch.float8_e4m3fn).float()
        if self.format == PER_TENSOR:
            return values.mul_(self.scale.unsqueeze(-1))
        if self.format == PER_CHANNEL:
            return values.mul_(self.scale[..., start:stop, :])
        (rows, columns), (block_rows, block_columns) = values.shape[-2:], _BLOCKS[self.format]
        blocks = slice(start // block_rows, -(-(start + rows) // block_rows))
        factors = _as_float(self.scale[..., blocks, :]).repeat_interleave(block_rows, -2)
        return values.mul_(factors.repeat_interleave(block_columns, -1)[..., :rows, :columns])


@dataclass(frozen=True)
class Fp8Layer:
    """One matrix in FP8."""

    scheme: str
    codes: Stored
    scale: Stored

    @property
    def tensors(self) -> list[Stored]:
        return [self.codes, self.scale]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def read(self) -> Fp8Weight:
        codes, scale = self.codes.read().view(torch.uint8), self.scale.read()
        check_codes(str(self.codes), codes)
        if self.scheme == MXFP8:
            scale = scale.view(torch.uint8)
            scales.check_block_scales(str(self.scale), scale, MXFP4.name)
        else:
            scale = _as_float(scale)
            if not (is_good := scale.isfinite() & (scale >= 0)).all():
                raise ValueError(
                    f"{self.scale} must be finite and not negative, got {float(scale[~is_good][0])}"
                )
        return Fp8Weight(
            codes, scale.reshape(scale_shape(self.scheme, *self.shape[-2:])), self.scheme
        )

    def as_float(self) -> Stored:
        """The weight as if it were stored in float32."""
        return dataclasses.replace(self.codes, dtype="F32", read=lambda: self.read().dequantize())


@dataclass(frozen=True)
class Fp8Stack:
    """One projection of all of a layer's experts, as ModelOpt has it: [experts, in, out].

    Its one scale is read as one for each row, so that gate and up can be parted.
    """

    codes: Stored
    scale: Stored
    scheme = PER_CHANNEL

    @property
    def tensors(self) -> list[Stored]:
        return [self.codes, self.scale]

    @property
    def shape(self) -> tuple[int, ...]:
        experts, columns, rows = self.codes.shape
        return experts, rows, columns

    def read(self, experts: range) -> Iterator[Fp8Weight]:
        whole = self._whole()
        scale = whole.scale.expand(self.shape[1], 1)
        return (Fp8Weight(whole.codes[each].T, scale, self.scheme) for each in experts)

    def as_float(self) -> Stored:
        return dataclasses.replace(self.codes, dtype="F32", read=lambda: self._whole().dequantize())

    def _whole(self) -> Fp8Weight:
        return Fp8Layer(PER_TENSOR, self.codes, self.scale).read()


def take_fp8_layers(tensors: dict[str, Stored]) -> dict[str, Fp8Layer | Fp8Stack]:
    """Moves the FP8 matrices and stacks that have a scale out of `tensors`, unread."""
    layers: dict[str, Fp8Layer | Fp8Stack] = {}
    for codes in list(tensors.values()):
        if (codes.own_name, codes.dtype, len(codes.shape)) == ("weight", "F8_E4M3", 2):
            names = (f"{codes.owner}.{each}" for each in SCALE_NAMES)
            if scale := next((tensors.pop(name) for name in names if name in tensors), None):
                del tensors[codes.name]
                layers[codes.owner] = Fp8Layer(_format_of(codes, scale), codes, scale)
        is_of_experts = is_stack(codes.name) and (codes.dtype, len(codes.shape)) == ("F8_E4M3", 3)
        if is_of_experts and (scale := tensors.pop(f"{codes.name}_weight_scale", None)):
            check_one_float(scale)
            layers[codes.name] = Fp8Stack(tensors.pop(codes.name), scale)
    return layers


def _format_of(codes: Stored, scale: Stored) -> str:
    (rows, columns), is_exponent = codes.shape, scale.dtype in _EXPONENT_DTYPES
    block_rows, block_columns = blocks = scale_shape(PER_BLOCK, rows, columns)
    if is_exponent and scale.shape == scale_shape(MXFP8, rows, columns):
        return MXFP8
    if is_exponent or scale.dtype in FLOAT_DTYPES:
        if math.prod(scale.shape) == 1:
            return PER_TENSOR
        if scale.shape in ((rows,), (rows, 1)):
            return PER_CHANNEL
        if scale.shape in (blocks, (block_rows, 1, block_columns, 1)):  # the second is ModelOpt's
            return PER_BLOCK
    raise ValueError(
        f"{scale} must hold a float for the whole of {codes.header}, for each row or for each "
        f"block of {list(BLOCK)}, or MXFP8's byte for each 32 values, got {scale.header}"
    )


def _as_float(scale: Tensor) -> Tensor:
    return (scale.view(torch.float8_e8m0fnu) if scale.itemsize == 1 else scale).float()
