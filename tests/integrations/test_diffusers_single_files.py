"""diffusers' `from_single_file`, on files under their makers' names."""

import json

import pytest
import torch
from exporters import fp8
from safetensors.torch import load_file
from tiny_diffusion import (
    FAMILIES,
    as_tensor,
    assert_same_sample,
    diffusers,
    flux,
    flux2,
    qwen_image,
    wan,
    write_single_file,
)
from tiny_models import packed_names
from vocabulary import assert_equal

from torch_fp4 import quantize_model
from torch_fp4.integrations.diffusers import Fp4Config

LAYER = "transformer_blocks.0.attn.to_q"


@pytest.fixture(autouse=True)
def _flux_of_any_width(monkeypatch):
    """diffusers' converter splits FLUX.1's `linear1` at the real model's width."""
    split = torch.split

    def scaled(tensor, sizes, dim=0):
        if sizes == (3072, 3072, 3072, 4 * 3072):
            sizes = [len(tensor) // 7 * share for share in (1, 1, 1, 4)]
        return split(tensor, sizes, dim)

    monkeypatch.setattr(torch, "split", scaled)


def load(twin, path, layout=None, **options):
    if layout:
        options["quantization_config"] = Fp4Config(layout=layout)
    return type(twin).from_single_file(str(path), config=str(path.parent), **options)


@pytest.mark.parametrize("make", FAMILIES)
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("comfyui", {"marks": "header", "prefix": "model.diffusion_model."}),
        ("comfyui", {"marks": "tensors", "only": "blocks"}),
        ("comfyui", {}),  # these two are told apart by the padding of their scales
        ("modelopt", {}),
    ],
)
def test_both_layouts(make, layout, options, tmp_path, device):
    twin, inputs = make()
    path = write_single_file(twin, tmp_path, layout, **options)
    loaded = load(twin, path, device=device)
    path.write_bytes(bytes(path.stat().st_size))
    assert len(packed_names(loaded)) >= 10
    assert_same_sample(loaded, twin, inputs)
    loaded.save_pretrained(tmp_path / "saved")
    assert_same_sample(type(twin).from_pretrained(tmp_path / "saved"), twin, inputs)


@pytest.mark.parametrize("layout", ["comfyui", "modelopt"])
def test_an_ambiguous_file_needs_its_layout(layout, tmp_path):
    twin, inputs = flux2(width=128)
    path = write_single_file(twin, tmp_path, layout, only="blocks")
    with pytest.raises(ValueError, match=r'does not say .*=Fp4Config\(layout="comfyui"\)'):
        load(twin, path)
    assert_same_sample(load(twin, path, layout), twin, inputs)


def declare_modelopt(tensors, metadata):
    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    metadata["quantization_config"] = json.dumps(settings)


@pytest.mark.parametrize(
    ("layout", "options", "other"),
    [
        ("comfyui", {"marks": "header"}, "modelopt"),
        ("comfyui", {"marks": "tensors"}, "modelopt"),
        ("modelopt", {"edit": declare_modelopt}, "comfyui"),
    ],
)
def test_a_file_that_says_its_layout_is_believed(layout, options, other, tmp_path):
    twin, inputs = flux2(width=128)
    path = write_single_file(twin, tmp_path, layout, only="blocks", **options)
    assert_same_sample(load(twin, path), twin, inputs)
    with pytest.raises(ValueError, match=f"has the layout '{layout}'"):
        load(twin, path, other)


def test_a_file_with_both_marks_needs_its_layout(tmp_path):
    twin, inputs = flux2()
    path = write_single_file(twin, tmp_path, "comfyui", marks="header", edit=declare_modelopt)
    with pytest.raises(ValueError, match="does not say"):
        load(twin, path)
    assert_same_sample(load(twin, path, "comfyui"), twin, inputs)


