"""The functions that take or give a whole model. They import transformers only to serve it."""

import os
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch

from torch_fp4._models.quantization import Placement, Recipe, quantize_in_place
from torch_fp4.integrations._group_offloading import check_no_group_on_disk

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor.parallel import ParallelStyle
    from transformers import PreTrainedModel

_Model = TypeVar("_Model", bound=torch.nn.Module)


def quantize_model(
    model: _Model,
    format: str,
    *,
    rule: str | None = "search",
    quantize_x: bool = False,
    precision: str = "exact",
    skip: str | Iterable[str] = (),
    share_global_scales: bool = True,
    progress: bool = False,
    calibration: Literal["auto"] | Iterable[Any] | None = None,
    device: torch.device | str | int | None = None,
    seed: int = 0,
) -> _Model:
    """Replace the linear layers and experts of `model` by packed ones, in place, and return it.

    The output head, routers and layers that cannot be packed stay as they are, and the logger
    "torch_fp4" says which and why. `skip` names more: "down_proj", "layers.0" or "layers.*.mlp".
    `share_global_scales` gives q/k/v one NVFP4 global scale and gate/up another, as vLLM needs.
    `precision` becomes that of the new layers, and does not change their bytes.

    `calibration` gives a better model in the same format, by fitting each layer to its inputs.
    "auto" samples text from the model itself, by `seed`. An iterable gives batches of token ids, or
    dicts of the model's arguments. The work is done a layer at a time on `device`, by default where
    the layer is. With `quantize_x`, calibration also records NVFP4's input scales.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    recipe = Recipe.of(format, rule, quantize_x, skip, share_global_scales, precision)
    check_no_group_on_disk(model, "quantising")
    placement = Placement()
    if any(hasattr(module, "_hf_hook") for module in model.modules()):
        from torch_fp4.integrations._accelerate import Dispatched

        placement = Dispatched()
    if calibration is not None:
        from torch_fp4._models.calibration import calibrate_in_place

        calibrate_in_place(model, recipe, placement, calibration, device, seed, progress)
    elif device is not None:
        raise ValueError(f"device must be None without calibration, got {device!r}")
    else:
        quantize_in_place(model, recipe, placement, progress)
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling and isinstance(model, modeling.PreTrainedModel):
        from torch_fp4.integrations._transformers.quantizer import attach_quantizer

        attach_quantizer(model)
    return model


def from_pretrained(
    folder_or_hub_id: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int = "cpu",
    quantize_x: bool = False,
    precision: str = "exact",
    revision: str | None = None,
    trust_remote_code: bool = False,
    device_mesh: "DeviceMesh | None" = None,
    parallel_plan: "Mapping[str, ParallelStyle] | None" = None,
    **options: Any,
) -> "PreTrainedModel":
    """Load an FP4 checkpoint as a transformers model in eval mode, whose weights stay packed.

    It reads gpt-oss, and what ModelOpt, compressed-tensors and Quark write. `dtype` is that of the
    activations and of the layers that are not packed; by default the config's. The model is
    weight-only whatever the checkpoint declares, unless `quantize_x` asks for W4A4 in its dense
    layers. `precision` becomes that of every FP4 layer. `options` are those of transformers'
    `from_pretrained`, such as `device_map`.

    With `device_mesh` and `parallel_plan`, as for `parallelize_module`, each rank copies only its
    own part of the planned layers from the files.
    """
    from torch_fp4.integrations._transformers import loading

    return loading.from_pretrained(
        folder_or_hub_id,
        dtype=dtype,
        device=device,
        quantize_x=quantize_x,
        precision=precision,
        revision=revision,
        trust_remote_code=trust_remote_code,
        device_mesh=device_mesh,
        parallel_plan=parallel_plan,
        **options,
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


def prepare_for_generation(model: _Model) -> _Model:
    """Make a transformers model's own `generate` fast, in place, and return the model.

    This is for inference: it calls `fuse_projections`. On a GPU, `generate` then replays each
    decoding step as a CUDA graph. A model or a call that this does not cover gets the usual
    `generate`, and the reason is logged once.
    """
    from torch_fp4.integrations._transformers import generation

    generation.prepare(model)
    return model


def dequantize_model(model: _Model) -> _Model:
    """Replace the packed modules of `model` by the float ones that they stand for, in place.

    They take the dtype of the model's float weights. A transformers or diffusers model then saves
    as an ordinary float checkpoint. Adapters stay attached. Returns the model.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    from torch_fp4.integrations._dequantizing import dequantize

    dequantize(model)
    return model


def merge_adapter(peft_model: torch.nn.Module) -> Any:
    """Merge a PEFT model's active adapter into its base model, and return that, still packed.

    Each weight is rounded up or down at random, so that the adapter survives on average; the same
    adapter always gives the same bytes. If the merge fails, the packed weights are as they were.
    """
    # transformers' `delete_adapter` leaves empty adapter layers, which this removes.
    was_adapted = "_hf_peft_config_loaded" in getattr(peft_model, "__dict__", ())
    if not hasattr(peft_model, "peft_config") and not was_adapted:
        raise TypeError(
            f"peft_model must have a PEFT adapter, got a {type(peft_model).__name__} with none"
        )
    from torch_fp4.integrations._peft.merging import merge_and_unload

    return merge_and_unload(peft_model)
