"""Writes a model with packed layers into a folder. The quantiser says what is written."""

import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch.nn import Module
from transformers import PreTrainedModel

from torch_fp4._checkpoints.folder import CONFIG, GENERATION_CONFIG
from torch_fp4._checkpoints.staging import staged
from torch_fp4.integrations._guards.wrapping import holds_packed
from torch_fp4.integrations._transformers.quantizer import Quantizer, attach_quantizer
from torch_fp4.integrations._transformers.savable import check_whole

# A shard of a model on a GPU passes through the host's memory whole.
_MAX_SHARD_BYTES = 5 * 10**9


def save_model(model: Module, folder: str | os.PathLike[str], overwrite: bool) -> None:
    model = getattr(model, "_orig_mod", model)  # what torch.compile wrapped
    if isinstance(model, Module):
        check_whole(model)
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"model must be a transformers model, got {type(model).__name__}; "
            "for any other, save its state_dict"
        )
    if not isinstance(quantizer := getattr(model, "hf_quantizer", None), Quantizer | None):
        raise ValueError(f"model must have no other quantiser, got {type(quantizer).__name__}")
    if not holds_packed(model):
        raise ValueError("model must have packed layers, got none; call quantize_model first")
    with staged(folder, overwrite=overwrite) as staging:
        write_model(model, staging)


def write_model(model: PreTrainedModel, folder: Path) -> None:
    attach_quantizer(model)
    # Saving changes the config, so it works on a twin that shares only the layers.
    twin = copy.copy(model)
    twin.config = copy.deepcopy(model.config)
    if model.can_generate():
        # transformers loads settings that it will not save, such as a temperature with no sampling.
        twin.generation_config = type(model.generation_config)()
    try:
        twin.save_pretrained(folder, max_shard_size=_MAX_SHARD_BYTES)
    except SafetensorError as error:
        raise OSError(f"the weights could not be written: {error}") from error
    if model.can_generate():
        model.generation_config.to_json_file(folder / GENERATION_CONFIG, use_diff=True)


def save_by_own_method(
    save: Callable[..., Any], model: PreTrainedModel, save_directory: Any, **options: Any
) -> Any:
    """`save` is transformers' `save_pretrained`, which Trainer and `push_to_hub` call too."""
    attach_quantizer(model)  # only a part of it may have been quantised
    if getattr(model, "_hf_peft_config_loaded", False):
        return save(model, save_directory, **options)
    check_whole(model)
    if options.get("state_dict") is not None:
        _check_own_state(model, options["state_dict"])
    # transformers would leave files of the earlier model that hide the new one's.
    replaces = os.path.isfile(os.path.join(save_directory, CONFIG)) and not options.get("variant")
    is_one_writer = options.get("is_main_process", True) and not (
        torch.distributed.is_available() and torch.distributed.is_initialized()
    )
    if not replaces or not is_one_writer or options.get("push_to_hub"):
        return save(model, save_directory, **options)
    with staged(save_directory, overwrite=True) as staging:
        return save(model, staging, **options)


def _check_own_state(model: PreTrainedModel, given: dict[str, Any]) -> None:
    """transformers ignores the argument once a quantiser has been asked for the tensors."""
    own = model.state_dict()
    for name, tensor in given.items():
        if name not in own or not torch.equal(own[name].to(tensor.device), tensor):
            raise ValueError(
                f"state_dict must be a packed model's own, but {name} differs; "
                "load it into the model, then save that"
            )
