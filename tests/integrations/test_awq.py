"""ModelOpt's AWQ checkpoints, whose layers scale each column of x."""

import re

import pytest
import torch
from exporters import awq, export, relabel
from tiny_models import (
    assert_same_logits,
    assert_same_tokens_once_prepared,
    edit_tensors,
    llama,
    qwen3_moe,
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


def test_saving_is_refused(twin, tmp_path):
    with pytest.raises(ValueError, match="cannot store AWQ's pre_quant_scale"):
        torch_fp4.save_pretrained(torch_fp4.from_pretrained(tmp_path), tmp_path / "again")
    assert not (tmp_path / "again").exists()


@pytest.mark.parametrize(
    ("scale", "words"), [(torch.ones(1), r"floats \[64\]"), (torch.zeros(64), "positive")]
)
def test_a_wrong_scale(scale, words, twin, load, tmp_path):
    edit_tensors(tmp_path, lambda tensors: tensors.update({f"{UP}.pre_quant_scale": scale}))
    with pytest.raises(ValueError, match=rf"{UP}\.pre_quant_scale in .* must be {words}"):
        load(tmp_path)


def test_experts_are_refused(load, tmp_path):
    export(qwen3_moe(), tmp_path, awq, "nvfp4")
    with pytest.raises(ValueError, match=r"pre_quant_scale in .* experts cannot take"):
        load(tmp_path)
