"""Each exporter's convention, on checkpoints that the tests write, by both ways in."""

import json
import resource

import exporters
import pytest
import torch
from exporters import compressed_tensors, export, keep_settings_apart, modelopt, quark
from safetensors.torch import load_file, save_file
from tiny_models import (
    assert_same_logits,
    edit_json,
    edit_tensors,
    gpt_oss,
    llama,
    mixtral,
    packed_names,
    qwen3_moe,
)

from torch_fp4._checkpoints.checkpoint import Checkpoint
from torch_fp4._checkpoints.folder import Folder

K_PROJ = "model.layers.0.self_attn.k_proj"
LAYER_FORMS = [
    (modelopt, "nvfp4"),
    (modelopt, "mxfp4"),
    (compressed_tensors, "nvfp4"),
    (compressed_tensors, "mxfp4"),
    (quark, "mxfp4"),
]


@pytest.mark.parametrize(("exporter", "format"), LAYER_FORMS)
@pytest.mark.parametrize(("make", "count"), [(llama, 14), (qwen3_moe, 10), (mixtral, 10)])
def test_layers(make, count, exporter, format, load, device, tmp_path):
    twin = export(make(), tmp_path, exporter, format)
    model = load(tmp_path, device_map=device)
    assert [model.get_submodule(name).format for name in packed_names(model)] == [format] * count
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {device}
    assert_same_logits(model, twin)
    if format == "nvfp4":
        assert model.get_submodule(K_PROJ).input_global_scale == 0.25


@pytest.mark.parametrize(
    ("exporter", "format", "count"),
    [(exporters.gpt_oss, "mxfp4", 2), (modelopt, "nvfp4", 10), (modelopt, "mxfp4", 10)],
)
def test_stacks(exporter, format, count, load, device, tmp_path):
    twin = export(gpt_oss(), tmp_path, exporter, format)
    model = load(tmp_path, device_map=device)
    assert len(packed_names(model)) == count
    assert_same_logits(model, twin)


@pytest.mark.parametrize("make", [llama, qwen3_moe, gpt_oss])
@pytest.mark.parametrize("file", ["config", "own", "both"])
def test_high_nibble_first(make, file, load, tmp_path):
    twin = export(make(), tmp_path, modelopt, "nvfp4", high_nibble_first=True)
    settings = {"quant_algo": "NVFP4"}  # older exports name no method
    if file == "config":
        settings["swap_weight_nibbles"] = True
    else:
        keep_settings_apart(tmp_path, swap_weight_nibbles=True)
    if file != "own":
        edit_json(tmp_path / "config.json", lambda each: each.update(quantization_config=settings))
    assert_same_logits(load(tmp_path), twin)


def test_more_shards_than_a_process_may_open(load, tmp_path):
    twin = export(qwen3_moe(), tmp_path, compressed_tensors, "nvfp4")
    tensors = load_file(tmp_path / "model.safetensors")
    file_of = {name: f"{index}.safetensors" for index, name in enumerate(tensors)}
    for name, file in file_of.items():
        save_file({name: tensors[name]}, tmp_path / file)
    (tmp_path / "model.safetensors").unlink()
    index = {"metadata": {}, "weight_map": file_of}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    assert len(file_of) > 128
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, limits[1]))
    try:
        model = load(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_same_logits(model, twin)


def test_a_checkpoint_says_how_each_layer_is_stored(tmp_path):
    export(llama(), tmp_path, modelopt, "nvfp4", only="mlp")

    def narrow(tensors):
        tensors[f"{K_PROJ}.weight"] = tensors[f"{K_PROJ}.weight"].to(torch.float8_e4m3fn)
        tensors[f"{K_PROJ}.weight_scale"] = torch.ones(())

    edit_tensors(tmp_path, narrow)
    checkpoint = Checkpoint.open(Folder.open(tmp_path))
    names = ("model.layers.0.mlp.up_proj", K_PROJ, "lm_head")
    assert [checkpoint.scheme_of(name) for name in names] == ["nvfp4", "fp8_tensor", "float"]
    assert [each.own_name for each in checkpoint.layers[K_PROJ].tensors] == [
        "weight",
        "weight_scale",
    ]
    assert {each.name for each in checkpoint.tensors} == set(
        load_file(tmp_path / "model.safetensors")
    )


def test_a_checkpoint_needs_no_framework(tmp_path, fresh_python):
    export(llama(), tmp_path, quark, "mxfp4")
    program = f"""
        import sys
        sys.modules["transformers"] = None
        from torch_fp4._checkpoints.checkpoint import Checkpoint, Folder
        print(Checkpoint.open(Folder.open({str(tmp_path)!r})).layers[{K_PROJ!r}].read().format)
    """
    assert fresh_python(program) == "mxfp4"
