"""A damaged checkpoint loads or is refused by name, within a cap on time and memory."""

import dataclasses
import json
import re
import shutil
from random import Random

import exporters
import mutations
import pytest
import torch
from test_gguf import gguf, records, write
from tiny_models import (
    edit_json,
    edit_tensors,
    gpt2,
    gpt_oss,
    llama,
    mixtral,
    qwen3_moe,
    transformers,
)
from vocabulary import FORMATS

from torch_fp4 import from_pretrained, load_gguf, quantize_model, save_pretrained

INDEX = "model.safetensors.index.json"
# Keys that transformers reads, although these models' files do not have them.
CONFIG_KEYS = (
    *(field.name for field in dataclasses.fields(transformers.PreTrainedConfig)),
    *("auto_map", "layer_types", "num_labels", "rope_scaling", "text_config", "torch_dtype"),
)
GENERATION_KEYS = tuple(vars(transformers.GenerationConfig()))


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    torch.manual_seed(0)
    small, folders = {"num_hidden_layers": 1}, []
    for model in (
        quantize_model(llama(**small), "nvfp4"),
        quantize_model(gpt2(), "mxfp4"),
        quantize_model(qwen3_moe(**small), "nvfp4"),
        quantize_model(qwen3_moe(**small), "mxfp4", skip="experts"),
        quantize_model(gpt_oss(**small), "mxfp4", skip="self_attn"),
    ):
        folders.append(tmp_path_factory.mktemp("original"))
        save_pretrained(model, folders[-1])
        from_pretrained(folders[-1])  # so that no import counts against the cap
    for exporter, scaling in ((exporters.modelopt, "channel"), (exporters.awq, "mx")):
        folders.append(tmp_path_factory.mktemp("original"))
        mixed = exporters.beside_fp8(exporter, scaling)
        exporters.export(llama(**small), folders[-1], mixed, "nvfp4")
    folders.append(tmp_path_factory.mktemp("original"))
    exporters.export(llama(**small), folders[-1], exporters.compressed_tensors, "mxfp4")
    exporters.relabel(folders[-1], exporters.AUTO_ROUND)
    for exporter in (exporters.awq, exporters.beside_fp8(exporters.modelopt, "channel", "experts")):
        folders.append(tmp_path_factory.mktemp("original"))
        exporters.export(qwen3_moe(**small), folders[-1], exporter, "nvfp4")
    folders.append(tmp_path_factory.mktemp("original"))
    stacks = exporters.beside_fp8(exporters.modelopt, "tensor", "experts.gate_up")
    exporters.export(gpt_oss(**small), folders[-1], stacks, "nvfp4")
    folders.append(tmp_path_factory.mktemp("original"))
    tied, layers = llama(tie_word_embeddings=True, **small), re.compile(r".*(tokens|proj)\.weight")
    exporters.export(tied, folders[-1], exporters.compressed_tensors, "nvfp4", layers=layers)
    for make, groups in ((qwen3_moe, "R4"), (mixtral, "QuIP")):  # these two stay last
        folders.append(tmp_path_factory.mktemp("original"))
        exporters.rotated(make(**small), folders[-1], exporters.ROTATIONS[groups])
    return folders


def damage_config(random, folder):
    if random.random() < 0.1:
        return mutations.damage_bytes(random, folder / "config.json")
    return mutations.damage_json(random, folder / "config.json", CONFIG_KEYS)


def damage_transforms(random, folder):
    """Among all of a config's values, or of the tensors, chance would seldom pick these."""

    def damage_settings(config):
        groups = config["quantization_config"]["transform_config"]["config_groups"]
        changes.append(mutations.damage_tree(random, groups))

    def damage_matrices(tensors):
        names = [name for name in tensors if re.search(r"put\.|embed", name)]
        own = {name: tensors.pop(name) for name in names}
        changes.append(mutations.damage_tensors(random, own))
        tensors.update(own)

    changes = []
    if random.random() < 0.6:
        edit_json(folder / "config.json", damage_settings)
    else:
        edit_tensors(folder, damage_matrices)
    return changes[0]


def damage_generation_config(random, folder):
    return mutations.damage_json(random, folder / "generation_config.json", GENERATION_KEYS)


def damage_index(random, folder):
    names = []
    edit_tensors(folder, names.extend)
    (folder / "model.safetensors").rename(folder / "shard.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(names[:3], "shard.safetensors")}
    (folder / INDEX).write_text(json.dumps(index))
    return random.choice([mutations.damage_bytes, mutations.damage_json])(random, folder / INDEX)


def damage_header(random, folder):
    return mutations.damage_safetensors_header(random, folder / "model.safetensors")


def damage_tensors(random, folder):
    changes = []
    edit_tensors(folder, lambda tensors: changes.append(mutations.damage_tensors(random, tensors)))
    return changes[0]


def fault_in(read, path):
    """What is wrong with the way in which reading ends, if anything."""
    try:
        with mutations.capped():
            read(path)
    except (ValueError, FileNotFoundError) as error:
        return None if str(path) in str(error) else f"no file is named in {error!r:.200}"
    except (Exception, pytest.fail.Exception) as error:
        return f"{error!r:.200}"
    return None


@pytest.mark.examples(15)
@pytest.mark.parametrize(
    "damage",
    [
        *(damage_config, damage_generation_config, damage_index),
        *(damage_header, damage_tensors, damage_transforms),
    ],
)
def test_folder(damage, originals, tmp_path, seed, examples):
    random, faults = Random(seed), []
    for _ in range(examples):
        original = random.randrange(-2 if damage is damage_transforms else -len(originals), 0)
        folder = shutil.copytree(originals[original], tmp_path / "model")
        change = damage(random, folder)
        if fault := fault_in(from_pretrained, folder):
            faults.append(f"model {original} with {change}: {fault}")
        shutil.rmtree(folder)
    assert not faults, "\n".join(faults)


@pytest.mark.examples(250)
def test_gguf(tmp_path, seed, examples):
    format = FORMATS[seed % 2]
    path = write(tmp_path / "a.gguf", format, weight=records(format, 2, 3), scale=torch.ones(2))
    assert list(load_gguf(path)) == ["blk.0.up.weight"]
    original, header_bytes = path.read_bytes(), gguf.GGUFReader(path).data_offset
    random, faults = Random(seed), []
    for _ in range(examples):
        path.write_bytes(original)
        change = mutations.damage_bytes(random, path, header_bytes)
        if fault := fault_in(load_gguf, path):
            faults.append(f"{change}: {fault}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("excess", ["time", "memory"])
def test_the_cap_holds(excess, monkeypatch):
    def read(_):
        while excess == "time":
            pass
        try:
            torch.empty(2 * mutations.MEMORY_BYTES, dtype=torch.uint8)
        except RuntimeError:
            raise ValueError("file") from None

    monkeypatch.setattr(mutations, "CPU_SECONDS", 0.1)
    assert f"over the cap on {excess}" in fault_in(read, "file")
