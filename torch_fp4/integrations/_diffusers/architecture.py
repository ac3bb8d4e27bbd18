"""Builds the model that a config describes, with no memory behind it."""

from typing import Any

import torch
from torch import Tensor

# Tables such as rotary frequencies are computed from the config alone, so no file bounds them.
_MAX_TABLE_ELEMENTS = 2**27


def blank_model(cls: Any, config: dict[str, Any], where: str) -> torch.nn.Module | None:
    """None for a class that cannot be built on the meta device."""
    try:
        with torch.device("meta"):
            model: torch.nn.Module = cls.from_config(config)
    except Exception as error:
        if "meta" in str(error).lower():
            return None
        raise ValueError(f"{where} describes no {cls.__name__}: {error!r}") from error
    stored = {id(each) for each in model.state_dict(keep_vars=True).values()}
    held = (*model.buffers(), *(each for part in model.modules() for each in vars(part).values()))
    size = sum(each.numel() for each in held if isinstance(each, Tensor) and id(each) not in stored)
    if size > _MAX_TABLE_ELEMENTS:
        raise ValueError(
            f"{where} implies tables of {size} elements, over the limit of {_MAX_TABLE_ELEMENTS}"
        )
    return model
