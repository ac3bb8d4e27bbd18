"""transformers' `resize_token_embeddings`, which builds a new head in the old one's dtype."""

import logging
import sys
from collections.abc import Callable
from typing import Any

import torch

from torch_fp4._models.dequantization import packed_modules
from torch_fp4._models.expansion import check_bias_is_plain, float_linear, matrix_of
from torch_fp4._models.selection import has_hooks
from torch_fp4.integrations._dequantizing import expand_to_train
from torch_fp4.integrations._guards.wrapping import wrap
from torch_fp4.nn import Linear
from torch_fp4.nn._embedding import Embedding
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
    def changes(rows: int) -> bool:
        size = rows if new_num_tokens is None else new_num_tokens
        return size != rows or size % (pad_to_multiple_of or 1) != 0

    if isinstance(embedding := model.get_input_embeddings(), Embedding):
        if not changes(embedding.num_embeddings):
            return embedding
        names = [name for name, each in packed_modules(model).items() if each is embedding]
        expand_to_train(model, names, "resize_token_embeddings changes its size")
    head = model.get_output_embeddings()
    if isinstance(head, Linear | Fp8Linear) and changes(head.out_features):
        model.set_output_embeddings(_expanded(head, model.get_input_embeddings().weight.dtype))
        _logger.warning("Expanded the packed output head to float, to resize it")
    return resize(model, new_num_tokens, pad_to_multiple_of, *args, **kwargs)


def _expanded(head: Linear | Fp8Linear, dtype: torch.dtype) -> torch.nn.Linear:
    if has_hooks(head):
        raise ValueError(
            "resize_token_embeddings cannot replace a packed output head that is offloaded, split "
            "or hooked; resize the model before that"
        )
    check_bias_is_plain("resize_token_embeddings", head)
    expanded = float_linear(matrix_of(head).to(dtype), head.bias)
    expanded.weight.requires_grad_()
    return expanded.train(head.training)
