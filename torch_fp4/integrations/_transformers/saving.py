"""Writes a model with packed layers into a folder."""

import copy
import os
from pathlib import Path

from safetensors import SafetensorError
from torch.nn import Module
from transformers import PreTrainedModel

from torch_fp4._checkpoints.folder import GENERATION_CONFIG
from torch_fp4._checkpoints.staging import staged
from torch_fp4.integrations._transformers.export import packed_experts, packed_layers
from torch_fp4.integrations._transformers.quantizer import Quantizer, attach_quantizer
from torch_fp4.integrations._transformers.renaming import Renaming

# A shard of a model on a GPU passes through the host's memory whole.
_MAX_SHARD_BYTES = 5 * 10**9


def save_model(model: Module, folder: str | os.PathLike[str], overwrite: bool) -> None:
    checked = _savable(model)
    with staged(folder, overwrite=overwrite) as staging:
        write_model(checked, staging)


def _savable(model: Module) -> PreTrainedModel:
    model = getattr(model, "_orig_mod", model)  # what torch.compile wrapped
    if isinstance(model, Module) and any(hasattr(each, "base_layer") for each in model.modules()):
        raise ValueError(
            "model must have no adapter, as none can be merged into packed weights; "
            "model.save_pretrained saves the adapter alone"
        )
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"model must be a transformers model, got {type(model).__name__}; "
            "for any other, save its state_dict"
        )
    if not isinstance(quantizer := getattr(model, "hf_quantizer", None), Quantizer | None):
        raise ValueError(f"model must have no other quantiser, got {type(quantizer).__name__}")
    if not packed_layers(model) and not packed_experts(model):
        raise ValueError("model must have packed layers, got none; call quantize_model first")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("model must have its weights, got some on the meta device")
    return model


def write_model(model: PreTrainedModel, folder: Path) -> None:
    # Saving changes the config, so it works on a twin that shares only the layers.
    twin = copy.copy(model)
    twin.config = copy.deepcopy(model.config)
    attach_quantizer(twin)
    if model.can_generate():
        # transformers loads settings that it will not save, such as a temperature with no sampling.
        twin.generation_config = type(model.generation_config)()

    # Codes and scales cannot be stacked or reordered as the family's float weights are on disk.
    renaming = Renaming(model)
    converted = (renaming.is_converted_on_saving(f"{name}.weight") for name in packed_layers(model))
    try:
        twin.save_pretrained(
            folder, max_shard_size=_MAX_SHARD_BYTES, save_original_format=not any(converted)
        )
    except SafetensorError as error:
        raise OSError(f"the weights could not be written: {error}") from error
    if model.can_generate():
        model.generation_config.to_json_file(folder / GENERATION_CONFIG, use_diff=True)
