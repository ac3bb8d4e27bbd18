"""The derivative of the gate in csrc/core/gate.h."""

import torch
from torch import Tensor


def gate_gradient(
    grad: Tensor,
    sums: Tensor,
    dtype: torch.dtype,
    *,
    interleaved: bool = False,
    alpha: float = 1.0,
    limit: float | None = None,
    up_shift: float = 0.0,
) -> Tensor:
    """From the gradient `[..., N]` of the results to that of their float32 `sums`, `[..., 2N]`."""
    # Counted from the front, as a DTensor of torch 2.11 stacks wrongly along a negative dimension.
    last, results = grad.dim() - 1, grad.shape[-1]
    pair_dim, paired = (last + 1, (results, 2)) if interleaved else (last, (2, results))
    raw_gate, raw_up = gate, up = sums.unflatten(-1, paired).unbind(pair_dim)
    if limit is not None:
        limit = min(limit, torch.finfo(torch.float32).max)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)

    sigmoid = torch.sigmoid(alpha * gate)
    activation = gate * sigmoid
    of_gate = (grad * (up + up_shift) * (sigmoid + alpha * activation * (1 - sigmoid))).to(dtype)
    of_up = (grad * activation).to(dtype)
    if limit is not None:
        of_gate = of_gate.masked_fill(raw_gate > limit, 0)
        of_up = of_up.masked_fill(raw_up.abs() > limit, 0)
    return torch.stack([of_gate, of_up], pair_dim).flatten(-2)
