"""Other labels for the same bytes, and tensors that the run does not use, by both ways in."""

import functools

import exporters
import pytest
import torch
from exporters import AUTO_ROUND, compressed_tensors, export, modelopt, quark, relabel
from tiny_models import assert_same_logits, edit_json, edit_tensors, gpt_oss, llama, qwen3_moe

from torch_fp4 import from_pretrained

K_PROJ = "model.layers.0.self_attn.k_proj"


def add(folder, more):
    edit_tensors(folder, lambda tensors: tensors.update(more))


@pytest.mark.parametrize(
    ("exporter", "format", "settings"),
    [
        (compressed_tensors, "mxfp4", AUTO_ROUND),
        (compressed_tensors, "nvfp4", AUTO_ROUND | {"data_type": "nv_fp", "iters": 200}),
        (modelopt, "mxfp4", {"quant_algo": "W4A16_MXFP4"}),
        (modelopt, "mxfp4", {"quant_method": "modelopt", "quant_algo": "mxfp4"}),
        (modelopt, "nvfp4", {"producer": {"name": "x"}, "quantization": {"quant_algo": "NVFP4"}}),
        (modelopt, "nvfp4", {"quant_method": "fp8", "fmt": "e4m3", "quant_algo": "NVFP4"}),
    ],
)
def test_labels(exporter, format, settings, load, tmp_path):
    twin = export(llama(), tmp_path, exporter, format)
    relabel(tmp_path, settings)
    assert_same_logits(load(tmp_path), twin)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"extra_config": {K_PROJ: {"data_type": "mx_int"}}}, "4-bit mx_int weights"),
        ({"packing_format": "auto_round:auto_gptq"}, "packing_format 'auto_round:auto_gptq'"),
        ({"rotation_config": {"block_size": 32}}, "'rotation_config', which is not known"),
    ],
)
def test_what_auto_round_may_not_ask(change, words, load, tmp_path):
    export(llama(), tmp_path, compressed_tensors, "mxfp4")
    relabel(tmp_path, AUTO_ROUND | change)
    with pytest.raises(ValueError, match=words):
        load(tmp_path)


def test_deepseeks_own_experts_are_read_as_transformers_reads_them(load, tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    @functools.wraps(exporters.fp8)
    def deepseek(name, shape, format):
        if ".experts." not in name:
            return exporters.fp8(name, shape, "e8m0 block", "scale")
        codes, scale, _, _ = exporters.draw(shape, format)
        stored = codes.view(torch.int8), scale.view(torch.float8_e8m0fnu)
        values = Fp8Dequantize(None)._dequantize_one(*stored).float()
        return dict(zip((name, name.removesuffix("weight") + "scale"), stored, strict=True)), values

    twin = export(qwen3_moe(), tmp_path, deepseek, "mxfp4")
    with pytest.raises(ValueError, match=r"\(I8 .* neither float nor packed"):
        from_pretrained(tmp_path)  # they could be INT8
    edit_json(tmp_path / "config.json", lambda config: config.update(expert_dtype="fp4"))
    model = load(tmp_path)
    assert model.model.layers[0].mlp.experts.format == "mxfp4"
    assert_same_logits(model, twin)


def test_a_class_that_is_spelt_otherwise_is_the_same_task(load, tmp_path):
    export(llama(), tmp_path, modelopt, "nvfp4")
    change = {"architectures": ["LLaMA_ForCausalLM"], "num_hidden_layers": 1}
    edit_json(tmp_path / "config.json", lambda config: config.update(change))
    with pytest.raises(ValueError, match="has no place in the LlamaForCausalLM"):
        load(tmp_path)


@pytest.mark.parametrize("value", [0, torch.inf, 1e-41])
def test_an_input_scale_that_calibration_never_set(value, load, tmp_path):
    twin = export(qwen3_moe(), tmp_path, modelopt, "nvfp4")
    layers = (K_PROJ, "model.layers.0.mlp.experts.1.up_proj")
    add(tmp_path, {f"{each}.input_scale": torch.tensor(float(value)) for each in layers})
    model = load(tmp_path)
    assert_same_logits(model, twin)
    assert model.get_submodule(K_PROJ).input_global_scale is None
    with pytest.raises(ValueError, match=r"k_proj\.input_scale .* must be positive and finite"):
        from_pretrained(tmp_path, quantize_x=True)


@pytest.mark.parametrize(("exporter", "only"), [(modelopt, "."), (modelopt, "mlp"), (quark, ".")])
def test_scales_of_x_and_of_the_cache(exporter, only, load, tmp_path):
    twin = export(llama(), tmp_path, exporter, "mxfp4", only=only)
    if exporter is modelopt:
        relabel(tmp_path, {"quant_algo": "W4A8_MXFP4_FP8"})
    names = ("input_scale", "output_scale", "k_bias", "v_bias")
    add(tmp_path, {f"{K_PROJ}.{name}": torch.tensor(3.0) for name in names})
    model, report = load(tmp_path, output_loading_info=True)
    assert not report["unexpected_keys"]
    assert_same_logits(model, twin)


def test_a_stack_with_a_scale_for_x_in_fp8(load, tmp_path):
    twin = export(gpt_oss(), tmp_path, modelopt, "mxfp4")
    add(tmp_path, {"model.layers.0.mlp.experts.down_proj_input_scale": torch.tensor(3.0)})
    assert_same_logits(load(tmp_path), twin)


@pytest.mark.parametrize(
    ("make", "name", "words"),
    [
        (gpt_oss, "model.layers.0.mlp.experts.gate_up_proj_pre_quant_scale", "AWQ's scale"),
        (gpt_oss, "model.layers.0.mlp.experts.down_proj_weight_zero_point", "no part of"),
        (llama, f"{K_PROJ}.input_quantizer._pre_quant_scale", "AWQ's scale"),
        (llama, "lm_head.input_quantizer._pre_quant_scale", "AWQ's scale"),
        (llama, f"{K_PROJ}.weight_quantizer._svdquant_lora_a", "no part of"),
        (qwen3_moe, "model.layers.0.mlp.experts.1.up_proj.lora_A.weight", "no part of"),
    ],
)
def test_a_tensor_deep_in_a_layer_is_not_ignored(make, name, words, load, tmp_path):
    twin = export(make(), tmp_path, modelopt, "nvfp4")
    add(tmp_path, {f"{K_PROJ}.weight_quantizer._amax": torch.tensor(3.0)})  # this one is harmless
    assert_same_logits(load(tmp_path), twin)
    add(tmp_path, {name: torch.full((64,), 2.0)})
    with pytest.raises(ValueError, match=f"{name} in .* is {words}"):
        load(tmp_path)


@pytest.mark.parametrize("block", ["mtp.layers.0", "model.mtp.0", "model.layers.2"])
def test_a_draft_layer(block, load, tmp_path):
    twin = export(qwen3_moe(num_nextn_predict_layers=1), tmp_path, modelopt, "nvfp4")
    add(tmp_path, modelopt(f"{block}.mlp.experts.0.up_proj.weight", (32, 64), "nvfp4")[0])
    add(tmp_path, exporters.fp8(f"{block}.self_attn.q_proj.weight", (64, 64), "block")[0])
    add(tmp_path, {f"{block}.eh_proj.weight": torch.ones(64, 128, dtype=torch.int8)})
    assert_same_logits(load(tmp_path), twin)
    add(tmp_path, modelopt("model.layers.3.self_attn.q_proj.weight", (64, 64), "nvfp4")[0])
    with pytest.raises(ValueError, match=r"layers\.3.* has no place"):
        load(tmp_path)
