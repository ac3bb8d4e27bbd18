"""What `precision="fp8"` rounds on Hopper, as float64 values. It runs on any device."""

import torch
from torch import Tensor

from torch_fp4._testing import reference

_LARGEST_E4M3 = 448.0
_LEAST_ROW_MAXIMUM = 2.0**-100
_TOP_SCALE_LOG2 = 5


def _to_e4m3(values: Tensor) -> Tensor:
    rounded = reference.decode_scales(reference.encode_e4m3(values.float()), "nvfp4")
    return rounded.where(~values.isnan(), torch.nan)


def round_x(x: Tensor) -> Tensor:
    """Each row is scaled so that its largest magnitude becomes 448."""
    largest = x.float().abs().amax(-1, keepdim=True).clamp(min=_LEAST_ROW_MAXIMUM)
    factor = torch.full_like(largest, _LARGEST_E4M3) / largest
    return _to_e4m3(x.float() * factor) / factor.double()


def round_weight(codes: Tensor, scale: Tensor, format: str) -> Tensor:
    """Code times block scale. MXFP4's values are not rounded.

    Each row of NVFP4 is scaled by the power of two that takes its largest scale into [32, 64).
    """
    values = reference.dequantize(codes, scale, format)
    if format == "mxfp4":
        return values
    largest = reference.decode_scales(scale, format).amax(-1, keepdim=True).clamp(min=2.0**-9)
    factor = (_TOP_SCALE_LOG2 + 1 - largest.frexp().exponent).double().exp2()
    return _to_e4m3(values * factor) / factor
