"""Checkpoints with FP8 layers beside FP4 ones, and FP8 checkpoints as a source to quantise."""

import json
import re

import pytest
import torch
from exporters import beside_fp8, compressed_tensors, export, fp8, modelopt, quark
from safetensors.torch import load_file
from tiny_models import (
    TOKENS,
    assert_same_logits,
    assert_same_tokens_once_prepared,
    edit_tensors,
    llama,
    logits,
    qwen3_moe,
)

from torch_fp4 import from_pretrained, quantize_model, save_pretrained

Q_PROJ = "model.layers.0.self_attn.q_proj"
WIDE = {"hidden_size": 160, "num_hidden_layers": 1, "attention_bias": True}


@pytest.fixture
def twin(tmp_path):
    return export(llama(), tmp_path, beside_fp8(modelopt, "channel"), "nvfp4")


@pytest.mark.parametrize(
    ("exporter", "format"),
    [
        (beside_fp8(modelopt, "tensor"), "fp8_tensor"),
        (beside_fp8(compressed_tensors, "channel"), "fp8_channel"),
        (beside_fp8(quark, "block", scale_name="weight_scale_inv"), "fp8_block"),
        (beside_fp8(modelopt, "e8m0 block", scale_name="scale"), "fp8_block"),
        (beside_fp8(compressed_tensors, "mx"), "mxfp8"),
    ],
)
def test_loading_saving_and_resuming(exporter, format, load, device, tmp_path):
    twin = export(llama(**WIDE), tmp_path / "first", exporter, "mxfp4")
    model = load(tmp_path / "first", device_map=device)
    layer = model.get_submodule(Q_PROJ)
    assert (layer.format, layer.weight.nbytes) == (format, 160 * 160)
    assert_same_logits(model, twin)

    save_pretrained(model, tmp_path / "again")
    again = load(tmp_path / "again", device_map=device)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    again.get_submodule(Q_PROJ).reset_parameters()
    again.load_state_dict(load_file(tmp_path / "again/model.safetensors"))
    assert torch.equal(logits(again), logits(model))
    halved = load(tmp_path / "again", dtype=torch.bfloat16).get_submodule(Q_PROJ)
    assert torch.equal(halved.weight_scale, layer.weight_scale.cpu())


@pytest.mark.parametrize("scaling", ["tensor", "channel", "block", "mx"])
def test_compressed_tensors_reads_what_we_save(scaling, tmp_path):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor

    source = llama(**WIDE | {"hidden_size": 256})
    twin = export(source, tmp_path / "first", beside_fp8(modelopt, scaling), "nvfp4")
    save_pretrained(from_pretrained(tmp_path / "first"), tmp_path / "again")
    settings = json.loads((tmp_path / "again/config.json").read_text())["quantization_config"]
    groups = library.QuantizationConfig.model_validate(settings).config_groups.values()
    (scheme,) = (each for each in groups if Q_PROJ in each.targets)
    saved = load_file(tmp_path / "again/model.safetensors")
    state = {name: saved[f"{Q_PROJ}.{name}"] for name in ("weight", "weight_scale")}
    weight = BaseCompressor.get_value_from_registry(scheme.format).decompress(state, scheme)
    torch.testing.assert_close(weight["weight"].float(), twin.get_submodule(Q_PROJ).weight)


def test_offloading(twin, load, tmp_path):
    pytest.importorskip("accelerate")
    rest = ("model.embed_tokens", "model.layers.1", "model.norm", "model.rotary_emb", "lm_head")
    places = {"model.layers.0": "disk"} | dict.fromkeys(rest, "cpu")
    model = load(tmp_path, device_map=places, offload_folder=tmp_path / "offload")
    assert model.get_submodule(Q_PROJ).weight.is_meta
    assert_same_logits(model, twin)


def test_fusing_quantising_and_generating(twin, device, tmp_path, monkeypatch):
    model = quantize_model(from_pretrained(tmp_path, device=device), "nvfp4")
    assert_same_tokens_once_prepared(model, twin, monkeypatch)


def test_resizing_an_fp8_head(tmp_path):
    mixed, layers = beside_fp8(modelopt, "tensor", "lm_head"), re.compile(r".*(head|proj)\.weight")
    twin = export(llama(), tmp_path, mixed, "nvfp4", layers=layers)
    model = from_pretrained(tmp_path)
    assert model.lm_head.format == "fp8_tensor"
    for each in (model, twin):
        each.resize_token_embeddings(72)
    assert_same_logits(model, twin)


def test_lora(twin, tmp_path):
    peft = pytest.importorskip("peft")

    def adapted(model, **options):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **options)
        return peft.get_peft_model(model, config)

    models = adapted(from_pretrained(tmp_path)), adapted(twin)
    for each in models:
        each(TOKENS, labels=TOKENS).loss.backward()
    ours, theirs = ([p.grad for p in each.parameters() if p.requires_grad] for each in models)
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
    assert_same_logits(*(adapted(each.unload(), use_dora=True) for each in models))


@pytest.mark.parametrize(
    ("name", "tensor", "words"),
    [
        ("weight", torch.full((64, 64), torch.nan).to(torch.float8_e4m3fn), "has a NaN"),
        ("weight_scale", torch.tensor(torch.inf), "must be finite and not negative"),
        ("weight_scale", torch.ones(1, 64), "must hold a float for the whole"),
        ("weight_scale", torch.full((64, 2), 255).byte(), "NaN block scale"),
        ("weight_scale_inv", torch.ones(1), "no part of a plain fp8_channel layer"),
        ("weight_zero_point", torch.ones(1), "no part of a plain fp8_channel layer"),
    ],
)
def test_wrong_tensor(name, tensor, words, twin, load, tmp_path):
    edit_tensors(tmp_path, lambda tensors: tensors.update({f"{Q_PROJ}.{name}": tensor}))
    with pytest.raises(ValueError, match=rf"{Q_PROJ}\.{name} in .*{words}"):
        load(tmp_path)


@pytest.mark.parametrize("skip", [(), ("layers.0",)])
def test_quantising_an_fp8_checkpoint(skip, load, integration, cli, tmp_path):
    from torch_fp4.integrations.transformers import Fp4Config

    folder, options = tmp_path / "fp8", {"scale_name": "weight_scale_inv"}
    twin = export(qwen3_moe(**WIDE | {"num_hidden_layers": 2}), folder, fp8, "block", **options)
    expected = quantize_model(twin, "nvfp4", skip=skip)
    model = load(folder, quantization_config=Fp4Config(skip=skip))
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert cli("quantize fp8 out --device cpu", *(f"--skip={each}" for each in skip))[0] == 0
    assert_same_logits(load(tmp_path / "out"), expected)
    with pytest.raises(ValueError, match="has FP8 layers and no FP4 ones"):
        from_pretrained(folder)
