"""A damaged diffusion checkpoint loads or is refused by name, within a cap on time and memory."""

import json
import shutil
from functools import partial
from random import Random

import mutations
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from test_fuzz import fault_in
from tiny_diffusion import FAMILIES, flux2, qwen_image, wan, write_single_file
from tiny_models import edit_json

import torch_fp4.integrations.diffusers  # noqa: F401
from torch_fp4 import quantize_model

WEIGHTS = "diffusion_pytorch_model.safetensors"


def damage_tensors(random, path):
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
        metadata = file.metadata()
    change = mutations.damage_tensors(random, tensors)
    save_file(tensors, path, metadata)
    return change


def damage_marks(random, path):
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
        text = (file.metadata() or {}).get("_quantization_metadata", '{"layers": {}}')
    marks = path.with_suffix(".json")
    marks.write_text(text)
    change = mutations.damage_json(random, marks)
    save_file(tensors, path, {"_quantization_metadata": marks.read_text()})
    return change


def damage_config(random, folder):
    """It still declares FP4 afterwards, as any other checkpoint is diffusers' to refuse."""

    def declare(config):
        settings = config.get("quantization_config")
        config["quantization_config"] = (settings if isinstance(settings, dict) else {}) | {
            "quant_method": "compressed-tensors",
            "format": "nvfp4-pack-quantized",
        }

    change = mutations.damage_json(random, folder / "config.json")
    edit_json(folder / "config.json", declare)
    return change


def damage_index(random, folder):
    with safe_open(folder / WEIGHTS, "pt") as file:
        names = file.offset_keys()
    (folder / WEIGHTS).rename(folder / "shard.safetensors")
    index = folder / f"{WEIGHTS}.index.json"
    files = dict.fromkeys(names[:3], "shard.safetensors")
    index.write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return random.choice([mutations.damage_bytes, mutations.damage_json])(random, index)


def faults_of(originals, damage, folder, random, examples):
    """`originals` are pairs of a folder and the function that loads a copy of it."""
    for _ in range(examples):
        original, load = random.choice(originals)
        change = damage(random, shutil.copytree(original, folder))
        if fault := fault_in(load, folder):
            yield f"{original.name} with {change}: {fault}"
        shutil.rmtree(folder)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    torch.manual_seed(0)
    originals = []
    for make in FAMILIES:
        model, folder = quantize_model(make()[0], "nvfp4"), tmp_path_factory.mktemp(make.__name__)
        model.save_pretrained(folder)
        type(model).from_pretrained(folder)  # so that no import counts against the cap
        originals.append((folder, type(model).from_pretrained))
    return originals


@pytest.fixture(scope="module")
def single_files(tmp_path_factory):
    def load(kind, folder):
        return kind.from_single_file(folder / "single.safetensors", config=str(folder))

    torch.manual_seed(0)
    originals = []
    for make, layout, marks in (
        (flux2, "comfyui", "header"),
        (qwen_image, "comfyui", "tensors"),
        (wan, "modelopt", None),
    ):
        model, folder = make()[0], tmp_path_factory.mktemp(make.__name__)
        write_single_file(model, folder, layout, marks=marks)
        load(type(model), folder)
        originals.append((folder, partial(load, type(model))))
    return originals


FOLDER_DAMAGE = {
    "config": damage_config,
    "index": damage_index,
    "header": lambda random, folder: mutations.damage_safetensors_header(random, folder / WEIGHTS),
    "tensors": lambda random, folder: damage_tensors(random, folder / WEIGHTS),
}


@pytest.mark.examples(12)
@pytest.mark.parametrize("part", FOLDER_DAMAGE)
def test_folder(part, folders, tmp_path, seed, examples):
    faults = list(faults_of(folders, FOLDER_DAMAGE[part], tmp_path / "a", Random(seed), examples))
    assert not faults, "\n".join(faults)


@pytest.mark.examples(12)
@pytest.mark.parametrize(
    "damage", [mutations.damage_safetensors_header, damage_marks, damage_tensors]
)
def test_single_file(damage, single_files, tmp_path, seed, examples):
    def damage_file(random, folder):
        return damage(random, folder / "single.safetensors")

    faults = list(faults_of(single_files, damage_file, tmp_path / "a", Random(seed), examples))
    assert not faults, "\n".join(faults)
