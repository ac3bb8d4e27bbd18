"""Experts in FP8, in a format for each of their matrices, or with AWQ's scales."""

import pytest
import torch
from exporters import awq, beside_fp8, compressed_tensors, export, fp8, modelopt, one_by_one
from safetensors.torch import load_file
from test_other_experts import gelu, llama4, nemotron
from tiny_experts import random_inputs, relative_error
from tiny_models import (
    TOKENS,
    assert_compiles,
    assert_same_logits,
    assert_same_tokens_once_prepared,
    edit_tensors,
    gpt_oss,
    loaded_saved_and_loaded,
    logits,
    mixtral,
    qwen3_moe,
)

from torch_fp4 import (
    dequantize_model,
    from_pretrained,
    merge_adapter,
    nn,
    quantize_model,
    save_pretrained,
)
from torch_fp4.nn import _fp8_projection

EXPERTS = "model.layers.1.mlp.experts"
IN_FP8 = beside_fp8(modelopt, "channel", r"\.experts")


def wide():
    """Its matrices end in a part of a block."""
    return qwen3_moe(hidden_size=160, moe_intermediate_size=160, num_hidden_layers=1)


def experts_of(model):
    return next(each for each in model.modules() if isinstance(each, nn.Experts))


CASES = {
    "tensor": (mixtral, beside_fp8(modelopt, "tensor", r"\.experts"), "fp8_tensor"),
    "channel": (gelu, beside_fp8(compressed_tensors, "channel", r"\.experts"), "fp8_channel"),
    "block": (
        wide,
        beside_fp8(modelopt, "block", r"\.experts", scale_name="weight_scale_inv"),
        "fp8_block",
    ),
    "mx, no gate": (nemotron, beside_fp8(modelopt, "mx", r"\.experts"), "mxfp8"),
    "every token": (llama4, one_by_one(IN_FP8, is_transposed=True), "fp8_channel"),
    "down alone": (qwen3_moe, beside_fp8(modelopt, "tensor", "down_proj"), "nvfp4+fp8_tensor"),
    "awq": (qwen3_moe, awq, "nvfp4"),
}


