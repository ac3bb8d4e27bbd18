"""`quantize`, and the container that it returns."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_fp4 import _checks, ops  # noqa: F401
from torch_fp4._formats import NVFP4

# The largest E2M1 code times the largest E4M3 scale.
_NVFP4_RANGE = 6.0 * 448.0
# The search tries scales up to six bytes above the default one, and 256 is six below 448.
_NVFP4_SEARCH_RANGE = 6.0 * 256.0


@dataclass(frozen=True, eq=False)
class Quantized:
    """A tensor in 4 bits. Each value is code * block scale * global scale."""

    codes: Tensor  # uint8 [..., K/2], low nibble first
    scale: Tensor  # uint8 [..., K/block]
    global_scale: Tensor | None  # a float32 scalar for NVFP4; None for MXFP4
    format: str

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the values as bfloat16, float16 or float32."""
        values: Tensor = torch.ops.fp4.dequantize(
            self.codes, self.scale, self.global_scale, format=self.format, dtype=dtype
        )
        return values


def nvfp4_global_scale(x: Tensor, rule: str | None = None, dim: int | None = None) -> Tensor:
    """One for the whole of x, or one for each run along `dim`."""
    if dim is None and x.numel() == 0:
        return x.new_ones((), dtype=torch.float32)
    finite = x.detach().abs().nan_to_num_(nan=0.0, posinf=0.0)
    largest = (finite.max() if dim is None else finite.amax(dim)).float()
    # The divisor is a tensor because CUDA multiplies by a scalar's reciprocal, which rounds twice.
    divisor = torch.full_like(largest, _NVFP4_SEARCH_RANGE if rule == "search" else _NVFP4_RANGE)
    scale = largest / divisor
    return torch.where(scale > 0, scale, 1.0)


def quantize(x: Tensor, format: str, *, rule: str | None = None) -> Quantized:
    """Quantise `x` along its last dimension to "nvfp4" or "mxfp4".

    For NVFP4 this chooses the global scale, so that the largest finite magnitude gets the largest
    block scale. `rule` picks the block scales: "max" for NVFP4; "even" (the default), "floor" or
    "rceil" for MXFP4. "search", for both, tries several scales for each block and keeps the one
    with the least squared error; its global scale leaves room for that. The result is detached.
    """
    if not isinstance(x, Tensor):
        raise ValueError(f"x must be a tensor, got {type(x).__name__}")
    _checks.check_float("x", x.dtype)
    _checks.parse_format(format)
    x = x.detach()
    global_scale = nvfp4_global_scale(x, rule) if format == NVFP4.name else None
    codes, scale = torch.ops.fp4.quantize(x, format, global_scale, rule=rule)
    return Quantized(codes, scale, global_scale, format)
