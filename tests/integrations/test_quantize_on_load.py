"""`Fp4Config`: a float checkpoint is quantised as it loads, to the bytes of `quantize_model`."""

import pytest
import torch
from tiny_models import (
    SIZES,
    assert_same_logits,
    edit_tensors,
    gpt2,
    gpt_oss,
    llama,
    llava,
    mixtral,
    packed_names,
    qwen3_moe,
    transformers,
)

from torch_fp4 import from_pretrained, quantize_model, save_pretrained


def nomic_bert():
    """Its checkpoints have one weight for q, k and v, which transformers splits."""
    sizes = {key: SIZES[key] for key in ("hidden_size", "num_attention_heads", "vocab_size")}
    return transformers.NomicBertModel(transformers.NomicBertConfig(num_hidden_layers=1, **sizes))


def assert_same_bytes(kind, folder, integration, options, **loading):
    config = integration.Fp4Config(**options)
    actual = kind.from_pretrained(folder, quantization_config=config, **loading)
    expected = kind.from_pretrained(folder, **loading)
    quantize_model(expected, **{"format": "nvfp4"} | options)
    assert packed_names(actual)
    assert repr(actual) == repr(expected)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    trainable = (
        [name for name, each in model.named_parameters() if each.requires_grad]
        for model in (actual, expected)
    )
    assert next(trainable) == next(trainable)
    return actual, expected


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"format": "mxfp4", "rule": "floor", "quantize_x": True},
        {"share_global_scales": False, "rule": None},
        {"skip": "0"},
    ],
    ids=str,
)
@pytest.mark.parametrize("make", [llama, qwen3_moe, mixtral, gpt_oss, gpt2])
def test_the_bytes_are_quantize_models(make, options, integration, device, tmp_path):
    make().save_pretrained(tmp_path / "float", max_shard_size=50_000)
    kind, loading = transformers.AutoModelForCausalLM, {"device_map": device, "dtype": "bfloat16"}
    actual, expected = assert_same_bytes(kind, tmp_path / "float", integration, options, **loading)
    assert_same_logits(actual, expected)
    save_pretrained(actual, tmp_path / "packed")
    assert packed_names(from_pretrained(tmp_path / "packed")) == packed_names(expected)


@pytest.mark.parametrize(
    "options", [{}, {"skip": "k_proj"}, {"share_global_scales": False}], ids=str
)
@pytest.mark.parametrize("make", [nomic_bert, llava])
def test_weights_that_transformers_renames_or_splits(make, options, integration, tmp_path):
    (original := make()).save_pretrained(tmp_path)
    assert_same_bytes(type(original), tmp_path, integration, options)


def test_offload(load, integration, tmp_path):
    (original := qwen3_moe()).save_pretrained(tmp_path / "float")
    model = load(
        tmp_path / "float",
        quantization_config=integration.Fp4Config(),
        device_map="auto",
        max_memory={"cpu": 75_000},
        offload_folder=tmp_path / "offload",
    )
    assert set(model.hf_device_map.values()) == {"cpu", "disk"}
    assert_same_logits(model, quantize_model(original, "nvfp4"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t, name: t[name].fill_(torch.nan), r"experts\.down_proj must be finite"),
        (lambda t, name: t.pop(name), r"experts\.down_proj has shape \[3, 64, 32\] in .* implies"),
        (
            lambda t, _: t.pop("model.layers.1.self_attn.o_proj.weight"),
            r"lacks .*1.*o_proj\.weight",
        ),
        (lambda t, name: t.update({name: t[name].char()}), "I8 .* a quantised layer"),
    ],
)
def test_refusals(damage, message, load, integration, tmp_path):
    qwen3_moe().save_pretrained(tmp_path)
    name = "model.layers.1.mlp.experts.2.down_proj.weight"
    edit_tensors(tmp_path, lambda tensors: damage(tensors, name))
    with pytest.raises(ValueError, match=message):
        load(tmp_path, quantization_config=integration.Fp4Config())


def test_the_config(integration):
    config = integration.Fp4Config("mxfp4", skip="mlp")
    assert transformers.quantizers.AutoQuantizationConfig.from_dict(config.to_dict()) == config
    assert config != integration.Fp4Config("mxfp4")
    assert '"format": "mxfp4"' in repr(config)
    with pytest.raises(ValueError, match="rule must be 'max' or 'search' for nvfp4"):
        integration.Fp4Config(rule="even")


def test_a_speech_encoder_may_lack_what_masks_its_input_in_training(integration, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    convolution = {"conv_dim": [32], "conv_stride": [5], "conv_kernel": [10]}
    config = transformers.Wav2Vec2Config(num_hidden_layers=1, **sizes | convolution)
    original = transformers.Wav2Vec2ForCTC(config).eval()
    original.save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.pop("wav2vec2.masked_spec_embed"))
    model = type(original).from_pretrained(tmp_path, quantization_config=integration.Fp4Config())
    sound = torch.randn(1, 100)
    assert torch.equal(model(sound).logits, quantize_model(original, "nvfp4")(sound).logits)
