"""Splits a model whose weights are still mapped from its files, so no rank copies a whole one."""

from collections.abc import Callable, Mapping

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module
from torch.nn import Module


def parallelizer(
    mesh: DeviceMesh | None,
    plan: Mapping[str, ParallelStyle] | None,
    device: torch.device | str | int,
) -> Callable[[Module], None]:
    """Checks the arguments now, before any file is read."""
    if mesh is None or plan is None:
        missing = "device_mesh" if mesh is None else "parallel_plan"
        raise ValueError(f"device_mesh and parallel_plan must be given together, got no {missing}")
    if torch.device(device).type != mesh.device_type:
        raise ValueError(f"device must be {mesh.device_type} as device_mesh is, got {device!r}")

    def parallelize(model: Module) -> None:
        # Every rank has the same files, so none need send anything.
        parallelize_module(model, mesh, dict(plan), src_data_rank=None)
        if mesh.device_type == "cpu":
            _leave_the_files(model)

    return parallelize


def _leave_the_files(model: Module) -> None:
    """A mapped tensor is valid only while its file stays whole."""
    for tensor in (*model.parameters(), *model.buffers()):
        local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
        if not local.untyped_storage().resizable():  # torch can resize what it has allocated
            local.data = local.data.clone()
