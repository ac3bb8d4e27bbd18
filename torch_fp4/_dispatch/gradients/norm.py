"""The derivative of the RMS norm. Its rounding passes the gradient through."""

import torch
from torch import Tensor


def norm_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, *, eps: float = 1e-6, norm_shift: float = 0.0
) -> dict[str, Tensor]:
    """From the float32 gradient of the normalised x to those of `x` and `norm_weight`."""
    values = x.float()
    factor = torch.rsqrt(values.square().mean(-1, keepdim=True) + eps)
    unit = values * factor
    of_unit = grad * (norm_shift + weight.float())
    of_x = factor * (of_unit - unit * (of_unit * unit).mean(-1, keepdim=True))
    of_weight = (grad * unit).sum_to_size(weight.shape)
    return {"x": of_x.to(x.dtype), "norm_weight": of_weight.to(weight.dtype)}
