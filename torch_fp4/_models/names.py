"""Modules' and tensors' names, without what other libraries' wrappers add to them."""

import re

_TORCHS_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")
_PEFTS_WRAPPERS = ("base_layer", "original_module")


def unwrapped(name: str) -> str:
    """A name without the wrappers of torch.compile and of activation checkpointing."""
    return _without(_TORCHS_WRAPPERS, name)


def bare(name: str) -> str:
    """A name without those wrappers, and without PEFT's at any depth."""
    return _without(_TORCHS_WRAPPERS + _PEFTS_WRAPPERS, name)


def outside_adapter(name: str) -> str:
    """The name that a layer had before PEFT wrapped it."""
    return re.sub(r"(\.base_layer)+$", "", name)


def _without(wrappers: tuple[str, ...], name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in wrappers)
