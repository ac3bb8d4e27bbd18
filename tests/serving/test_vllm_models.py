"""vLLM's models on our layers give `from_pretrained`'s logits."""

import re
import shutil

import exporters
import pytest
import torch
import torch.nn.functional as F
from conftest import GOLDEN
from tiny_models import edit_tensors, transformers
from vllm_checkpoints import (
    TOKENS,
    errors,
    expected_logits,
    write,
    write_beside_fp8,
    write_mixed,
    write_pair,
)

import torch_fp4

# vLLM's float32 against transformers'.
EXACT = 1e-4
# The median over tokens, as rounding to bfloat16 can turn a router's choice.
ROUNDED = 0.05

CHECKPOINTS = [
    ("llama", "modelopt", "nvfp4"),
    ("llama", "compressed_tensors", "mxfp4"),
    ("qwen3_moe", "modelopt", "nvfp4"),
    ("qwen3_moe", "quark", "mxfp4"),
    ("qwen2_moe", "compressed_tensors", "nvfp4"),  # it has a shared expert
    ("gpt_oss", "gpt_oss", "mxfp4"),
]
MIXTURES = [each for each in CHECKPOINTS if each[0] != "llama"]
IN_FP8 = {"torch_fp4_precision": "fp8"}


def assert_exact(outcome, folder):
    assert errors(outcome.logits, expected_logits(folder)).max() < EXACT
    assert len(outcome.log) == 1
    assert outcome.log[0].startswith("torch_fp4 serves")


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("checkpoint", CHECKPOINTS, ids="-".join)
def test_logits(in_vllm, tmp_path, checkpoint, ranks):
    assert_exact(in_vllm("forward", write(tmp_path, *checkpoint), TOKENS, ranks=ranks), tmp_path)


@pytest.mark.parametrize("checkpoint", MIXTURES, ids="-".join)
def test_expert_parallelism(in_vllm, tmp_path, checkpoint):
    write(tmp_path, *checkpoint)
    assert_exact(
        in_vllm("forward", tmp_path, TOKENS, ranks=2, enable_expert_parallel=True), tmp_path
    )


@pytest.mark.parametrize(
    ("checkpoint", "sizes"),
    [
        (CHECKPOINTS[1], {}),
        (CHECKPOINTS[2], {"mlp_only_layers": []}),  # vLLM's Qwen3 wants experts in each stage
        (CHECKPOINTS[5], {}),
    ],
    ids=["compressed_tensors", "modelopt", "gpt_oss"],
)
def test_pipeline_parallelism(in_vllm, tmp_path, checkpoint, sizes):
    write(tmp_path, *checkpoint, **sizes)
    logits, logs = in_vllm("in_two_stages", tmp_path, TOKENS, ranks=2)
    assert errors(logits, expected_logits(tmp_path)).max() < EXACT
    for stage, [line] in enumerate(logs, 1):
        assert re.match(rf"torch_fp4 serves .* in pipeline stage {stage} of 2\.", line)


@pytest.mark.parametrize(("algorithm", "ranks"), [("MXFP4", 2), ("W4A8_MXFP4_FP8", 1)])
def test_modelopts_mxfp4_in_a_list_of_layers(in_vllm, tmp_path, algorithm, ranks):
    outcome = in_vllm("forward", write_mixed(tmp_path, algorithm), TOKENS, ranks=ranks)
    assert_exact(outcome, tmp_path)
    assert "serves 6 MXFP4 linear layers and 1 MXFP4 expert layers" in outcome.log[0]


@pytest.mark.parametrize("exporter", ["modelopt", "compressed_tensors"])
def test_without_input_scales(in_vllm, tmp_path, exporter):
    write(tmp_path, "qwen3_moe", exporter, "nvfp4", w4a4=False)
    assert_exact(in_vllm("forward", tmp_path, TOKENS), tmp_path)


def test_a_key_head_that_both_ranks_hold(in_vllm, tmp_path):
    write(tmp_path, "llama", "modelopt", "nvfp4", num_key_value_heads=1)
    assert_exact(in_vllm("forward", tmp_path, TOKENS, ranks=2), tmp_path)


def test_projections_that_are_stored_fused(in_vllm, tmp_path):
    write(tmp_path, "phi3", "modelopt", "nvfp4")
    assert_exact(in_vllm("forward", tmp_path, TOKENS, ranks=2), tmp_path)


