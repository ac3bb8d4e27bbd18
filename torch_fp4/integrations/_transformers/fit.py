"""Whether a checkpoint's tensors fill a model. transformers would fill gaps with random numbers."""

import re
from collections.abc import Collection, Mapping

from torch.nn import Module
from transformers import PreTrainedModel

from torch_fp4._checkpoints.checkpoint import Checkpoint
from torch_fp4._checkpoints.folder import CONFIG
from torch_fp4._checkpoints.stored import Stored
from torch_fp4._models.selection import is_linear
from torch_fp4.integrations._transformers.renaming import Destination
from torch_fp4.nn import Experts

# Speech encoders mask their input with this in training, and published ones often lack it.
_ONLY_FOR_TRAINING = r"(^|\.)masked_spec_embed$"


def module_of(model: Module, tensor_name: str) -> Module | None:
    try:
        return model.get_submodule(tensor_name.rpartition(".")[0])
    except AttributeError:
        return None


def put_placeholder(model: Module, name: str, placeholder: Module) -> list[str]:
    """Returns the names of its tensors."""
    model.set_submodule(name, placeholder)
    # An offloaded tensor stays in place as it is, and the module above may try to initialise it.
    for tensor in placeholder.state_dict(keep_vars=True).values():
        tensor._is_hf_initialized = True
    # Some families draw the random weights of experts from the module above them.
    parent = module_of(model, name)
    if isinstance(placeholder, Experts) and parent and not parent._non_persistent_buffers_set:
        parent._is_hf_initialized = True  # type: ignore[assignment]
    return list(placeholder.state_dict(prefix=f"{name}."))


def is_other_task(model: PreTrainedModel) -> bool:
    """Whether the checkpoint was saved from another class, and so may have another head."""
    saved_as = [bare_name(str(each)) for each in model.config.architectures or ()]
    return bool(saved_as) and bare_name(type(model).__name__) not in saved_as


def bare_name(class_name: str) -> str:
    """transformers may spell a class otherwise than the code that a model first came with."""
    return class_name.replace("_", "").lower()


def check_spare(model: PreTrainedModel, stored: Stored, name: str) -> None:
    """Refuses a weight that has no place in the model, unless the model rightly does without it."""
    spare = model._keys_to_ignore_on_load_unexpected or ()
    if not is_other_task(model) and not any(re.search(pattern, name) for pattern in spare):
        raise ValueError(
            f"{stored} has no place in the {type(model).__name__} that {CONFIG} describes"
        )


def check_plain_tensors(
    model: PreTrainedModel, checkpoint: Checkpoint, destinations: Mapping[str, Destination]
) -> None:
    expected = model.state_dict()
    for stored_name, ((name, *_), pattern) in destinations.items():
        stored = checkpoint.plain[stored_name]
        if pattern is not None or _is_task_head(model, name):
            continue
        if name in expected and expected[name].shape != stored.shape:
            raise ValueError(
                f"{stored} has shape {list(stored.shape)}, "
                f"where {CONFIG} implies {list(expected[name].shape)}"
            )
        # Whole modules that the model lacks, such as a draft head, transformers reports and drops.
        if name not in expected and (owner := module_of(model, name)) and is_linear(owner):
            raise ValueError(f"{stored} has no place in the layer that {CONFIG} describes")


def check_complete(model: PreTrainedModel, checkpoint_name: str, filled: Collection[str]) -> None:
    filled = set(filled)
    ties = model.all_tied_weights_keys
    filled |= {source for target, source in ties.items() if target in filled}
    filled |= {target for target, source in ties.items() if source in filled}
    optional = (*(model._keys_to_ignore_on_load_missing or ()), _ONLY_FOR_TRAINING)
    missing = sorted(
        name
        for name in model.state_dict().keys() - filled
        if not any(re.search(pattern, name) for pattern in optional)
        and not (is_other_task(model) and _is_task_head(model, name))
    )
    if missing:
        others = f" and {len(missing) - 1} more tensors" if len(missing) > 1 else ""
        raise ValueError(
            f"{checkpoint_name} lacks {missing[0]}{others} of a {type(model).__name__}"
        )


def _is_task_head(model: PreTrainedModel, name: str) -> bool:
    """A part that fine-tuning may start afresh. A language model's own head is none."""
    if model.can_generate():
        return False
    is_outside = model.base_model is not model and not name.startswith(
        f"{model.base_model_prefix}."
    )
    return is_outside or "pooler" in name.split(".")
