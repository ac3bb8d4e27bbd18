"""transformers' `resize_token_embeddings`, which builds a new head in the old one's dtype."""

import logging
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Parameter

from torch_fp4._models.selection import has_hooks
from torch_fp4.integrations._guards.wrapping import wrap
from torch_fp4.nn import Linear
from torch_fp4.nn._fp8_linear import Fp8Linear

_logger = logging.getLogger("torch_fp4")


def guard_resizing() -> None:
    if base := getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None):
        wrap(base, "resize_token_embeddings", _resize)


def _resize(
    resize: Callable[..., Any],
    model: Any,
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    head = model.get_output_embeddings()
    if isinstance(head, Linear | Fp8Linear):
        size = head.out_features if new_num_tokens is None else new_num_tokens
        if size != head.out_features or size % (pad_to_multiple_of or 1):
            model.set_output_embeddings(_expanded(head, model.get_input_embeddings().weight.dtype))
            _logger.warning("Expanded the packed output head to float, to resize it")
    return resize(model, new_num_tokens, pad_to_multiple_of, *args, **kwargs)


def _expanded(head: Linear | Fp8Linear, dtype: torch.dtype) -> torch.nn.Linear:
    if has_hooks(head):
        raise ValueError(
            "resize_token_embeddings cannot replace a packed output head that is offloaded, split "
            "or hooked; resize the model before that"
        )
    if isinstance(head, Fp8Linear):
        values = head.fp8_weight().dequantize().to(dtype)
    else:
        values = (head._quantized().dequantize() * getattr(head, "pre_quant_scale", 1)).to(dtype)
    expanded = torch.nn.Linear(head.in_features, head.out_features, bias=False, device="meta")
    expanded.weight, expanded.bias = Parameter(values), head.bias
    return expanded.train(head.training)
