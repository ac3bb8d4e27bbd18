"""Mamba-2 mixers, whose `out_proj` stays packed although a kernel for training would read it."""

import sys

import pytest
import torch
from exporters import beside_fp8, export, modelopt
from tiny_models import TOKENS, assert_same_logits, transformers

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
