"""ModelOpt's AWQ checkpoints, whose layers scale each column of x."""

import json
import re

import pytest
import torch
from exporters import awq, beside_fp8, export, relabel
from safetensors.torch import load_file
from tiny_models import (
    assert_same_logits,
    assert_same_tokens_once_prepared,
    edit_tensors,
    llama,
    loaded_saved_and_loaded,
    transformers,
)

import torch_fp4

UP = "model.layers.0.mlp.up_proj"


@pytest.fixture
def twin(tmp_path):
    layers = re.compile(r".*(head|proj)\.weight")
    twin = export(llama(), tmp_path, awq, "nvfp4", layers=layers)
    settings = {"quant_algo": "NVFP4_AWQ", "has_zero_point": False, "pre_quant_scale": True}
    relabel(tmp_path, settings)
    return twin


def test_the_scale_is_never_left_out(twin, load, device, tmp_path, monkeypatch):
    model = load(tmp_path, device_map=device)
    assert model.get_submodule(UP).format == "nvfp4"
    assert_same_logits(model, twin)
    model.load_state_dict(model.state_dict())
    assert_same_logits(torch_fp4.fuse_projections(model), twin)
    assert_same_tokens_once_prepared(model, twin, monkeypatch)
    for each in (model, twin):
        each.resize_token_embeddings(72)
    assert_same_logits(model, twin)
    assert model.half().get_submodule(UP).pre_quant_scale.dtype == torch.float32


def test_an_expanded_layer_takes_the_scale_in(load, tmp_path):
    config = transformers.MambaConfig(
        hidden_size=64, num_hidden_layers=1, vocab_size=80, time_step_rank=16
    )
    twin = export(transformers.MambaForCausalLM(config), tmp_path, awq, "nvfp4")
    model = load(tmp_path)
    name = "backbone.layers.0.mixer.dt_proj.weight"
    torch.testing.assert_close(model.get_parameter(name), twin.get_parameter(name))
    assert_same_logits(model, twin)


def test_dequantising_takes_the_scale_in(twin, load, tmp_path):
    assert_same_logits(load(tmp_path).dequantize(), twin)


@pytest.mark.parametrize(
    ("exporter", "algorithm"),
    [(awq, "NVFP4_AWQ"), (beside_fp8(awq, "block"), "MIXED_PRECISION")],
)
def test_saving_and_resuming(exporter, algorithm, integration, device, tmp_path):
    twin = export(llama(hidden_size=160, mlp_bias=True), tmp_path / "first", exporter, "nvfp4")
    _, again, saved = loaded_saved_and_loaded(tmp_path, twin, device)
    settings = json.loads((tmp_path / "again/config.json").read_text())["quantization_config"]
    assert (settings["quant_method"], settings["quant_algo"]) == ("modelopt", algorithm)
    first = load_file(tmp_path / "first/model.safetensors")
    torch.testing.assert_close(saved, first, rtol=0, atol=0, check_dtype=False)

    again.get_submodule(UP).pre_quant_scale.fill_(1)
    again.get_submodule(UP).weight_global_scale.fill_(1)
    again.load_state_dict(saved)
    assert_same_logits(again, twin)
    saved[f"{UP}.weight"] = torch_fp4.layouts.swap_nibbles(saved[f"{UP}.weight"])
    with pytest.raises(ValueError, match="is in ModelOpt's form, and is not the model's own"):
        again.load_state_dict(saved)


@pytest.mark.parametrize(
    ("scale", "words"), [(torch.ones(1), r"floats \[64\]"), (torch.zeros(64), "positive")]
)
def test_a_wrong_scale(scale, words, twin, load, tmp_path):
    edit_tensors(tmp_path, lambda tensors: tensors.update({f"{UP}.pre_quant_scale": scale}))
    with pytest.raises(ValueError, match=rf"{UP}\.pre_quant_scale in .* must be {words}"):
        load(tmp_path)
