"""The ways in which a layer's weight can be stored. Each names its `scheme` and its `tensors`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_fp4 import layouts
from torch_fp4._checkpoints import scales
from torch_fp4._checkpoints.fp8 import Fp8Layer, Fp8Stack
from torch_fp4._checkpoints.stored import Stored
from torch_fp4._formats import Format
from torch_fp4._quantized import Quantized


@dataclass(frozen=True)
class _Packed:
    format: Format
    codes: Stored
    scale: Stored
    global_scale: Stored | None = None
    input_global_scale: Stored | None = None
    global_scales_divide: bool = False
    is_high_nibble_first: bool = False

    @property
    def scheme(self) -> str:
        return self.format.name

    @property
    def tensors(self) -> list[Stored]:
        held = (self.codes, self.scale, self.global_scale, self.input_global_scale)
        return [each for each in held if each]

    def _factor(self, stored: Stored | None) -> Tensor | None:
        if stored is None:
            return None
        value = stored.read().float().reshape(())
        scales.check_global_scale(str(stored), value)
        return value.reciprocal() if self.global_scales_divide else value

    def _low_nibble_first(self, codes: Tensor) -> Tensor:
        return layouts.swap_nibbles(codes) if self.is_high_nibble_first else codes


@dataclass(frozen=True)
class PackedLayer(_Packed):
    """One matrix in NVFP4 or MXFP4."""

    pre_quant_scale: Stored | None = None  # AWQ's factor for each column of x

    @property
    def tensors(self) -> list[Stored]:
        return super().tensors + ([self.pre_quant_scale] if self.pre_quant_scale else [])

    @property
    def shape(self) -> tuple[int, int]:
        rows, blocks = self.scale.shape
        return rows, blocks * self.format.block_size

    def read(self) -> Quantized:
        scale = self.scale.read().view(torch.uint8)
        scales.check_block_scales(str(self.scale), scale, self.scheme)
        codes = self._low_nibble_first(self.codes.read().view(torch.uint8))
        return Quantized(codes, scale, self._factor(self.global_scale), self.scheme)

    def read_input_global_scale(self) -> Tensor | None:
        return self._factor(self.input_global_scale)

    def read_pre_quant_scale(self) -> Tensor | None:
        if self.pre_quant_scale is None:
            return None
        factors = self.pre_quant_scale.read().float()
        scales.check_global_scale(str(self.pre_quant_scale), factors)
        return factors

    def for_weight_only(self) -> "PackedLayer":
        """Drops an unusable input scale, as calibration leaves on a layer that it missed."""
        if self.input_global_scale is None or (value := self.input_global_scale.read()).is_meta:
            return self
        return self if scales.is_usable(value.float()) else replace(self, input_global_scale=None)


@dataclass(frozen=True)
class PackedStack(_Packed):
    """One projection of all of a layer's experts, in NVFP4 or MXFP4."""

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
        global_scale = self._factor(self.global_scale)
        codes, oriented = (codes.mT, scale.mT) if self.is_transposed else (codes.flatten(2), scale)
        for expert in experts:
            where = f"expert {expert} of {self.scale}"
            scales.check_block_scales(where, scale[expert], self.scheme)
            matrix = self._low_nibble_first(codes[expert])
            yield Quantized(matrix, oriented[expert], global_scale, self.scheme)


@dataclass(frozen=True)
class OtherLayer:
    """A layer that is quantised in another way, such as INT8. Its weight, if any, comes first."""

    tensors: list[Stored]

    @property
    def scheme(self) -> str:
        return self.tensors[0].dtype.lower()


Layer = PackedLayer | PackedStack | Fp8Layer | Fp8Stack | OtherLayer
