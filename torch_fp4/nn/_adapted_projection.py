"""`AdaptedProjection`: a projection of packed experts, plus a low-rank update for each expert.

The update is applied to the rows, as two thin products, so no stack of float weights ever exists.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from torch_fp4._dispatch.gradients.groups import cut_into_bands


class LowRank(NamedTuple):
    """Stands for `scaling * left @ right`."""

    left: Tensor  # [experts, out, rank]
    right: Tensor  # [experts, rank, in]
    scaling: float


class AdaptedProjection(Module):
    """Called as the `Projection` that it holds."""

    def __init__(self, projection: Module, updates: Sequence[LowRank]) -> None:
        super().__init__()
        self._modules["projection"] = projection  # it lasts one call, so torch's hooks are spared
        self._updates = updates

    def forward(self, x: Tensor, offsets: Tensor, **gate: Any) -> Tensor:
        sums: Tensor = self.get_submodule("projection")(x, offsets)
        if len(x):
            sums = sums + _products(x.to(sums.dtype), offsets, self._updates)
        return gated(sums, **gate) if gate else sums


def _products(x: Tensor, offsets: Tensor, updates: Sequence[LowRank]) -> Tensor:
    """Each row times its expert's update. The rows are laid out in bands, for `torch.bmm`."""
    left = torch.cat([each.left.to(x.dtype) for each in updates], dim=2)
    right = torch.cat([(each.scaling * each.right).to(x.dtype) for each in updates], dim=1)
    bands = cut_into_bands(offsets, len(x))
    count, height = bands.rows.shape
    # Rows of no expert go to one more band, whose results are zero.
    places = bands.rows.new_full((len(x) + 1,), count * height)
    places[bands.rows.flatten()] = torch.arange(count * height, device=x.device)
    places, experts = places[:-1], torch.nn.functional.pad(bands.groups, (0, 1))
    is_spare = torch.arange(count + 1, device=x.device).view(-1, 1, 1) == count

    banded = x.new_zeros((count + 1) * height, x.shape[1]).index_put_((places,), x)
    narrow = banded.view(count + 1, height, -1) @ right[experts].mT
    return (narrow.masked_fill(is_spare, 0) @ left[experts].mT).flatten(0, 1)[places]


def gated(
    sums: Tensor, *, interleaved: bool, alpha: float, limit: float | None, up_shift: float
) -> Tensor:
    """The gate of `fp4::swiglu`, for sums that no one product gives."""
    gate, up = sums.unflatten(1, (-1, 2)).unbind(2) if interleaved else sums.chunk(2, dim=1)
    if limit is not None:
        limit = min(limit, torch.finfo(sums.dtype).max)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    activation = torch.nn.functional.silu(gate) if alpha == 1 else gate * (alpha * gate).sigmoid()
    return activation * (up + up_shift if up_shift else up)