def test_padded_layers_and_float32_ones(tmp_path, caplog):
    twin, inputs = wan(text_dim=24, out_channels=3)
    path = write_single_file(twin, tmp_path, "comfyui", marks="header")
    loaded = load(twin, path)
    assert "proj_out" in packed_names(loaded)
    assert "(in_features is not a multiple of 16): condition_embedder.text_embedder" in caplog.text
    assert_same_sample(loaded, twin, inputs)
    name = "condition_embedder.time_embedder.linear_2.weight"
    kept = load(twin, path, torch_dtype=torch.bfloat16).get_parameter(name)
    torch.testing.assert_close(kept, twin.get_parameter(name), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("scaling", "width", "format"),
    [
        ("tensor", 32, "fp8_tensor"),
        ("channel", 32, "fp8_channel"),
        ("block", 256, "fp8_block"),
        ("block", 192, None),  # k's rows lie in two blocks
    ],
)
def test_fp8_layers_stay_fp8(scaling, width, format, device, tmp_path, caplog):
    def edit(tensors, _):
        layer = "double_blocks.0.img_attn.qkv"
        stored, values = fp8(f"{layer}.weight", (3 * width, width), scaling)
        tensors |= stored
        tensors[f"{layer}.input_scale"] = torch.tensor(0.5)
        tensors[f"{layer}.comfy_quant"] = as_tensor({"format": "float8_e4m3fn"})
        for name, rows in zip("qkv", values.chunk(3), strict=True):
            twin.get_parameter(f"transformer_blocks.0.attn.to_{name}.weight").copy_(rows)

    twin, inputs = flux2(width)
    path = write_single_file(twin, tmp_path, "comfyui", marks="tensors", only="mlp", edit=edit)
    model = load(twin, path).to(device)
    assert getattr(model.transformer_blocks[0].attn.to_k, "format", None) == format
    assert ("within a block of FP8 scales" in caplog.text) == (format is None)
    assert_same_sample(model, twin, inputs)
    model.save_pretrained(tmp_path / "again")
    again = type(twin).from_pretrained(tmp_path / "again").to(device)
    ours, theirs = (each.transformer_blocks[0].attn.state_dict() for each in (again, model))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)

    # A state from when these layers were expanded on loading.
    layers = tuple(f"transformer_blocks.0.attn.to_{name}." for name in "qkv")
    state = {key: each for key, each in model.state_dict().items() if not key.startswith(layers)}
    state |= {key: each for key, each in twin.state_dict().items() if key.startswith(layers)}
    again.load_state_dict(state)
    assert type(again.transformer_blocks[0].attn.to_k) is torch.nn.Linear
    assert_same_sample(again, twin, inputs)


@pytest.mark.parametrize("name", ["input_quantizer._pre_quant_scale", "lora_down.weight"])
def test_a_tensor_that_the_converter_would_drop_is_refused(name, tmp_path):
    def edit(tensors, _):
        tensors[f"double_blocks.0.img_attn.qkv.{name}"] = torch.full((32,), 2.0)

    twin, _ = flux()
    with pytest.raises(ValueError, match=rf"img_attn\.qkv\.{name} in "):
        load(twin, write_single_file(twin, tmp_path, "modelopt", edit=edit))


def test_a_state_dict_among_a_pipelines_other_parts(tmp_path):
    twin, inputs = qwen_image()
    path = write_single_file(
        twin, tmp_path, "comfyui", marks="tensors", prefix="model.diffusion_model."
    )
    state = load_file(path) | {"text_encoders.a.weight": torch.ones(2).to(torch.float8_e4m3fn)}
    assert_same_sample(type(twin).from_single_file(state, config=str(tmp_path)), twin, inputs)