def test_a_model_that_reorders_its_rows_as_it_loads_them(in_vllm, tmp_path):
    config = transformers.FalconConfig(
        vocab_size=80, hidden_size=64, num_hidden_layers=1, num_attention_heads=4
    )
    config.initializer_range = 0.2
    layers = re.compile(r".*(query_key_value|dense\w*)\.weight")
    model = transformers.FalconForCausalLM(config)
    twin = exporters.export(model, tmp_path, exporters.modelopt, "nvfp4", layers=layers)
    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}
    exporters.relabel(tmp_path, settings)
    outcome = in_vllm("forward", tmp_path, TOKENS)
    assert errors(outcome.logits, twin(TOKENS[None]).logits[0]).max() < EXACT
    assert "serves 4 NVFP4 linear layers" in outcome.log[0]


@pytest.mark.parametrize("exporter", ["modelopt", "compressed_tensors"])
def test_the_codes_are_a_layers_weight(in_vllm, tmp_path, exporter):
    """vLLM 0.26's latent attention reads `kv_b_proj.weight.dtype` for a prompt's later chunks."""
    folder = write(tmp_path, "llama", exporter, "nvfp4")
    assert in_vllm("dtypes_of_weights", folder) == {torch.uint8}


@pytest.mark.parametrize("checkpoint", [CHECKPOINTS[2], CHECKPOINTS[5]], ids="-".join)
def test_weights_from_vllms_cache(in_vllm, tmp_path, checkpoint):
    if not (outcome := in_vllm("from_cached_weights", write(tmp_path, *checkpoint), TOKENS)):
        pytest.skip("this vLLM has no weight cache")
    assert_exact(outcome, tmp_path)


@pytest.mark.parametrize(
    ("exporter", "format", "dtype"),
    [("modelopt", "nvfp4", torch.uint8), ("quark", "mxfp4", torch.float8_e8m0fnu)],
)
def test_scales_that_are_stored_as_another_dtype(in_vllm, tmp_path, exporter, format, dtype):
    def relabel(tensors):
        tensors |= {
            name: x.view(dtype)
            for name, x in tensors.items()
            if name.endswith("t_scale") and x.ndim
        }

    edit_tensors(write(tmp_path, "qwen3_moe", exporter, format), relabel)
    assert_exact(in_vllm("forward", tmp_path, TOKENS), tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        *("ct_mxfp4a16_llama", "ct_nvfp4_llama", "ct_nvfp4a16_qwen3moe", "gptoss_mxfp4"),
        *("modelopt_nvfp4_llama", "modelopt_nvfp4_qwen3moe", "quark_mxfp4_llama"),
    ],
)
def test_the_exporters_own_checkpoints(in_vllm, load_golden, tmp_path, name):
    others = shutil.ignore_patterns("expected.*")  # vLLM would load it too
    folder = shutil.copytree(GOLDEN / "checkpoints" / name, tmp_path / name, ignore=others)
    assert_exact(in_vllm("forward", folder, TOKENS), folder)


@pytest.mark.parametrize("exporter", ["compressed_tensors", "modelopt"])
def test_fp8_layers_stay_with_vllm(in_vllm, tmp_path, exporter):
    folder = write_beside_fp8(tmp_path, exporter)
    outcome = in_vllm("forward", folder, TOKENS, dtype="bfloat16")
    # vLLM rounds their activations to FP8.
    assert errors(outcome.logits, expected_logits(folder)).median() < 3 * ROUNDED
    ours = {name for name, method in outcome.methods.items() if method.startswith("Fp4")}
    assert ours == {
        name for name in outcome.methods if ".mlp." in name and not name.endswith(".gate")
    }


def clamped(gate, up, alpha=1.0, shift=0.0):
    gate = gate.clamp(max=1)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-1, 1) + shift)


@pytest.mark.parametrize(
    ("activation", "settings", "activate"),
    [
        ("gelu", {}, lambda gate, up: F.gelu(gate) * up),
        ("gelu_tanh", {}, lambda gate, up: F.gelu(gate, approximate="tanh") * up),
        ("relu2_no_mul", {}, lambda up: up.relu() ** 2),
        ("silu", {"swiglu_limit": 1.0}, clamped),
        (
            "swigluoai_uninterleave",
            {"swiglu_limit": 1.0, "swiglu_alpha": 1.5, "swiglu_beta": 0.5},
            lambda gate, up: clamped(gate, up, 1.5, 0.5),
        ),
    ],
)
def test_activations_of_experts(in_vllm, activation, settings, activate):
    x, weights, tensors, expected = torch.randn(3, 64), torch.rand(3, 2), {}, 0

    def project(name, x, rows):
        stored, values = exporters.modelopt(f"{name}_proj.weight", (rows, x.shape[1]), "nvfp4")
        tensors.update(stored)
        return x @ values.double().T

    for expert in range(2):
        parts = ["up"] if activation.endswith("no_mul") else ["gate", "up"]
        hidden = activate(*(project(f"{expert}.{part}", x.double(), 32) for part in parts))
        expected += weights[:, expert, None] * project(f"{expert}.down", hidden, 64)
    inputs = x, weights, torch.tensor([[0, 1]] * 3)
    result = in_vllm("experts_alone", tensors, inputs, activation, **settings)
    assert errors(result, expected).max() < EXACT / 10


