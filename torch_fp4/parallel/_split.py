"""One call's work, divided over a mesh.

Every dimension of every operand is named for its axis. The packed operand's placements say which
axis each dimension of the mesh splits, and the other operands are redistributed to match.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from torch_fp4._formats import Format
from torch_fp4._private_names.torch import make_contiguous_strides_for

Axes = tuple[str | None, ...]
Arguments = dict[str, Any]


@dataclass(frozen=True)
class Split:
    mesh: DeviceMesh
    axes: Axes  # one for each dimension of the mesh; None where ranks repeat the work

    @classmethod
    def of(cls, *operands: tuple[DTensor, Axes]) -> "Split":
        """For each dimension of the mesh, the first operand that is split there decides."""
        mesh = operands[0][0].device_mesh
        axes: list[str | None] = [None] * mesh.ndim
        for tensor, names in operands:
            for index, placement in enumerate(tensor.placements):
                if axes[index] is None and type(placement) is Shard:
                    axes[index] = names[placement.dim]
        return cls(mesh, tuple(axes))

    def ranks_along(self, axis: str) -> int:
        return math.prod(self.mesh.size(i) for i, each in enumerate(self.axes) if each == axis)

    def check_whole_blocks(self, name: str, k: int, format: Format) -> None:
        ranks = self.ranks_along("k")
        if k % (ranks * format.block_size):
            raise ValueError(
                f"{name} must be split along K into equal numbers of whole {format.name} blocks of "
                f"{format.block_size}, got K = {k} over {ranks} ranks; "
                "torch_fp4.parallel.RowwiseParallel pads a layer to fit"
            )

    def check_layout(self, arguments: Arguments, name: str, axes: Axes) -> None:
        layout = arguments.get(name, "row")
        if layout != "row" and any(axis in axes for axis in self.axes):
            raise ValueError(f"{name} must be 'row' for an operand that is split, got '{layout}'")

    def local(self, arguments: Arguments, axes_of: dict[str, Axes]) -> Arguments:
        """The arguments of this rank's call."""
        local = dict(arguments)
        for name, tensor in arguments.items():
            if isinstance(tensor, DTensor):
                axes = axes_of[name]
                axes = axes[len(axes) - tensor.dim() :]  # a bias may lack the batch
                if name.endswith("global_scale"):
                    axes = _where_not_broadcast(axes, tensor)
                if list(tensor.placements) != (placements := self._placements(axes)):
                    # torch 2.11 fails on a tensor that requires a gradient while they are off.
                    tensor = cast(DTensor, tensor.detach()) if tensor.requires_grad else tensor
                    tensor = tensor.redistribute(placements=placements)
                local[name] = tensor.to_local()
        return local

    def join(self, local: Tensor, shape: Sequence[int], axes: Axes, summed: Axes = ()) -> DTensor:
        return DTensor.from_local(
            local,
            self.mesh,
            self._placements(axes, summed),
            shape=torch.Size(shape),
            stride=make_contiguous_strides_for(tuple(shape)),
        )

    def share(self, whole: Tensor, axis: str) -> Tensor:
        """This rank's part of a vector along the axis, which every rank has whole."""
        everywhere = self.join(whole, whole.shape, (None,))
        return everywhere.redistribute(placements=self._placements((axis,))).to_local()

    def is_first_along(self, axis: str) -> bool:
        return not any(self.mesh.get_local_rank(i) for i, a in enumerate(self.axes) if a == axis)

    def _placements(self, axes: Axes, summed: Axes = ()) -> list[Placement]:
        by_axis: dict[str | None, Placement] = {axis: Shard(dim) for dim, axis in enumerate(axes)}
        by_axis |= {axis: Partial() for axis in summed} | {None: Replicate()}
        return [by_axis.get(axis, Replicate()) for axis in self.axes]


def _where_not_broadcast(axes: Axes, global_scale: Tensor) -> Axes:
    if global_scale.numel() == 1:
        return ()
    sizes = global_scale.shape
    return tuple(None if size == 1 else axis for axis, size in zip(axes, sizes, strict=True))


def rounded(sums: DTensor, dtype: torch.dtype) -> Tensor:
    """Partial sums are added while they are float32, so that the result is rounded once."""
    if sums.dtype == dtype:
        return sums
    whole = [Replicate() if each.is_partial() else each for each in sums.placements]
    return sums.redistribute(placements=whole).to(dtype)
