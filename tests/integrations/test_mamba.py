"""Mamba mixers, whose code reads the weights of `out_proj` and `dt_proj`."""

import copy
import sys

import pytest
import torch
from exporters import beside_fp8, export, modelopt
from tiny_models import TOKENS, assert_same_logits, logits, packed_names, rounded_copy, transformers

from torch_fp4 import from_pretrained, quantize_model

SIZES = {"hidden_size": 32, "vocab_size": 80, "chunk_size": 8, "initializer_range": 0.2}


def nemotron():
    attention = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    mamba = {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 1, "ssm_state_size": 8}
    config = transformers.NemotronHConfig(
        **SIZES | attention | mamba, layers_block_type=["mamba", "attention"]
    )
    return transformers.NemotronHForCausalLM(config)


def mamba2():
    mamba = {"num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 8}
    config = transformers.Mamba2Config(**SIZES | mamba, num_hidden_layers=1)
    return transformers.Mamba2ForCausalLM(config)


@pytest.mark.parametrize(
    ("make", "exporter", "format"),
    [
        (nemotron, modelopt, "nvfp4"),
        (nemotron, beside_fp8(modelopt, "tensor", "out_proj"), "fp8_tensor"),
        (mamba2, modelopt, "nvfp4"),
    ],
)
def test_out_proj_stays_packed(make, exporter, format, integration, device, tmp_path, monkeypatch):
    twin = export(make(), tmp_path, exporter, "nvfp4")
    model = type(twin).from_pretrained(tmp_path, device_map=device)
    mixer = model.base_model.layers[0].mixer
    assert mixer.out_proj.format == format
    assert_same_logits(model, twin)

    def gradient(model):
        tokens = TOKENS.to(model.device)
        model.train()(tokens, labels=tokens, use_cache=False).loss.backward()
        return model.get_input_embeddings().weight.grad.cpu()

    def fused_kernel(*args, **kwargs):
        pytest.fail("the kernel would take the codes for a weight")

    expected, home = gradient(twin), sys.modules[type(mixer).__module__]
    monkeypatch.setattr(home, "mamba2_split_conv1d_scan_combined", fused_kernel)
    torch.testing.assert_close(gradient(model), expected, rtol=1e-3, atol=1e-3)

    monkeypatch.undo()
    weights = {name: each for name, each in twin.state_dict().items() if "out_proj" in name}
    model.load_state_dict(weights, strict=False)  # as a model with the layer expanded saved it
    assert type(mixer.out_proj) is torch.nn.Linear
    assert_same_logits(model.eval(), twin.eval())


def jamba():
    attention = {"num_attention_heads": 2, "num_key_value_heads": 2, "attn_layer_offset": 1}
    config = transformers.JambaConfig(
        **SIZES | attention, num_hidden_layers=2, intermediate_size=32, num_experts=2
    )
    return transformers.JambaForCausalLM(config).eval()


def falcon_mamba():
    config = transformers.FalconMambaConfig(**SIZES, num_hidden_layers=1)
    return transformers.FalconMambaForCausalLM(config).eval()


@pytest.mark.parametrize("make", [jamba, falcon_mamba])
def test_a_mixer_whose_dt_proj_is_offloaded(make, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    twin = export(make(), tmp_path, modelopt, "nvfp4", only="in_proj")
    places = {name: "disk" for name, _ in twin.named_children()}
    loaded = from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "offload")
    torch.testing.assert_close(loaded(TOKENS).logits, logits(twin), rtol=1e-3, atol=1e-3)

    model = quantize_model(copy.deepcopy(twin), "nvfp4")
    twin = rounded_copy(twin, packed_names(model), "nvfp4")
    accelerate.cpu_offload(model, "cpu")
    torch.testing.assert_close(model(TOKENS).logits, logits(twin), rtol=1e-3, atol=1e-3)
