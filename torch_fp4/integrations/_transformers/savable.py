"""Before a model's first file is written, makes sure that the folder will load again."""

import logging
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from torch_fp4._checkpoints.checkpoint import Checkpoint
from torch_fp4._checkpoints.exporters import convention_of
from torch_fp4._checkpoints.folder import CONFIG, SINGLE_FILE
from torch_fp4._checkpoints.stored import Stored
from torch_fp4._private_names.transformers import revert_weight_conversion
from torch_fp4.integrations._transformers.architecture import blank_model
from torch_fp4.integrations._transformers.config import Request
from torch_fp4.integrations._transformers.drafts import DRAFT_COUNTS
from torch_fp4.integrations._transformers.plan import plan_loading

_logger = logging.getLogger("torch_fp4")


def check_whole(model: torch.nn.Module) -> None:
    if any(hasattr(each, "base_layer") for each in model.modules()):
        raise ValueError(
            "model must have no adapter; merge it with torch_fp4.merge_adapter, "
            "or save it alone with the PEFT model's save_pretrained"
        )
    if any(hasattr(each, "device_mesh") for each in model.parameters()):
        raise ValueError(
            "model must be whole to be saved, got one that is split across ranks; save its "
            "state with torch.distributed.checkpoint, or gather that into a whole model"
        )
    if any(each.is_meta for each in (*model.parameters(), *model.buffers())):
        raise ValueError(
            "model must have its weights, got some offloaded or on the meta device; "
            "load it with no offloading to save it"
        )


def drop_draft_layers(model: PreTrainedModel) -> None:
    """transformers builds no layers for multi-token prediction, so it has none to save."""
    if any(re.search(r"\b(mtp|nextn)", name) for name, _ in model.named_modules()):
        return
    for config in (model.config, model.config.get_text_config()):
        for key in DRAFT_COUNTS:
            if getattr(config, key, None):
                setattr(config, key, 0)
                _logger.warning("The draft layers are not saved, so the config has %s = 0", key)


def choose_names(model: PreTrainedModel, tensors: dict[str, Tensor], settings: Any) -> None:
    """Keeps the names of the family's checkpoints if those load, and otherwise takes the model's.

    Codes and scales cannot be stacked or reordered as some families' float weights are on disk,
    and some of transformers' renamings do not reverse.
    """
    headers = {name: torch.empty_like(tensor, device="meta") for name, tensor in tensors.items()}
    try:
        _check_loads(model, revert_weight_conversion(model, dict(headers)), settings)
    except (ValueError, RuntimeError):
        try:
            _check_loads(model, headers, settings)
        except ValueError as error:
            raise ValueError(f"model was not saved, as it would not load again: {error}") from None
        model._weight_conversions = []  # type: ignore[assignment]
        _logger.warning(
            "%s is saved under its modules' own names, which other engines may not know",
            type(model).__name__,
        )


def _check_loads(model: PreTrainedModel, headers: dict[str, Tensor], settings: Any) -> None:
    try:
        blank = blank_model(type(model), model.config)
    except TypeError:
        return  # the class takes arguments that only its user knows
    blank.config.architectures = None
    stored = {name: Stored.of(name, Path(SINGLE_FILE), each) for name, each in headers.items()}
    checkpoint = Checkpoint.of("the checkpoint", stored, convention_of(settings, CONFIG))
    plan_loading(blank, checkpoint, Request())
