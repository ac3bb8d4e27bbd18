"""`from_pretrained` and `save_pretrained`. They import transformers only when they are called."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor.parallel import ParallelStyle
    from transformers import PreTrainedModel


def from_pretrained(
    folder_or_hub_id: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | int = "cpu",
    quantize_x: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    device_mesh: "DeviceMesh | None" = None,
    parallel_plan: "Mapping[str, ParallelStyle] | None" = None,
) -> "PreTrainedModel":
    """Load an FP4 checkpoint as a transformers model in eval mode, whose weights stay packed.

    It reads gpt-oss, and what ModelOpt, compressed-tensors and Quark write. `dtype` is that of the
    activations and of the layers that are not packed; by default the config's. The model is
    weight-only whatever the checkpoint declares, unless `quantize_x` asks for W4A4 in its dense
    layers.

    With `device_mesh` and `parallel_plan`, as for `parallelize_module`, each rank copies only its
    own part of the planned layers from the files.
    """
    from torch_fp4.integrations._transformers import loading

    parallelize = None
    if device_mesh is not None or parallel_plan is not None:
        from torch_fp4.parallel._loading import parallelizer

        parallelize = parallelizer(device_mesh, parallel_plan, device)
    return loading.load_model(
        loading.open_quantized(folder_or_hub_id, revision),
        dtype=dtype,
        device=device,
        quantize_x=quantize_x,
        trust_remote_code=trust_remote_code,
        parallelize=parallelize,
    )


def save_pretrained(
    model: torch.nn.Module, folder: str | os.PathLike[str], *, overwrite: bool = False
) -> None:
    """Save a transformers model with packed layers, in compressed-tensors' format or gpt-oss's.

    `folder` is new or empty. With `overwrite`, a checkpoint in it is replaced and other files
    stay. If the save fails or is interrupted, the folder is as it was.
    """
    from torch_fp4.integrations._transformers import saving

    saving.save_model(model, folder, overwrite)
