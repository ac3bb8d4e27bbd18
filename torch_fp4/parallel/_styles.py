"""The styles that split a linear layer. A rank copies only its own part of a weight."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.distributed.tensor import parallel as torch_parallel
from torch.distributed.tensor.parallel import ParallelStyle
from torch.nn import Module, Parameter

from torch_fp4._formats import FORMATS
from torch_fp4.nn import Linear
from torch_fp4.nn._bytes import plain
from torch_fp4.parallel._layers import (
    BlockWindow,
    all_outputs,
    as_shard,
    own_outputs,
    replicate_input,
    shard_input,
    share,
)


def check_mesh(mesh: DeviceMesh) -> None:
    if mesh.ndim != 1:
        raise ValueError(f"device_mesh must have 1 dimension, got {mesh.ndim}")


def is_split(module: Module) -> bool:
    return hasattr(module, "mesh")


def described(module: Module) -> str:
    return f"{'a split ' if is_split(module) else ''}{type(module).__name__}"


def replace_state(
    module: Module, place: Callable[[str, Tensor], Tensor], mesh: DeviceMesh, source: int | None
) -> None:
    """Each tensor becomes what `place` makes of it, as the rank `source` has it if there is one."""
    for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
        whole = plain(tensor).detach()
        if source is not None:
            whole = distribute_tensor(whole, mesh, [Replicate()], src_data_rank=source).to_local()
        placed, is_parameter = place(name, whole), isinstance(tensor, Parameter)
        setattr(module, name, Parameter(placed, tensor.requires_grad) if is_parameter else placed)


class _Style(ParallelStyle):
    @abstractmethod
    def _float_style(self, layer: torch.nn.Linear, mesh: DeviceMesh) -> ParallelStyle:
        """Checkpoints leave some layers in float, and one plan should serve them all."""

    @abstractmethod
    def _split(self, layer: Linear, name: str, tensor: Tensor, mesh: DeviceMesh) -> DTensor | None:
        """None for a tensor that every rank needs whole."""

    @abstractmethod
    def _add_hooks(self, layer: Linear, mesh: DeviceMesh) -> None:
        """They turn x into a DTensor, and the result back into a plain tensor."""

    def _apply(self, module: Module, device_mesh: DeviceMesh) -> Module:
        check_mesh(device_mesh)
        if type(module) is torch.nn.Linear:
            style = self._float_style(module, device_mesh)
            style.src_data_rank = self.src_data_rank
            return style._apply(module, device_mesh)
        if type(module) is not Linear or is_split(module):
            raise TypeError(
                f"{type(self).__name__} needs a linear layer that is not yet split, fused or "
                "wrapped by an adapter, and has no FP8 weights, AWQ scale or rotation; "
                f"got {described(module)}. Leave it out of the plan."
            )
        place = partial(self._place, module, device_mesh)
        replace_state(module, place, device_mesh, self.src_data_rank)
        vars(module).update(mesh=device_mesh)
        self._add_hooks(module, device_mesh)
        return module

    def _place(self, layer: Linear, mesh: DeviceMesh, name: str, tensor: Tensor) -> Tensor:
        if tensor.dim() and (split := self._split(layer, name, tensor, mesh)) is not None:
            return split
        whole = DTensor.from_local(tensor.clone(), mesh, [Replicate()])
        return whole if tensor.dim() else whole.to_local()


class ColwiseParallel(_Style):
    """Splits a layer's outputs as `Shard` would. It takes all of x, and returns a rank's share."""

    def _float_style(self, layer: torch.nn.Linear, mesh: DeviceMesh) -> ParallelStyle:
        return torch_parallel.ColwiseParallel()

    def _split(self, layer: Linear, name: str, tensor: Tensor, mesh: DeviceMesh) -> DTensor:
        rows = share(layer.out_features, mesh.size(), mesh.get_local_rank())
        return as_shard(tensor[rows.start : rows.stop].clone(), mesh, 0, layer.out_features)

    def _add_hooks(self, layer: Linear, mesh: DeviceMesh) -> None:
        layer.register_forward_pre_hook(replicate_input, with_kwargs=True)
        layer.register_forward_hook(own_outputs, prepend=True)


class RowwiseParallel(_Style):
    """Splits a layer's inputs as `Shard` would, even within a block, by padding x with zeros.

    It takes a rank's share of x, and returns the whole result on every rank. The partial sums are
    added in float32, and the bias once.
    """

    def _float_style(self, layer: torch.nn.Linear, mesh: DeviceMesh) -> ParallelStyle:
        if layer.in_features % mesh.size():
            raise ValueError(
                f"a float layer must have in_features a multiple of the {mesh.size()} ranks, "
                f"got {layer.in_features}"
            )
        return torch_parallel.RowwiseParallel()

    def _split(self, layer: Linear, name: str, tensor: Tensor, mesh: DeviceMesh) -> DTensor | None:
        if name not in ("weight", "weight_scale"):
            return None
        window = BlockWindow(layer, mesh)
        per_byte = 2 if name == "weight" else FORMATS[layer.format].block_size
        local = tensor[:, window.start // per_byte : window.stop // per_byte]
        width = window.width // per_byte
        return as_shard(F.pad(local, (0, width - local.shape[1])), mesh, 1, width * mesh.size())

    def _add_hooks(self, layer: Linear, mesh: DeviceMesh) -> None:
        vars(layer).update(window=BlockWindow(layer, mesh))
        layer.register_forward_pre_hook(shard_input, with_kwargs=True)
        layer.register_forward_hook(all_outputs, prepend=True)
