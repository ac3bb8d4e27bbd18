"""`prepare_for_generation`. It imports transformers only when it is called."""

from typing import TypeVar

import torch

_Model = TypeVar("_Model", bound=torch.nn.Module)


def prepare_for_generation(model: _Model) -> _Model:
    """Make a transformers model's own `generate` fast, in place, and return the model.

    This is for inference: it calls `fuse_projections`. On a GPU, `generate` then replays each
    decoding step as a CUDA graph. A model or a call that this does not cover gets the usual
    `generate`, and the reason is logged once.
    """
    from torch_fp4.integrations._transformers import generation

    generation.prepare(model)
    return model
