"""Expert parallelism: every rank sees all the tokens, and holds and computes its own experts."""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor.parallel import ParallelStyle
from torch.nn import Module

from torch_fp4.nn._experts import Experts, Operands, Projection
from torch_fp4.parallel._layers import as_shard, share
from torch_fp4.parallel._styles import check_mesh, replace_state


class SplitProjection(Projection):
    def operands(self) -> Operands:
        return Operands._make(
            each.to_local() if isinstance(each, DTensor) else each for each in super().operands()
        )


class SplitExperts(Experts):
    mesh: DeviceMesh
    held: range

    def _held(self) -> range:
        return self.held

    def _weighted_sum(self, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        # The experts of other ranks are out of range here, so they add zero.
        own_index = index.long() - self.held.start
        own_part = super()._weighted_sum(self._shared(x), own_index, self._shared(weights))
        return DTensor.from_local(own_part, self.mesh, [Partial()]).full_tensor()

    def _shared(self, tensor: Tensor) -> Tensor:
        """The same values. Each rank finds a part of their gradient, and they add in float32."""
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor
        whole = DTensor.from_local(tensor.float(), self.mesh, [Replicate()])
        return whole.to_local(grad_placements=[Partial()]).to(tensor.dtype)


class ExpertParallel(ParallelStyle):
    """Splits the experts of an `nn.Experts` as `Shard` would.

    Every rank gives it the same arguments, and gets the whole result. The ranks' parts are added
    in float32.
    """

    def _apply(self, module: Module, device_mesh: DeviceMesh) -> Module:
        check_mesh(device_mesh)
        if type(module) is not Experts:
            raise TypeError(
                f"ExpertParallel needs packed experts that are not yet split, "
                f"got {type(module).__name__}"
            )
        count = module.num_experts
        held = share(count, device_mesh.size(), device_mesh.get_local_rank())

        def own_experts(name: str, tensor: Tensor) -> Tensor:
            return as_shard(tensor[held.start : held.stop].clone(), device_mesh, 0, count)

        for projection in (module.gate_up, module.down):
            replace_state(projection, own_experts, device_mesh, self.src_data_rank)
            projection.__class__ = SplitProjection
        module.__class__ = SplitExperts
        vars(module).update(mesh=device_mesh, held=held)
        return module
