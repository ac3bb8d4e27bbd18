"""Files that other FP4 libraries have misread in public. Each test names the report."""

import pytest
import torch
from tiny_models import edit_json, edit_tensors, llama
from vocabulary import UNIT_CODES, UNIT_SCALE, assert_all

from torch_fp4 import from_pretrained, layouts, load_gguf, quantize_model, save_pretrained

LAYER = "model.layers.0.mlp.up_proj"


@pytest.fixture
def folder(tmp_path):
    """A checkpoint of compressed-tensors in which LAYER alone is packed, and is all ones."""
    others = ["self_attn", "gate_proj", "down_proj"]
    model = quantize_model(llama(num_hidden_layers=1), "nvfp4", skip=others)
    layer = model.get_submodule(LAYER)
    layer.weight.fill_(UNIT_CODES)
    layer.weight_scale.fill_(UNIT_SCALE["nvfp4"])
    save_pretrained(model, tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize(
    ("name", "expected"), [("weight_global_scale", 16), ("weight_scale_2", 256)]
)
def test_a_global_scale_divides_or_multiplies_as_its_exporter_meant(device, folder, name, expected):
    """modular/modular 6600"""

    def store_four(tensors):
        del tensors[f"{LAYER}.weight_global_scale"]
        tensors[f"{LAYER}.{name}"] = torch.tensor(4.0)
        if name == "weight_scale_2":
            tensors[f"{LAYER}.weight"] = tensors.pop(f"{LAYER}.weight_packed")

    edit_tensors(folder, store_four)
    if name == "weight_scale_2":
        modelopt = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
        edit_json(folder / "config.json", lambda config: config.update(modelopt))
    model = from_pretrained(folder, device=device)
    save_pretrained(model, folder.with_name("again"))
    for each in (model, from_pretrained(folder.with_name("again"), device=device)):
        assert_all(each.get_submodule(LAYER)(torch.ones(64, device=device)), expected)


def test_three_orders_of_nibbles(device, tmp_path):
    """kekzl/imp 567"""
    from test_gguf import write  # it skips without the gguf package

    record = torch.tensor([[127, 0x21] + [0] * 15], dtype=torch.uint8)
    (gguf,) = load_gguf(write(tmp_path / "a.gguf", "mxfp4", weight=record)).values()

    def values(codes):
        weight = codes.to(device), record[:, :1].to(device)
        w = torch.ops.fp4.gemm(torch.eye(32, device=device), *weight).flatten().tolist()
        return {index: value for index, value in enumerate(w) if value}

    assert values(record[:, 1:]) == {0: 0.5, 1: 1}
    assert values(layouts.swap_nibbles(record[:, 1:])) == {0: 1, 1: 0.5}
    assert values(gguf.codes) == {0: 0.5, 16: 1}


def test_an_fp8_layer_beside_packed_and_float_ones_keeps_its_scale(folder):
    """unslothai/llama.cpp 195"""
    fp8 = "model.layers.0.mlp.down_proj"

    def narrow(tensors):
        tensors[f"{fp8}.weight"] = torch.ones(64, 96).to(torch.float8_e4m3fn)
        tensors[f"{fp8}.weight_scale"] = torch.tensor([0.25])

    def declare(config):
        group = {"targets": [fp8], "weights": {"type": "float", "num_bits": 8}}
        config["quantization_config"]["config_groups"]["fp8"] = group

    edit_tensors(folder, narrow)
    edit_json(folder / "config.json", declare)
    assert_all(from_pretrained(folder).get_submodule(fp8)(torch.ones(96)), 24)
