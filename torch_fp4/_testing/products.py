"""The product ops in float64, each with what is needed to bound a kernel's error."""

import dataclasses
import math

import torch
from torch import Tensor

from torch_fp4._testing import fp8_roundings, reference

# So many weights are expanded at a time, to bound the memory.
_CHUNK_ELEMENTS = 2**24


@dataclasses.dataclass(frozen=True)
class Layer:
    """What multiplies x and is added to it: row-major, and 2-D or 3-D."""

    format: str
    w: Tensor
    w_scale: Tensor
    global_scale: Tensor | None
    bias: Tensor | None
    is_rounded: bool = False  # as `precision="fp8"` may do

    def multiply(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The result for float64 `[..., M, K]`, and the same sum over its terms' magnitudes."""
        x_magnitude = x.abs()
        rows = max(1, _CHUNK_ELEMENTS // max(1, math.prod(self.w.shape[:-2]) * x.shape[-1]))
        values_of = fp8_roundings.round_weight if self.is_rounded else reference.dequantize
        sums, magnitudes = [], []
        for codes, scale in zip(self.w.split(rows, -2), self.w_scale.split(rows, -2), strict=True):
            w = values_of(codes, scale, self.format).mT
            sums.append(x @ w)
            magnitudes.append(x_magnitude @ w.abs())

        global_scale = reference.per_row(self.global_scale, self.w)
        if global_scale.dim() > 1:
            global_scale = global_scale.mT
        result = torch.cat(sums, dim=-1) * global_scale
        magnitude = torch.cat(magnitudes, dim=-1) * global_scale.abs()
        if self.bias is not None:
            result += self.bias.unsqueeze(-2)
            magnitude += self.bias.unsqueeze(-2).abs()
        return result, magnitude

    def multiply_groups(self, x: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """The same for `[T, K]`, of which each slice of w takes the rows up to its offset."""
        result, magnitude = (x.new_zeros(len(x), self.w.shape[1]) for _ in range(2))
        begin = 0
        for index, offset in enumerate(offsets.tolist()):
            end = min(max(offset, begin), len(x))
            if end > begin:
                result[begin:end], magnitude[begin:end] = self.slice(index).multiply(x[begin:end])
            begin = end
        return result, magnitude

    def slice(self, index: int) -> "Layer":
        def pick(per_row: Tensor | None) -> Tensor | None:
            if per_row is None:
                return None
            per_row = per_row.reshape(1) if per_row.numel() == 1 else per_row
            return per_row.expand(self.w.shape[:2])[index]

        return Layer(
            self.format,
            self.w[index],
            self.w_scale[index],
            pick(self.global_scale),
            pick(self.bias),
            self.is_rounded,
        )


@dataclasses.dataclass(frozen=True)
class Gate:
    """The keywords of `swiglu`."""

    interleaved: bool = False
    alpha: float = 1.0
    limit: float | None = None
    up_shift: float = 0.0

    def apply(self, sums: Tensor) -> Tensor:
        gate, up = self._operands(sums)
        return up * gate * torch.sigmoid(self.alpha * gate)

    def error_bound(self, sums: Tensor, errors: Tensor) -> Tensor:
        """How far a float32 gate may lie from `apply(sums)`, if its sums are off by `errors`."""
        (gate, up), (gate_error, up_error) = self._operands(sums), self.split(errors)
        exponent = self.alpha * gate
        sigmoid = torch.sigmoid(exponent)
        # The second derivative of g * sigmoid(alpha * g) is at most |alpha| / 2.
        slope = (sigmoid * (1 + exponent * (1 - sigmoid))).abs() + abs(self.alpha) / 2 * gate_error
        # A fast exponential loses an ulp for each unit of its argument, and a fast division gives
        # zero from a divisor of 2^126 on.
        arithmetic = gate.abs() * (sigmoid * (8 + 2 * exponent.abs()) * 2**-23 + 2**-125)
        activation_error = slope * gate_error + arithmetic
        return (up.abs() + up_error) * activation_error + (gate * sigmoid).abs() * up_error

    def split(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        if self.interleaved:
            return rows[..., 0::2], rows[..., 1::2]
        half = rows.shape[-1] // 2
        return rows[..., :half], rows[..., half:]

    def _operands(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = self.split(sums)
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return gate, up + self.up_shift


@dataclasses.dataclass(frozen=True)
class Norm:
    """The keywords of `norm_gemm`."""

    eps: float = 1e-6
    norm_shift: float = 0.0

    def unrounded(self, x: Tensor, weight: Tensor) -> Tensor:
        x = x.double()
        factor = (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return x * factor * (self.norm_shift + weight.double())

    def apply(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.unrounded(x, weight).to(x.dtype).double()

    def extremes(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """What a float32 norm may give. In 16 bits, these differ only for values near a tie."""
        exact = self.unrounded(x, weight)
        low, high = ((exact * (1 + side * 2**-20)).to(x.dtype).double() for side in (-1, 1))
        return low, high
