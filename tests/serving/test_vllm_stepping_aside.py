"""What the plugin cannot serve goes to vLLM, with a reason."""

import importlib.metadata
import json

import pytest
from conftest import GOLDEN
from vllm_checkpoints import quarks_nvfp4, write, write_mixed

NAMES = {"modelopt_fp4", "modelopt_mixed", "compressed-tensors", "quark", "gpt_oss_mxfp4"}
AUTO = {"TORCH_FP4_VLLM": "auto"}
H100, A100 = ("NVIDIA H100 80GB HBM3", 9), ("NVIDIA A100-SXM4-80GB", 8)


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, NAMES),
        ({"version": "0.30.1rc1.dev5+g1234567"}, NAMES),
        ({"environment": {"TORCH_FP4_VLLM": "off"}}, set()),
    ],
)
def test_registering_is_silent(in_vllm, options, names):
    assert in_vllm("registering", **options) == ([], names)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"environment": {"TORCH_FP4_VLLM": "1"}}, "must be one of auto, on, off, got '1'"),
        ({"version": "0.25.1"}, "and this is 0.25.1"),
        ({"version": "1.0.0"}, "and this is 1.0.0"),
        ({"missing_module": "vllm.model_executor.layers.linear"}, "ModuleNotFoundError"),
    ],
)
def test_why_it_does_not_register(in_vllm, options, reason):
    log, names = in_vllm("registering", **options)
    assert reason in log[0]
    assert not names


@pytest.mark.parametrize(
    ("card", "built_for", "mode", "dtype", "reason"),
    [
        (H100, ("sm_90a",), "auto", "bfloat16", None),
        (("NVIDIA H200", 9), ("sm_80", "sm_90a"), "", "bfloat16", None),
        (("NVIDIA H20", 9), ("sm_90a",), "", "bfloat16", "measured faster on NVIDIA H20"),
        (("NVIDIA GH200 480GB", 9), ("sm_90a",), "", "bfloat16", "faster on NVIDIA GH200"),
        (H100, ("sm_90a",), "auto", "float16", "in float16"),
        (A100, ("sm_80",), "auto", "bfloat16", "measured faster on NVIDIA A100"),
        (A100, ("sm_80",), "on", "float16", None),
        (("NVIDIA B200", 10), ("sm_80",), "on", "bfloat16", None),
        (A100, ("sm_90a",), "on", "bfloat16", "has no kernels for NVIDIA A100"),
        (H100, (), "auto", "bfloat16", "its library (CPU only; g++) has no kernels"),
    ],
)
def test_cards(in_vllm, card, built_for, mode, dtype, reason):
    given = in_vllm("why_not_card", *card, built_for, mode, dtype)
    assert reason in given if reason else given is None


def test_another_plugin_keeps_its_config(in_vllm):
    log, names = in_vllm("registering", taken="quark")
    assert "leaves quark to" in log[0]
    assert names == NAMES - {"quark"}


@pytest.mark.parametrize(
    ("settings", "options", "layer", "reason"),
    [
        ({}, {"linear_backend": "marlin"}, "qkv_proj", "backend 'marlin' was asked for"),
        ({}, {"moe_backend": "marlin"}, "experts", "backend 'marlin' was asked for"),
        ({}, {"has_aiter": True}, "experts", "aiter's kernels for experts were asked for"),
        ({}, {"enable_lora": True}, "experts", "LoRA on experts"),
        ({}, {"environment": AUTO}, "qkv_proj", "not been measured faster on the CPU"),
        ({"moe_intermediate_size": 48}, {"ranks": 2}, "experts", "24 columns for each rank"),
        ({"more": {"swap_weight_nibbles": True}}, {}, "qkv_proj", "nibbles are swapped"),
        ({"more": {"pre_quant_scale": True}}, {}, "qkv_proj", "scales activations"),
        ({"more": {"rotate": True}}, {}, "qkv_proj", "setting 'rotate', which is not known"),
        ({"more": {"group_size": 32}}, {}, "qkv_proj", "NVFP4 in blocks of 32"),
        ({}, {"broken": "is_layer_excluded"}, "qkv_proj", "not as it expects (TypeError"),
    ],
)
def test_layers_that_it_leaves(in_vllm, tmp_path, settings, options, layer, reason):
    write(tmp_path, "qwen3_moe", "modelopt", "nvfp4", **settings)
    log, asked = in_vllm("stepping_aside", tmp_path, **options)
    assert f"{layer} to vLLM" in log[0]
    assert reason in log[0]
    assert len(log) <= 2  # once for each kind of layer
    assert any(name.endswith("qkv_proj") for name in asked) == (layer == "qkv_proj")
    assert any(name.endswith("experts") for name in asked) == ("linear_backend" not in options)


def leaves(kind, layer, reason):
    return f"torch_fp4 leaves FP4 {kind} such as {layer} to vLLM: {reason}."


def group_of(targets, strategy="tensor_group", group_size=16):
    weights = {"num_bits": 4, "type": "float", "strategy": strategy, "group_size": group_size}
    return {"targets": targets, "weights": weights}