def test_a_pipeline_from_a_single_file(tmp_path):
    twin, inputs = flux()
    absent = dict.fromkeys(("vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    diffusers.FluxPipeline(scheduler, transformer=twin, **absent).save_pretrained(tmp_path / "p")
    path = write_single_file(twin, tmp_path, "comfyui", marks="tensors")
    pipeline = diffusers.FluxPipeline.from_single_file(
        str(path), config=str(tmp_path / "p"), **absent
    )
    assert packed_names(pipeline.transformer)
    assert_same_sample(pipeline.transformer, twin, inputs)


def test_the_default_config_follows_the_weights_shapes(tmp_path, monkeypatch):
    twin = diffusers.FluxTransformer2DModel.from_config(
        dict(flux()[0].config, _use_default_values=[]), in_channels=384, guidance_embeds=True
    )
    path, asked = write_single_file(twin, tmp_path, "comfyui"), []

    def load_config(pretrained_model_name_or_path, subfolder, **_):
        asked.append(f"{pretrained_model_name_or_path}/{subfolder}")
        return dict(twin.config)

    monkeypatch.setattr(type(twin), "load_config", load_config)
    assert "x_embedder" in packed_names(type(twin).from_single_file(path))
    assert asked == ["black-forest-labs/FLUX.1-Fill-dev/transformer"]


def test_a_layer_may_ask_to_stay_weight_only(tmp_path):
    def edit(tensors, _):
        mark = {"format": "nvfp4", "full_precision_matrix_mult": True}
        tensors[f"{LAYER}.comfy_quant"] = as_tensor(mark)

    twin, _ = qwen_image()
    path = write_single_file(twin, tmp_path, "comfyui", marks="tensors", edit=edit)
    loaded = load(twin, path, quantization_config=Fp4Config(quantize_x=True))
    names = packed_names(loaded)
    assert [name for name in names if not loaded.get_submodule(name).quantize_x] == [LAYER]


def test_precision(tmp_path):
    twin, _ = qwen_image()
    path = write_single_file(twin, tmp_path, "comfyui", marks="tensors")
    loaded = load(twin, path, quantization_config=Fp4Config(precision="fp8"))
    assert {loaded.get_submodule(name).precision for name in packed_names(loaded)} == {"fp8"}


@pytest.mark.parametrize("make", FAMILIES)
def test_a_float_file(make, tmp_path):
    twin, _ = make()
    path = write_single_file(twin, tmp_path, None)
    assert_equal(load(twin, path).state_dict(), twin.state_dict())
    packed = load(twin, path, quantization_config=Fp4Config())
    assert_equal(packed.state_dict(), quantize_model(twin, "nvfp4").state_dict())


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_the_file_of_a_saved_folder(format, tmp_path):
    model, inputs = flux()
    quantize_model(model, format).save_pretrained(tmp_path)
    loaded = load(model, tmp_path / "diffusion_pytorch_model.safetensors")
    assert_same_sample(loaded, model, inputs)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("pre_quant_scale", torch.ones(32), "pre_quant_scale"),
        ("comfy_quant", as_tensor({"format": "mxfp8"}), "mxfp8"),
        ("comfy_quant", as_tensor({"format": "int8_tensorwise"}), "int8_tensorwise"),
        ("comfy_quant", as_tensor({"format": "nvfp4", "convrot": True}), "convrot"),
        ("comfy_quant", torch.zeros(2**17, dtype=torch.uint8), "at most 65536 bytes"),
        ("weight_scale", torch.zeros(32, 2).to(torch.float8_e4m3fn), "in ComfyUI's layout"),
        ("weight_scale", torch.full((128, 4), -1.0).to(torch.float8_e4m3fn), "negative"),
        ("weight_scale_2", None, "weight_scale_2 is missing"),
        ("bias", None, f"has no {LAYER}.bias"),
    ],
)
def test_refusals(name, tensor, message, tmp_path):
    def edit(tensors, _):
        tensors[f"{LAYER}.{name}"] = tensor
        if tensor is None:
            del tensors[f"{LAYER}.{name}"]

    twin, _ = qwen_image()
    path = write_single_file(twin, tmp_path, "comfyui", marks="tensors", edit=edit)
    with pytest.raises(ValueError, match=message) as refusal:
        load(twin, path)
    assert str(path) in str(refusal.value)
