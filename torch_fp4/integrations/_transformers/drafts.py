"""A checkpoint's draft layers, for multi-token prediction, which transformers never builds."""

import re

from transformers import PreTrainedModel

from torch_fp4._checkpoints.checkpoint import Checkpoint
from torch_fp4.integrations._transformers.renaming import Renaming

DRAFT_COUNTS = (
    "num_nextn_predict_layers",
    "mtp_num_hidden_layers",
    "num_mtp_layers",
    "num_mtp_modules",
)
_BLOCK = re.compile(r"(?:^|\.)(?:mtp|layers\.(\d{1,9}))\.")


def draft_layers_in(checkpoint: Checkpoint, model: PreTrainedModel) -> list[str]:
    """They have a name of their own, or are numbered on from the last of the model's layers."""
    config = model.config.get_text_config()
    first = getattr(config, "num_hidden_layers", None)
    counts = (getattr(config, key, None) for key in DRAFT_COUNTS)
    count = max((each for each in counts if isinstance(each, int)), default=0)
    numbers = range(first, first + count) if isinstance(first, int) else ()
    modules, renaming = dict(model.named_modules(remove_duplicate=False)), Renaming(model)

    def is_draft(name: str) -> bool:
        match = _BLOCK.search(name)
        if not match or (match[1] and int(match[1]) not in numbers):
            return False
        # A vision tower may have a layer of that number.
        built = _BLOCK.search(renaming.renamed(f"{name}.weight"))
        return not built or built.string[: built.end() - 1] not in modules

    return list(filter(is_draft, checkpoint.layers))