@pytest.mark.parametrize(
    ("exporter", "format", "settings"),
    [
        ("modelopt", "nvfp4", {"ignore": []}),
        ("quark", "mxfp4", {"exclude": []}),
        (
            "compressed_tensors",
            "nvfp4",
            {"ignore": [], "config_groups": {"all": group_of(["Linear", "lm_head"])}},
        ),
    ],
)
def test_an_fp4_output_head_is_left(in_vllm, tmp_path, exporter, format, settings):
    write(tmp_path, "llama", exporter, format, more=settings)
    log = [leaves("output heads", "lm_head", "it serves only linear layers and experts")]
    assert in_vllm("stepping_aside", tmp_path) == (log, [])


@pytest.mark.parametrize(
    ("kind", "layer", "algorithm", "reason"),
    [
        ("embeddings", "model.embed_tokens", "W4A16_NVFP4", "it serves only linear layers"),
        ("linear layers", "model.layers.0.self_attn.o_proj", "NVFP4_AWQ", "it does not serve"),
    ],
)
def test_listed_layers_that_it_leaves(in_vllm, tmp_path, kind, layer, algorithm, reason):
    write_mixed(tmp_path, "MXFP4", {layer: {"quant_algo": algorithm}})
    log, _ = in_vllm("stepping_aside", tmp_path)
    assert any(line.startswith(leaves(kind, layer, reason)[:-1]) for line in log)


@pytest.mark.parametrize(
    ("exporter", "settings", "reason"),
    [
        ("quark", {"global_quant_config": quarks_nvfp4()}, "these are NVFP4"),
        ("quark", {"layer_quant_config": {"*attn*": quarks_nvfp4()}}, "these are NVFP4"),
        ("quark", {"global_quant_config": {"weight": {"dtype": "fp4"}}}, "neither NVFP4 nor"),
        (
            "compressed_tensors",
            {"config_groups": {"all": group_of(["Linear"], "group", 64)}},
            "neither NVFP4 nor",
        ),
    ],
)
def test_other_kinds_of_fp4_are_left(in_vllm, tmp_path, exporter, settings, reason):
    write(tmp_path, "llama", exporter, "mxfp4", more=settings)
    log, asked = in_vllm("stepping_aside", tmp_path)
    assert reason in log[0]
    assert len(asked) == 8


def test_settings_that_vllm_refuses(in_vllm, tmp_path):
    write(tmp_path, "llama", "modelopt", "mxfp4", more={"quant_algo": "MXFP4"})
    [line], error = in_vllm("log_of_refusal", tmp_path)
    assert "leaves this FP4 checkpoint to vLLM: vLLM refuses its quantisation settings" in line
    assert "ModelOpt currently only supports" in error


@pytest.mark.parametrize("build", ["ergos_experts", "experts_that_pick_their_method"])
def test_models_that_extend_vllms_experts(in_vllm, tmp_path, build):
    if build == "ergos_experts" and importlib.metadata.version("vllm").startswith("0.26."):
        pytest.skip("this vLLM has no Ergo")
    write(tmp_path, "qwen3_moe", "modelopt", "nvfp4")
    log, asked = in_vllm("stepping_aside", tmp_path, build=build)
    reason = "the model extends vLLM's own kernels for experts"
    assert (log, asked) == ([leaves("expert layers", "mlp.experts", reason)], ["mlp.experts"])


def test_every_model_with_a_hook_is_known(in_vllm):
    assert in_vllm("models_with_an_unknown_hook") == []


@pytest.mark.parametrize(("location", "left"), [("input", 8), ("weight_input", 0)])
def test_rotations_at_run_time_are_left(in_vllm, tmp_path, location, left):
    group = {"type": "hadamard", "apply": [{"location": location, "targets": ["re:.*down_proj"]}]}
    settings = {"transform_config": {"config_groups": {"R4": group}}}
    write(tmp_path, "llama", "compressed_tensors", "nvfp4", more=settings)
    log, asked = in_vllm("stepping_aside", tmp_path)
    assert len([name for name in asked if name.endswith("_proj")]) == left
    assert any("rotates activations" in line for line in log) == bool(left)


def test_it_is_silent_about_other_formats(in_vllm, tmp_path):
    weights = {"num_bits": 8, "type": "int", "strategy": "channel"}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    settings = {"format": "pack-quantized", "config_groups": groups}
    write(tmp_path, "llama", "compressed_tensors", "nvfp4", more=settings)
    log, asked = in_vllm("stepping_aside", tmp_path)
    assert (log, len(asked)) == ([], 8)


def test_published_settings_are_served(in_vllm, load_golden):
    published = sorted((GOLDEN.parent / "published").glob("*_hf_quant_config.json"))
    assert published
    for path in published:
        assert in_vllm("would_serve", json.loads(path.read_text())), path.name


def test_it_costs_nothing_without_vllm(fresh_python):
    program = """
        import sys, torch_fp4
        assert not [name for name in sys.modules if "vllm" in name]
        sys.modules["vllm"] = None
        from torch_fp4.integrations.vllm import register
        register()
    """
    assert fresh_python(program) == ""
