"""`resize_token_embeddings` on a model whose output head is packed."""

import copy

import pytest
import torch
from tiny_models import assert_same_logits, llama, packed_names, rounded_copy
from vocabulary import assert_equal

from torch_fp4 import quantize_model
from torch_fp4.nn import Linear


def packed_and_twin():
    original = llama()
    packed = quantize_model(copy.deepcopy(original), "nvfp4")
    packed.lm_head = Linear.from_float(packed.lm_head, "nvfp4")
    return packed, rounded_copy(original, packed_names(packed), "nvfp4")


@pytest.mark.parametrize("arguments", [(96,), (64,), (None, 64), (80,), ()])
def test_resizing_gives_the_twins_logits(arguments, caplog):
    packed, twin = packed_and_twin()
    for model in (packed, twin):
        torch.manual_seed(0)
        model.resize_token_embeddings(*arguments, mean_resizing=False)
    assert_same_logits(packed, twin)
    is_resized = twin.config.vocab_size != 80
    assert ("Expanded the packed output head" in caplog.text) == is_resized
    assert isinstance(packed.lm_head, Linear) != is_resized


def test_a_hooked_head_is_refused_before_anything_changes():
    packed, _ = packed_and_twin()
    packed.lm_head.register_forward_hook(lambda *_: None)
    before = copy.deepcopy(packed.state_dict())
    with pytest.raises(ValueError, match="cannot replace a packed output head"):
        packed.resize_token_embeddings(96)
    assert_equal(packed.state_dict(), before)
