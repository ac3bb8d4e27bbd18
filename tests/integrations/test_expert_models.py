"""Quantising, saving and loading mixtures of experts."""

import copy
import json
import re

import pytest
import torch
from safetensors.torch import load_file
from tiny_experts import relative_error
from tiny_models import (
    TOKENS,
    assert_same_logits,
    edit_json,
    edit_tensors,
    gpt_oss,
    logits,
    mixtral,
    packed_names,
    qwen3_moe,
    rounded_copy,
    transformers,
)
from vocabulary import assert_equal, each_format

from torch_fp4 import from_pretrained, quantize, quantize_model, save_pretrained
from torch_fp4.nn import Experts

EXPERTS = "model.layers.1.mlp.experts"
each_family = pytest.mark.parametrize("make", [qwen3_moe, mixtral, gpt_oss])


def settings_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@each_format
@each_family
def test_quantise_save_and_load(make, format, device, tmp_path):
    original = make()
    model = quantize_model(copy.deepcopy(original).to(device), format, rule=None)
    assert isinstance(model.get_submodule(EXPERTS), Experts)
    expected = rounded_copy(original, packed_names(model), format, rule=None)
    assert_same_logits(model, expected)
    save_pretrained(model, tmp_path)
    loaded = from_pretrained(tmp_path, device=device)
    assert not any(module.training for module in loaded.modules())
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=2**-23, atol=0)
    assert_same_logits(loaded, expected)


@pytest.mark.parametrize(("make", "format"), [(qwen3_moe, "nvfp4"), (gpt_oss, "mxfp4")])
def test_a_state_with_float_experts_loads(make, format, caplog):
    original = make()
    state = quantize_model(copy.deepcopy(original), format, skip="experts").state_dict()
    model = quantize_model(copy.deepcopy(original), format, rule=None)
    model.load_state_dict(state)
    assert_same_logits(model, rounded_copy(original, packed_names(model), format))
    assert f"Quantised the float weights of {EXPERTS}" in caplog.text

    down = f"{EXPERTS}.down_proj"
    with pytest.raises(RuntimeError, match=f"Unexpected key.*{down}"):
        model.load_state_dict(state | {down: state[down][1:]})
    with pytest.raises(ValueError, match=f"{down} must be finite"):
        model.load_state_dict(state | {down: state[down] / 0})


def test_global_scales_are_shared_or_not():
    apart, shared = (
        quantize_model(qwen3_moe(), "nvfp4", share_global_scales=share).get_submodule(EXPERTS)
        for share in (False, True)
    )
    assert len(apart.gate_up.weight_global_scale.unique()) == 8
    assert len(shared.gate_up.weight_global_scale.unique()) == 4


def test_w4a4_is_for_the_dense_layers(tmp_path, caplog):
    message = "quantize_x applies to the dense layers alone; experts are weight-only"
    save_pretrained(quantize_model(qwen3_moe(), "mxfp4", quantize_x=True), tmp_path)
    dense, experts = settings_in(tmp_path)["config_groups"].values()
    assert dense["input_activations"]
    assert experts["input_activations"] is None
    assert re.match(experts["targets"][1].removeprefix("re:"), f"{EXPERTS}.3.up_proj")
    from_pretrained(tmp_path)
    assert caplog.messages.count(message) == 1
    assert from_pretrained(tmp_path, quantize_x=True).model.layers[0].self_attn.q_proj.quantize_x
    assert caplog.messages.count(message) == 2


