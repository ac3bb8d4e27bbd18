"""Expert parallelism: every rank sees all the tokens, and holds and computes its own experts."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor.parallel import ParallelStyle
from torch.nn import Module

from torch_fp4.nn._experts import Experts
from torch_fp4.parallel._layers import as_shard, share
from torch_fp4.parallel._styles import check_mesh, described, is_split, replace_state


@dataclass(frozen=True)
class _RankExperts:
    """An `ExpertShare`."""

    mesh: DeviceMesh
    held: range

    def add_ranks(
        self, own_sum: Callable[..., Tensor], x: Tensor, index: Tensor, weights: Tensor
    ) -> Tensor:
        # The experts of other ranks are out of range here, so they add zero.
        own_part = own_sum(self._shared(x), index.long() - self.held.start, self._shared(weights))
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
        if type(module) is not Experts or is_split(module):
            raise TypeError(
                "ExpertParallel needs FP4 experts that are not yet split, have no FP8 weights, AWQ "
                "scale, rotation or adapter, and do not take every token as Llama 4's do; "
                f"got {described(module)}. Leave them out of the plan."
            )
        count = module.num_experts
        held = share(count, device_mesh.size(), device_mesh.get_local_rank())

        def own_experts(name: str, tensor: Tensor) -> Tensor:
            return as_shard(tensor[held.start : held.stop].clone(), device_mesh, 0, count)

        for projection in (module.gate_up, module.down):
            replace_state(projection, own_experts, device_mesh, self.src_data_rank)
            projection._is_split = True
        vars(module).update(mesh=device_mesh, _share=_RankExperts(device_mesh, held))
        return module