@pytest.mark.parametrize("way", ["load_weights", "layerwise", "default"])
@pytest.mark.parametrize(
    ("checkpoint", "sizes"),
    [
        (("qwen3_moe", "modelopt", "nvfp4"), {}),
        (("qwen2_moe", "compressed_tensors", "nvfp4"), {"w4a4": False}),
        (("gpt_oss", "gpt_oss", "mxfp4"), {"intermediate_size": 96}),  # the second rank is padded
    ],
    ids=["modelopt", "compressed_tensors", "gpt_oss"],
)
def test_reloading_in_place(in_vllm, tmp_path, checkpoint, sizes, way):
    old, new = write_pair(tmp_path, *checkpoint, **sizes)
    assert errors(expected_logits(old), expected_logits(new)).min() > 0.5
    outcome, moved = in_vllm("reloaded", old, new, TOKENS, way, ranks=2)
    assert_exact(outcome, new)
    assert not moved


def test_compiling_folds_gates_norms_and_residuals(in_vllm, tmp_path):
    outcome, calls, is_keyed_apart = in_vllm("compiled", write(tmp_path, *CHECKPOINTS[0]), TOKENS)
    assert errors(outcome.logits, expected_logits(tmp_path)).median() < ROUNDED
    # Of two layers, the first product follows the embedding, and the last precedes the final norm.
    assert calls == {"fp4::gemm": 2, "fp4::gemm_add": 3, "fp4::norm_swiglu": 2, "fp4::norm_gemm": 1}
    assert is_keyed_apart
    assert len(outcome.log) == 1


@pytest.mark.parametrize(
    ("case", "ops"),
    [
        ("plain", "gemm_add norm_swiglu gemm"),
        ("fp8", "gemm_add:fp8 norm_swiglu:fp8 gemm:fp8"),
        ("sigmoid", "gemm_add norm_swiglu gemm"),
        ("shifted norm", "gemm_add norm_swiglu gemm"),
        ("sigmoid of up", "gemm_add norm_gemm gemm"),
        ("up before gate", "gemm_add norm_gemm gemm"),
        ("up is read", "gemm_add norm_gemm gemm"),
        ("wide gate", "gemm_add norm_gemm gemm"),
        ("norm is read", "gemm swiglu gemm"),
        ("product is read", "gemm swiglu gemm"),
        ("broadcast residual", "gemm swiglu gemm"),
    ],
)
def test_what_is_folded(in_vllm, case, ops):
    left, error, log = in_vllm("folded", case)
    assert (left, log) == (ops.split(), [])
    assert error < EXACT


def test_precision(in_vllm, tmp_path):
    folder, keys = write(tmp_path, *CHECKPOINTS[2]), []
    for given, precision in (({}, "exact"), ({}, "exact"), (IN_FP8, "fp8")):
        products, [line], key = in_vllm("precisions", folder, TOKENS, additional_config=given)
        assert products == {("gemm", precision), ("experts", precision)}
        assert ("with precision 'fp8'" in line) == bool(given)
        keys.append(key)
    assert keys[0] == keys[1] != keys[2]
    message = "torch_fp4_precision in additional_config must be 'exact' or 'fp8', got 'FP8'"
    with pytest.raises(ValueError, match=message):
        in_vllm("forward", folder, TOKENS, additional_config={"torch_fp4_precision": "FP8"})


def test_lora_on_linear_layers(in_vllm, tmp_path):
    peft = pytest.importorskip("peft")
    folder = write(tmp_path / "model", *CHECKPOINTS[1])
    model = torch_fp4.from_pretrained(folder, device="cpu", dtype=torch.float32)
    targets = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    lora = peft.LoraConfig(target_modules=targets, lora_alpha=32, init_lora_weights=False)
    model = peft.get_peft_model(model, lora)
    model.save_pretrained(tmp_path / "adapter")
    expected = model(TOKENS[None]).logits[0].detach()
    assert errors(expected_logits(folder), expected).median() > 5 * ROUNDED

    outcome = in_vllm("with_adapter", folder, tmp_path / "adapter", TOKENS)
    assert errors(outcome.logits, expected).median() < ROUNDED
    assert outcome.log[0].startswith("torch_fp4 serves 8 MXFP4 linear layers.")


@pytest.mark.parametrize("value", ["0", "1"])
def test_batch_invariance_follows_vllms(in_vllm, tmp_path, value):
    write(tmp_path, *CHECKPOINTS[0])
    setting = {"VLLM_BATCH_INVARIANT": value}
    assert in_vllm("is_batch_invariant", tmp_path, environment=setting) == (value == "1")