@each_format
@pytest.mark.parametrize("make", [qwen3_moe, mixtral])
def test_compressed_tensors_reads_the_experts(make, format, tmp_path):
    """Through the library itself, as transformers leaves out the experts' global scales."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    original = make().bfloat16()
    save_pretrained(quantize_model(copy.deepcopy(original), format), tmp_path)
    config = QuantizationConfig.model_validate(settings_in(tmp_path))
    assert "model.layers.1.mlp.gate" in config.ignore

    name = (
        f"{EXPERTS}.2.up_proj"
        if make is qwen3_moe
        else "model.layers.1.block_sparse_moe.experts.2.w3"
    )
    theirs = torch.nn.Sequential(torch.nn.Linear(64, 32, bias=False, dtype=torch.bfloat16))
    compressor = ModelCompressor(quantization_config=config)
    apply_quantization_config(theirs, config)
    compressor.compress_model(theirs)
    stored = load_file(tmp_path / "model.safetensors")
    theirs.load_state_dict({k.replace(name, "0"): v for k, v in stored.items() if name in k})
    compressor.decompress_model(theirs)
    gate_up = original.get_submodule(EXPERTS).gate_up_proj[2]
    expected = quantize(gate_up, format, rule="search").dequantize()[32:]
    torch.testing.assert_close(theirs[0].weight.float(), expected, rtol=0.01, atol=0)


@pytest.mark.parametrize(("make", "skip"), [(qwen3_moe, "self_attn"), (mixtral, ())])
def test_transformers_reads_mxfp4_experts(make, skip, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = quantize_model(make().bfloat16(), "mxfp4", skip=skip)
    save_pretrained(model, tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    x = torch.randn(4, 64).bfloat16(), torch.arange(4)[:, None], torch.ones(4, 1).bfloat16()
    for name in (EXPERTS, EXPERTS.replace("1", "0")):
        assert relative_error(*(each.get_submodule(name)(*x) for each in (theirs, model))) < 0.02


@pytest.mark.parametrize("skip", [["self_attn"], ["self_attn", "layers.0"]], ids=["all", "some"])
def test_gpt_oss_is_saved_in_its_own_format(skip, tmp_path, caplog):
    pytest.importorskip("accelerate")
    model = quantize_model(gpt_oss(), "mxfp4", skip=skip)
    save_pretrained(model, tmp_path / "own")
    assert settings_in(tmp_path / "own")["quant_method"] == "mxfp4"
    assert_same_logits(from_pretrained(tmp_path / "own"), model)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "own", quantization_config=transformers.Mxfp4Config(dequantize=True)
    )
    assert_same_logits(theirs.float(), model)
    assert "Only torch_fp4" not in caplog.text
    save_pretrained(quantize_model(model, "mxfp4"), tmp_path / "with_attention")
    assert "Only torch_fp4 will load this checkpoint" in caplog.text


@each_format
def test_modelopts_transposed_stacks(format, tmp_path):
    model = gpt_oss()
    model.save_pretrained(tmp_path)
    settings = {"quant_method": "modelopt", "quant_algo": format.upper()}
    edit_json(tmp_path / "config.json", lambda config: config.update(quantization_config=settings))

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            weight = quantize(tensors[name].mT, format)
            model.get_parameter(name).data = weight.dequantize().mT.contiguous()
            tensors[name] = weight.codes.mT.contiguous()
            tensors[f"{name}_weight_scale"] = weight.scale.mT.contiguous()
            if format == "nvfp4":
                tensors[f"{name}_weight_scale_2"] = weight.global_scale
                tensors[f"{name}_input_scale"] = torch.tensor(0.1)

    edit_tensors(tmp_path, pack)
    assert_same_logits(from_pretrained(tmp_path), model)
    name = f"{EXPERTS}.down_proj_weight_scale"
    edit_tensors(tmp_path, lambda tensors: tensors.update({name: tensors[name].mT.contiguous()}))
    with pytest.raises(ValueError, match=f"{name} in .* must have a scale for each block"):
        from_pretrained(tmp_path)


def test_experts_that_are_a_list_of_layers(tmp_path):
    config = transformers.SwitchTransformersConfig(
        d_model=32, d_kv=8, d_ff=64, num_heads=2, num_layers=2, num_experts=2, vocab_size=80
    )
    model = transformers.SwitchTransformersEncoderModel(config).eval()
    save_pretrained(quantize_model(model, "mxfp4"), tmp_path)
    assert_equal(from_pretrained(tmp_path)(TOKENS)[0], model(TOKENS)[0])


def test_the_gate_is_found_by_trying_it():
    def gate_of(apply_gate):
        experts = qwen3_moe().get_submodule(EXPERTS)
        experts.swiglu_limit = 10
        experts._apply_gate = lambda both: apply_gate(*both.chunk(2, dim=-1))
        packed = Experts.from_float(experts, "mxfp4")
        return packed.interleaved, packed.alpha, packed.limit, packed.up_shift

    silu = torch.nn.functional.silu
    assert gate_of(lambda g, u: silu(g.float()) * u.float()) == (False, 1, None, 0)
    assert gate_of(lambda g, u: silu(g.clamp(max=10)) * u.clamp(-10, 10)) == (False, 1, 10, 0)
    for other in (
        lambda g, u: silu(u) * g,
        lambda g, u: silu(g).clamp(max=10) * u.clamp(-10, 10),
        lambda g, u: silu(g) * u.clamp(min=-5000),
    ):
        with pytest.raises(ValueError, match="the gate of Qwen3MoeExperts is neither SwiGLU nor"):
            gate_of(other)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (
            lambda: qwen3_moe(hidden_act="prelu"),
            "Qwen3MoeExperts has a act_fn.weight besides its projections",
        ),
        (lambda: qwen3_moe(moe_intermediate_size=48), "in_features is not a multiple of 32"),
    ],
    ids=["learnt activation", "size"],
)
def test_other_experts_are_left_with_the_reason(make, reason, caplog):
    model = quantize_model(make(), "mxfp4")
    assert not any(isinstance(module, Experts) for module in model.modules())
    assert re.search(rf"\({reason}\): model.layers.0.\w+.experts, ", caplog.text)


def test_a_refusal_changes_nothing():
    model = qwen3_moe()
    model.get_submodule(EXPERTS).down_proj.data[3, 0, 0] = torch.nan
    with pytest.raises(ValueError, match=f"{EXPERTS}.down_proj must be finite"):
        quantize_model(model, "nvfp4")
    with pytest.raises(ValueError, match=r"use nn\.Experts\.from_float"):
        quantize_model(model.get_submodule(EXPERTS), "nvfp4")
    assert not packed_names(model)


def test_saving_copies_no_expert():
    model = quantize_model(qwen3_moe(), "mxfp4")
    tensors, _ = model.hf_quantizer.get_state_dict_and_metadata(model)
    saved = transformers.modeling_utils.remove_tied_weights_from_state_dict(tensors, model)
    held = model.get_submodule(EXPERTS).down.weight[2]
    assert saved[f"{EXPERTS}.2.down_proj.weight_packed"].data_ptr() == held.data_ptr()


def test_generates_with_a_static_cache_and_compiles(device):
    torch.compiler.reset()
    model = quantize_model(gpt_oss(num_hidden_layers=1), "mxfp4").to(device)
    static, tokens = {"cache_implementation": "static", "disable_compile": True}, TOKENS.to(device)
    assert_equal(*(model.generate(tokens, max_new_tokens=4, **how) for how in (static, {})))
    assert_equal(logits(torch.compile(model, fullgraph=True, backend="eager")), logits(model))


def drop(pattern):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if re.search(pattern, name)]


def change(name, function):
    name = f"{EXPERTS}.{name}"
    return lambda tensors: tensors.update({name: function(tensors.get(name)).contiguous()})


def as_mxfp4(tensors):
    del tensors[f"{EXPERTS}.3.up_proj.weight_global_scale"]
    tensors[f"{EXPERTS}.3.up_proj.weight_scale"] = torch.ones(32, 2, dtype=torch.uint8)


BAD_LAYERS = {
    r"3\.down_proj is missing": drop(r"1\.mlp\.experts\.3\.down"),
    r"2\.up_proj\.weight_scale is missing": drop(r"1\.mlp\.experts\.2\.up_proj\.weight_scale"),
    r"3\.up_proj\.weight_packed in .* is mxfp4 and .* one format": as_mxfp4,
    r"1\.gate_proj\.bias in .* has no place": change("1.gate_proj.bias", lambda _: torch.ones(32)),
    r"1\.up_proj\.weight_global_scale in .* must be positive": change(
        "1.up_proj.weight_global_scale", torch.neg
    ),
}
BAD_STACKS = {
    "down_proj_scales is missing": drop(r"1\.mlp\.experts\.down_proj_scales"),
    "down_proj is missing": drop(r"1\.mlp\.experts\.down_proj"),
    "down_proj_scales in .* neither float nor packed": drop(r"1\.mlp\.experts\.down_proj_blocks"),
    "down_proj_bias$": drop(r"1\.mlp\.experts\.down_proj_bias"),
    r"down_proj_bias in .* implies \[4, 64\]": change("down_proj_bias", lambda bias: bias[0]),
    "down_proj_blocks in .* must be U8": change("down_proj_blocks", lambda codes: codes.flatten(2)),
    r"down_proj_scales in .* must be U8 \[4, 64, 3\]": change("down_proj_scales", lambda s: s[1:]),
    "down_proj_scales in .* has a NaN block scale": change("down_proj_scales", lambda s: s | 255),
}


@pytest.mark.parametrize("message", BAD_LAYERS | BAD_STACKS)
def test_bad_tensors(message, load, tmp_path):
    make, format = (qwen3_moe, "nvfp4") if message in BAD_LAYERS else (gpt_oss, "mxfp4")
    save_pretrained(quantize_model(make(), format, rule=None, skip="self_attn"), tmp_path)
    edit_tensors(tmp_path, (BAD_LAYERS | BAD_STACKS)[message])
    with pytest.raises(ValueError, match=rf"{EXPERTS}\.{message}"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (mixtral, {"hidden_act": "prelu"}, "cannot stay packed: MixtralExperts has a act_fn"),
        (mixtral, {"num_local_experts": 3}, r"experts\.3\.w\d\.weight_packed in .* has no place"),
        (mixtral, {"intermediate_size": 48}, "cannot stay packed: intermediate_size must be a"),
        (gpt_oss, {"intermediate_size": 64}, r"up_proj_blocks in .* implies \[4, 128, 64\]"),
        (gpt_oss, {"num_hidden_layers": 1, "layer_types": None}, "_blocks in .* has no place in"),
    ],
)
def test_a_config_that_does_not_fit(make, settings, message, load, tmp_path):
    save_pretrained(quantize_model(make(), "mxfp4", rule=None, skip="self_attn"), tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.update(settings))
    with pytest.raises(ValueError, match=message):
        load(tmp_path)
