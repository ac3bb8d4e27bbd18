"""Adapters on a small packed model, and on its float twin."""

import copy

import pytest
import torch
from tiny_models import packed_names, rounded_copy

from torch_fp4 import dequantize_model, quantize_model

peft = pytest.importorskip("peft")

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
SEVEN = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]
EXPERTS = {
    "target_modules": [],
    "target_parameters": ["experts.gate_up_proj", "experts.up_proj", "experts.down_proj"],
}


def packed_and_twin(original, format="nvfp4", **options):
    packed = quantize_model(copy.deepcopy(original), format, **options)
    return packed, rounded_copy(original, packed_names(packed), format)


def trained(base, config, size=0.05):
    """The same random adapter on any model whose layers have the same names."""
    torch.manual_seed(1)
    model = peft.get_peft_model(base, copy.deepcopy(config)).eval()
    for _, parameter in sorted(model.named_parameters()):
        if parameter.requires_grad:
            parameter.data += size * torch.randn(parameter.shape).to(parameter)
    return model


def share_kept(before, wanted, actual):
    """How far `actual` has gone from `before`, along the way to `wanted`."""
    way, gone = ((each - before).detach().double().flatten() for each in (wanted, actual))
    return float(gone @ way / (way @ way))


def weights_of(model):
    """All the values of a float model, or of its dequantised copy."""
    state = dequantize_model(copy.deepcopy(model)).state_dict()
    return torch.cat([state[name].flatten().cpu() for name in sorted(state)])
