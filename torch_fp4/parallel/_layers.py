"""The hooks of a split layer. Its state is DTensors, while its caller's x and y are plain."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from torch_fp4._formats import FORMATS
from torch_fp4._private_names.torch import make_contiguous_strides_for
from torch_fp4.nn import Linear


def share(size: int, ranks: int, rank: int) -> range:
    """The indices that `Shard` gives a rank."""
    most = -(-size // ranks)
    return range(min(rank * most, size), min((rank + 1) * most, size))


def as_shard(local: Tensor, mesh: DeviceMesh, dim: int, size: int) -> DTensor:
    """`local` as this rank's share of a tensor whose dimension `dim` has `size`."""
    shape = (*local.shape[:dim], size, *local.shape[dim + 1 :])
    stride = make_contiguous_strides_for(shape)
    return DTensor.from_local(local, mesh, [Shard(dim)], shape=torch.Size(shape), stride=stride)


class BlockWindow:
    """The whole blocks that cover a rank's columns. Where one is cut, both neighbours hold it."""

    def __init__(self, layer: Linear, mesh: DeviceMesh) -> None:
        block = FORMATS[layer.format].block_size
        shares = [share(layer.in_features, mesh.size(), rank) for rank in range(mesh.size())]
        covers = [(each.start // block * block, -(-each.stop // block) * block) for each in shares]
        rank = mesh.get_local_rank()
        self.own_start, self.own_stop = shares[rank].start, shares[rank].stop
        self.start, self.stop = covers[rank]
        # A cut block counts for the rank in whose columns it begins.
        self.first_uncut = -(-self.own_start // block) * block
        self.width = max(stop - start for start, stop in covers)
        self.cuts_blocks = any(each.start % block for each in shares)

    def padded(self, columns: Tensor, first: int) -> Tensor:
        """Columns of x from `first` on, with zeros in the rest of the window."""
        before = first - self.start
        after = self.width - before - columns.shape[-1]
        return F.pad(columns, (before, after)) if before or after else columns


def _input(args: tuple[Tensor, ...], by_name: dict[str, Tensor]) -> Tensor:
    return args[0] if args else by_name["input"]


def replicate_input(layer: Any, args: Any, by_name: Any) -> Any:
    return (DTensor.from_local(_input(args, by_name), layer.mesh, [Replicate()]),), {}


def shard_input(layer: Any, args: Any, by_name: Any) -> Any:
    """Takes this rank's share of the columns of x."""
    input, window = _input(args, by_name), layer.window
    last = input.dim() - 1
    if input.shape[-1] != window.own_stop - window.own_start:
        raise ValueError(
            f"input must have this rank's {window.own_stop - window.own_start} of "
            f"{layer.in_features} columns, got shape {list(input.shape)}"
        )
    if layer.quantize_x and window.cuts_blocks:
        # The scale of a block of x depends on all of it, so one rank must see all of it.
        whole = as_shard(input, layer.mesh, last, layer.in_features)
        columns = whole.full_tensor(grad_placements=[Partial()])
        x = window.padded(columns[..., window.first_uncut : window.stop], window.first_uncut)
    else:
        x = window.padded(input, window.own_start)
    return (DTensor.from_local(x, layer.mesh, [Shard(last)]),), {}


def own_outputs(layer: Any, args: Any, y: DTensor) -> Tensor:
    return y.to_local()


def all_outputs(layer: Any, args: Any, y: DTensor) -> Tensor:
    return y.full_tensor()
