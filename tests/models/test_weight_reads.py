"""Layers whose weight the model's own code uses stay in float, and no others."""

import copy
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from tiny_models import TOKENS, gpt_oss, llama, packed_names, qwen3_moe, rounded_copy, transformers
from torch import nn

from torch_fp4 import quantize_model
from torch_fp4._formats import NVFP4
from torch_fp4._models.selection import select, why_weight_is_read
from torch_fp4.nn import Linear


class Owner(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(32, 32)
        self.mlp = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
        self.blocks = nn.ModuleList(nn.ModuleDict({"fc": nn.Linear(32, 32)}) for _ in range(2))

    @property
    def dtype(self):
        return self.fc.weight.dtype

    def cast(self, x):
        return x.to(self.fc.weight.dtype)


def multiply(module, x):
    return F.linear(x, module.mlp[1].weight)


def decorated(forward):
    return lambda *arguments: forward(*arguments)


BLOCKS = ["blocks.0.fc", "blocks.1.fc"]
READS = {
    "weight": (lambda self, x: x @ self.fc.weight.T, ["fc"]),
    "method": (lambda self, x: self.cast(x), ["fc"]),
    "property": (lambda self, x: x.to(self.dtype), ["fc"]),
    "helper": (lambda self, x: multiply(self, x), ["mlp.1"]),
    "decorator": (decorated(lambda self, x: x @ self.fc.weight.T), ["fc"]),
    "index": (lambda self, x: x.to(self.mlp[0].weight.dtype), ["mlp.0"]),
    "any_index": (lambda self, x, i=1: x @ self.blocks[i].fc.weight, BLOCKS),
    "loop": (lambda self, x: sum(x @ each.fc.weight for each in self.blocks), ["fc", *BLOCKS]),
    "first": (lambda self, x: x.to(next(self.parameters()).dtype), ["fc"]),
    "first_of_child": (lambda self, x: x.to(next(iter(self.mlp.parameters())).dtype), ["mlp.0"]),
    "first_of_layer": (lambda self, x: x.to(next(self.mlp[1].parameters()).dtype), ["mlp.1"]),
    "device": (lambda self, x: x.to(self.fc.weight.device), []),
    "device_of_first": (lambda self, x: x.to(next(self.parameters()).device), []),
    "bias": (lambda self, x: x + self.fc.bias, []),
}


@pytest.mark.parametrize(("forward", "read"), READS.values(), ids=READS)
def test_each_way_to_read_a_weight(forward, read):
    class Base(Owner):
        pass

    class Model(Base):
        def forward(self, x):
            return self.mlp(self.fc(super().forward(x)))

    Base.forward = forward
    original, x = Model(), torch.randn(3, 32)
    model = quantize_model(copy.deepcopy(original), "nvfp4")
    assert [name for name, each in model.named_modules() if type(each) is nn.Linear] == read
    torch.testing.assert_close(model(x), rounded_copy(original, packed_names(model), "nvfp4")(x))


SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 80}
HEADS = {"num_attention_heads": 2, "intermediate_size": 64}
FAMILIES = {
    "mamba": (SMALL | {"time_step_rank": 16}, "layers.0.mixer.dt_proj"),
    "rwkv": (SMALL | {"rescale_every": 1}, "blocks.1.feed_forward.value"),
    "umt5": (
        {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2, "vocab_size": 80},
        "encoder.block.0.layer.1.DenseReluDense.wo",
    ),
    "siglip_vision_model": (
        SMALL | HEADS | {"image_size": 8, "patch_size": 4},
        "head.attention.out_proj",
    ),
    "nemotron_h": (
        SMALL
        | HEADS
        | {"layers_block_type": ["mamba", "attention"], "num_key_value_heads": 2, "head_dim": 16}
        | {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 1, "ssm_state_size": 8},
        "layers.0.mixer.out_proj",
    ),
    "glm_moe_dsa": (
        SMALL
        | HEADS
        | {"num_key_value_heads": 2, "kv_lora_rank": 16, "q_lora_rank": 16, "v_head_dim": 16}
        | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
        | {"index_head_dim": 16, "index_n_heads": 8, "index_topk": 4},
        "layers.0.self_attn.indexer.weights_proj",
    ),
}


@pytest.mark.parametrize("training", [False, True], ids=["eval", "training"])
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_families_that_read_a_weight(family, training):
    settings, name = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, **settings)
    with torch.device("meta"):
        assert "reads" in why_weight_is_read(transformers.AutoModel.from_config(config), name)
    original = transformers.AutoModel.from_config(config).train(training)
    model = quantize_model(copy.deepcopy(original), "nvfp4")
    assert packed_names(model)
    assert name not in packed_names(model)
    inputs = {"input_ids": TOKENS, "use_cache": False}
    if family == "siglip_vision_model":
        inputs = {"pixel_values": torch.randn(1, 3, 8, 8)}
    elif family == "umt5":
        inputs["decoder_input_ids"] = TOKENS
    results = []
    for each in (model, rounded_copy(original, packed_names(model), "nvfp4")):
        torch.manual_seed(0)
        results.append(each(**inputs)[0])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("make", "count"), [(llama, 14), (qwen3_moe, 10), (gpt_oss, 10)])
def test_an_ordinary_model_keeps_only_its_head_and_needs_no_data(make, count):
    with torch.device("meta"):
        selection = select(make(), NVFP4, [])
    assert (len(selection.chosen), list(selection.reasons)) == (count, ["lm_head"])


@pytest.mark.parametrize("listing", ["_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"])
def test_what_a_model_keeps_in_float32(listing, caplog):
    inner = Owner()
    setattr(inner, listing, ["mlp", "1.fc.weight", "f"])
    model = quantize_model(nn.ModuleDict({"inner": inner, "mlp": nn.Linear(32, 32)}), "nvfp4")
    assert packed_names(model) == ["inner.fc", "inner.blocks.0.fc", "mlp"]
    assert "lists it in _keep_in_fp32_modules): inner.mlp.0, inner.mlp.1," in caplog.text


def test_the_head_is_read_once_trl_is_imported(monkeypatch):
    model = llama()
    assert why_weight_is_read(model, "lm_head") is None
    monkeypatch.setitem(sys.modules, "trl", types.ModuleType("trl"))
    assert "TRL" in why_weight_is_read(model, "lm_head")
    assert why_weight_is_read(model, "model.layers.0.mlp.up_proj") is None


def test_x_that_was_cast_to_the_dtype_of_the_codes():
    layer = Linear(32, 8, format="nvfp4")
    with pytest.raises(ValueError, match="casts it to the dtype of this packed layer's weight"):
        layer(torch.randn(32).to(layer.weight.dtype))