@pytest.mark.parametrize(("make", "exporter", "format"), CASES.values(), ids=CASES)
def test_saving_and_resuming(make, exporter, format, integration, device, tmp_path):
    twin = export(make(), tmp_path / "first", exporter, "nvfp4")
    model, again, saved = loaded_saved_and_loaded(tmp_path, twin, device)
    experts = experts_of(model)
    values = experts.num_experts * experts.hidden_size * experts.intermediate_size
    assert experts.format == format
    assert experts.down.weight.nbytes == (values if "fp8" in format else values // 2)
    experts_of(again).down.reset_parameters()
    again.load_state_dict(saved)
    assert_same_logits(again, twin)
    assert_same_logits(dequantize_model(again), twin)
    assert experts_of(model.bfloat16()).down.weight_scale.dtype != torch.bfloat16
    assert logits(model).isfinite().all()


@pytest.mark.parametrize(
    ("make", "layers", "format"),
    [
        (gpt_oss, "experts.gate_up", "fp8_channel+nvfp4"),
        (llama4, "experts.down", "nvfp4+fp8_channel"),
    ],
)
def test_modelopts_stacks(make, layers, format, integration, device, tmp_path):
    twin = export(make(), tmp_path / "first", beside_fp8(modelopt, "tensor", layers), "nvfp4")
    model = type(twin).from_pretrained(tmp_path / "first", device_map=device)
    assert experts_of(model).format == format
    assert_same_logits(model, twin)
    save_pretrained(model, tmp_path / "again")
    assert_same_logits(from_pretrained(tmp_path / "again"), twin)
    experts_of(model).gate_up.reset_parameters()
    saved = load_file(tmp_path / "again/model.safetensors")  # weight-only, so with no input scales
    assert not model.load_state_dict(saved, strict=False).unexpected_keys
    assert_same_logits(model, twin)
    assert_same_logits(dequantize_model(model), twin)


def test_quantising_stacks_in_fp8(integration, tmp_path):
    twin = export(llama4(), tmp_path, fp8, "tensor")
    model = from_pretrained(tmp_path, quantization_config=integration.Fp4Config())
    expected = quantize_model(twin, "nvfp4")
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("scaling", ["tensor", "channel", "block", "mx"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("ends", [[0, 0, 0], [0, 1, 1], [1, 1, 2], [9, 9, 40], [0, 41, 41]])
def test_a_projection_against_float64(ends, dtype, scaling, device, monkeypatch):
    monkeypatch.setattr(_fp8_projection, "_SLAB_VALUES", 2 * 136 * 160)
    drawn = [fp8("weight", (136, 160), scaling) for _ in ends]
    format = "mxfp8" if scaling == "mx" else f"fp8_{scaling}"
    layer = _fp8_projection.Fp8Projection((3, 136, 160), True, format, dtype)
    layer.to_empty(device=device).requires_grad_(False).bias.normal_()
    for expert, (stored, _) in enumerate(drawn):
        layer.weight[expert] = stored["weight"].view(torch.uint8)
        layer.weight_scale[expert] = stored["weight_scale"]

    x = torch.randn(ends[-1] + 1, 160).to(device, dtype).requires_grad_()  # one is no expert's
    y = layer(x, torch.tensor(ends, dtype=torch.int32, device=device))
    wide_x = x.detach().cpu().double().requires_grad_()
    parts = zip(wide_x.tensor_split(ends), drawn, layer.bias.cpu(), strict=False)
    rows = [rows @ values.double().T + bias for rows, (_, values), bias in parts]
    expected = torch.cat([*rows, wide_x.new_zeros(1, 136)])
    grad = torch.randn_like(y)
    y.backward(grad)
    expected.backward(grad.cpu().double())
    tolerance = 2e-6 if dtype == torch.float32 else 2**-8
    for actual, exact in ((y.cpu(), expected), (x.grad.cpu(), wide_x.grad)):
        assert not actual[-1].any()
        assert not ends[-1] or relative_error(actual, exact) < tolerance


@pytest.mark.parametrize("exporter", [IN_FP8, awq], ids=["fp8", "awq"])
def test_gradients_compiling_and_generating(exporter, device, tmp_path, monkeypatch):
    twin = export(qwen3_moe(), tmp_path, exporter, "nvfp4")
    model = from_pretrained(tmp_path, device=device)
    for each in (model, twin):
        each(TOKENS.to(each.device), labels=TOKENS.to(each.device)).loss.backward()
    ours, theirs = (each.get_input_embeddings().weight.grad.cpu() for each in (model, twin))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
    assert_compiles(experts_of(model), *random_inputs(3, device))
    assert_same_tokens_once_prepared(model, twin, monkeypatch)


@pytest.mark.cuda
def test_the_host_never_waits(tmp_path):
    export(wide(), tmp_path, CASES["block"][1], "nvfp4")
    experts = experts_of(from_pretrained(tmp_path, device="cuda"))
    inputs = torch.randn(9, 160).cuda(), torch.randint(4, (9, 2)).cuda(), torch.rand(9, 2).cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = experts(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert relative_error(y.cpu(), experts.cpu()(*(each.cpu() for each in inputs))) < 1e-5


@pytest.mark.parametrize("exporter", [IN_FP8, awq], ids=["fp8", "awq"])
def test_offloading(exporter, tmp_path):
    twin = export(qwen3_moe(), tmp_path, exporter, "nvfp4")
    rest = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    places = {"model.layers.1": "disk"} | dict.fromkeys(rest, "cpu")
    model = from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "offload")
    assert model.get_submodule(EXPERTS).down.weight.is_meta
    assert_same_logits(model, twin)


@pytest.mark.filterwarnings("ignore")
def test_lora(tmp_path):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        stacks = ["experts.gate_up_proj", "experts.down_proj"]
        config = peft.LoraConfig(
            target_modules=[], target_parameters=stacks, init_lora_weights=False
        )
        return peft.get_peft_model(model, config)

    twin = adapted(export(qwen3_moe(), tmp_path, IN_FP8, "nvfp4"))
    model = adapted(from_pretrained(tmp_path))
    assert_same_logits(model, twin)
    with pytest.raises(ValueError, match="cannot be merged into experts that have FP8"):
        merge_adapter(model)
    assert_same_logits(merge_adapter(dequantize_model(model)), twin)


@pytest.mark.parametrize(
    "options",
    [{"target_modules": "all-linear"}, {"target_modules": ["q_proj"], "modules_to_save": ["gate"]}],
    ids=["all-linear", "a trained router"],
)
def test_an_adapter_takes_no_part_of_the_experts_for_the_router(options, tmp_path):
    from tiny_adapters import peft, trained

    twin = export(qwen3_moe(), tmp_path, awq, "nvfp4")
    config = peft.LoraConfig(**options)
    assert_same_logits(trained(from_pretrained(tmp_path), config), trained(twin, config))


def test_an_expert_that_awq_never_reached(tmp_path):
    twin = export(qwen3_moe(), tmp_path, awq, "nvfp4")
    name, found = f"{EXPERTS}.2.down_proj.pre_quant_scale", []
    edit_tensors(tmp_path, lambda tensors: found.append(tensors.pop(name)))
    twin.get_submodule(EXPERTS).down_proj.data[2] /= found[0]
    assert_same_logits(from_pretrained(tmp_path), twin)


@pytest.mark.parametrize(
    ("name", "tensor", "words"),
    [
        ("weight", torch.full((32, 64), torch.nan).to(torch.float8_e4m3fn), "has a NaN"),
        ("weight", torch.ones(32, 32).to(torch.float8_e4m3fn), r"implies \[32, 64\]"),
        ("weight_scale", torch.ones(()), "must have one format"),
    ],
)
def test_wrong_tensor(name, tensor, words, tmp_path):
    export(qwen3_moe(), tmp_path, IN_FP8, "nvfp4")
    layer = f"{EXPERTS}.2.up_proj"
    edit_tensors(tmp_path, lambda tensors: tensors.update({f"{layer}.{name}": tensor}))
    with pytest.raises(ValueError, match=rf"{layer}\.weight in .*{words}"):
        from_pretrained(tmp_path)
