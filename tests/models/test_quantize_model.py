"""`quantize_model`: which layers it swaps, and what it says of the others."""

import copy

import pytest
import tiny_models
import torch
from tiny_models import assert_same_logits, llama, packed_names, rounded_copy, transformers
from torch import nn
from vocabulary import assert_equal, each_format

from torch_fp4 import quantize_model


@each_format
@pytest.mark.parametrize(("make", "count"), [(llama, 14), (tiny_models.gpt2, 8)])
def test_language_models(format, make, count, device, caplog):
    original = make()
    model = copy.deepcopy(original).to(device)
    assert quantize_model(model, format) is model
    assert len(packed_names(model)) == count
    assert dict(model.named_modules()).keys() == dict(original.named_modules()).keys()
    assert not any(module.training for module in model.modules())
    assert caplog.messages == ["Not quantised (the output head): lm_head"]
    assert_same_logits(model, rounded_copy(original, packed_names(model), format))


def test_rule_and_quantize_x():
    original = llama()
    model = quantize_model(copy.deepcopy(original), "mxfp4", rule="floor")
    assert_same_logits(model, rounded_copy(original, packed_names(model), "mxfp4", "floor"))
    assert not model.model.layers[0].mlp.up_proj.quantize_x
    assert quantize_model(original, "mxfp4", quantize_x=True).model.layers[0].mlp.up_proj.quantize_x


@pytest.mark.parametrize(
    ("skip", "left"),
    [
        ("1", ["1.up", "1.down"]),
        ("up", ["0.up", "1.up", "10.up"]),
        (["1*.down", "0.up"], ["0.up", "1.down", "10.down"]),
    ],
)
def test_skip(skip, left, caplog):
    def block():
        return nn.ModuleDict({"up": nn.Linear(32, 32), "down": nn.Linear(32, 32)})

    model = quantize_model(
        nn.ModuleDict({n: block() for n in ("0", "1", "10")}), "nvfp4", skip=skip
    )
    assert [name for name, each in model.named_modules() if type(each) is nn.Linear] == left
    assert caplog.messages == [f"Not quantised (named in skip): {', '.join(left)}"]


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_says_what_it_left_and_why(caplog):
    names = ("plain", "tied", "hooked", "router")
    model = nn.ModuleDict({name: nn.Linear(32, 8) for name in names})
    model.alias = model.plain
    model.embedding = nn.Embedding(8, 32)
    model.tied.weight = model.embedding.weight
    model.hooked.register_forward_hook(lambda *_: None)
    model.ragged = nn.Linear(48, 8)
    model.precise = nn.Linear(32, 8, dtype=torch.float64)
    model.special = Doubling(32, 8)
    model.mlp = nn.ModuleDict({"gate": nn.Linear(32, 64), "up": nn.Linear(32, 64)})
    quantize_model(model, "mxfp4")
    assert packed_names(model) == ["plain", "mlp.gate", "mlp.up"]
    assert model.alias is model.plain
    assert caplog.messages == [
        "Not quantised (its weight is tied to another module's): tied",
        "Not quantised (it has hooks): hooked",
        "Not quantised (a router): router",
        "Not quantised (in_features is not a multiple of 32): ragged",
        "Not quantised (its weight is float64): precise",
        "Not quantised (Doubling has its own forward): special",
    ]
    quantize_model(model, "mxfp4")
    assert "Not quantised (already packed): plain, mlp.gate, mlp.up" in caplog.messages
    assert caplog.messages[-1] == "No layer of the model was quantised"


@torch.no_grad()
def test_torchs_own_transformer(caplog):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    original, x = nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 5, 32)
    model = quantize_model(copy.deepcopy(original), "nvfp4")
    assert packed_names(model) == ["layers.0.linear1", "layers.0.linear2"]
    assert (
        "(MultiheadAttention reads its weight directly): layers.0.self_attn.out_proj" in caplog.text
    )
    expected = rounded_copy(original, packed_names(model), "nvfp4")(x)
    actual = model(x, src_key_padding_mask=torch.zeros(2, 5, dtype=torch.bool))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_t5_which_casts_x_to_a_weights_dtype():
    config = transformers.T5Config(d_model=32, d_kv=8, d_ff=64, num_layers=1, vocab_size=80)
    original = transformers.T5EncoderModel(config).eval()
    model = quantize_model(copy.deepcopy(original), "nvfp4")
    assert [name.rpartition(".")[2] for name in packed_names(model)] == ["q", "k", "v", "o", "wi"]
    expected = rounded_copy(original, packed_names(model), "nvfp4")(tiny_models.TOKENS)
    torch.testing.assert_close(model(tiny_models.TOKENS)[0], expected[0], rtol=1e-4, atol=1e-4)


def test_shared_global_scales():
    original = llama()
    model = quantize_model(copy.deepcopy(original), "nvfp4", rule="max")
    for group in (["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"], ["o_proj"]):
        names = [name for name in packed_names(model)[:7] if name.rpartition(".")[2] in group]
        weights = [original.get_submodule(name).weight for name in names]
        for layer, weight in zip(map(model.get_submodule, names), weights, strict=True):
            assert_equal(layer.weight_global_scale, torch.cat(weights).abs().max() / 2688)
            codes, _ = torch.ops.fp4.quantize(weight, "nvfp4", layer.weight_global_scale)
            assert_equal(layer.weight, codes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rule": "even"}, "rule must be 'max' or 'search' for nvfp4, got 'even'"),
        ({"skip": "donw_proj"}, "'donw_proj' matches none"),
        ({}, r"1\.weight must be finite"),
    ],
)
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
def test_a_refusal_changes_nothing(options, message, bad):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    model[1].weight.data[3, 4] = bad
    with pytest.raises(ValueError, match=message):
        quantize_model(model, "nvfp4", **options)
    assert packed_names(model) == []


def test_a_bare_layer_is_refused():
    with pytest.raises(ValueError, match=r"use nn\.Linear\.from_float"):
        quantize_model(nn.Linear(32, 32), "nvfp4")


def test_needs_only_torch(fresh_python):
    program = """
        import sys
        for name in ("transformers", "safetensors", "huggingface_hub", "gguf", "tqdm"):
            sys.modules[name] = None
        import torch, torch_fp4

        model = torch_fp4.quantize_model(torch.nn.Sequential(torch.nn.Linear(32, 8)), "mxfp4")
        print(model[0].format)
        for load in (torch_fp4.from_pretrained, torch_fp4.load_gguf):
            try:
                load(".")
            except ImportError as error:
                print(str(error).split()[-1])
    """
    assert fresh_python(program).split() == ["mxfp4", "'torch_fp4[models]'", "'torch_fp4[gguf]'"]
