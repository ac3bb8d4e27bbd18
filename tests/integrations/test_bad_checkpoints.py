"""What loading refuses, by either way in. Each message names the file or tensor, and the cause."""

import json
import shutil

import pytest
import torch
from mutations import capped
from safetensors.torch import load_file
from tiny_models import edit_json, edit_tensors, llama

from torch_fp4 import from_pretrained, quantize_model, save_pretrained

INDEX = "model.safetensors.index.json"
NV = "model.layers.0.mlp.up_proj"
MX = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Its first layer is NVFP4 and its second MXFP4."""
    path = tmp_path_factory.mktemp("original")
    save_pretrained(quantize_model(quantize_model(llama(), "nvfp4", skip="1"), "mxfp4"), path)
    return path


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def assert_refused(folder, *words, error=ValueError, load=from_pretrained, **options):
    with pytest.raises(error) as caught:
        load(folder, **options)
    for each in words:
        assert each in str(caught.value)


def shard(folder, listed_name, **more):
    names = load_file(folder / "model.safetensors").keys()
    (folder / "model.safetensors").rename(folder / "shard.safetensors")
    (folder / INDEX).write_text(
        json.dumps({"metadata": {}, "weight_map": dict.fromkeys(names, listed_name) | more})
    )


@pytest.mark.parametrize("kept", [0, 5, 300, -1])
def test_cut_off_file(folder, kept, load):
    shard(folder, "shard.safetensors")
    path = folder / "shard.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    assert_refused(folder, f"{path} is cut off", load=load)


@pytest.mark.parametrize("name", ["../outside", "sub/../../outside", "..\\outside", "{}/outside"])
def test_shard_outside_the_folder(folder, name, load):
    shutil.copy(folder / "model.safetensors", folder.parent / "outside.safetensors")
    shard(folder, name.format(folder.parent) + ".safetensors")
    assert_refused(folder, INDEX, "outside.safetensors', which leaves the folder", load=load)


@pytest.mark.parametrize(
    ("file", "error", "words"),
    [
        ("absent.safetensors", FileNotFoundError, "has no absent.safetensors"),
        ("shard.safetensors", ValueError, "shard.safetensors has no extra"),
        (f"{'a' * 300}.safetensors", FileNotFoundError, "has no aaa"),
        ("weights.bin", ValueError, "'weights.bin', not a safetensors file"),
        (7, ValueError, "must have a weight_map from tensors to file names"),
    ],
)
def test_wrong_index(folder, file, error, words, load):
    shard(folder, "shard.safetensors", extra=file)
    assert_refused(folder, INDEX, words, error=error, load=load)


def test_pickled_weights(folder, load):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_refused(folder, "pickled weights", error=(FileNotFoundError, ValueError), load=load)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (f"{NV}.weight_scale", "is missing"),
        (f"{NV}.weight_global_scale", "is missing"),
        (f"{MX}.weight_scale", "is missing"),
        ("model.norm.weight", "lacks"),
        ("lm_head.weight", "lacks"),
    ],
)
def test_missing_tensor(folder, name, words, load):
    edit_tensors(folder, lambda tensors: tensors.pop(name))
    assert_refused(folder, name, words, load=load)


@pytest.mark.parametrize(
    ("layer", "byte", "kind"),
    [(NV, 0x7F, "NaN"), (NV, 0xFF, "NaN"), (NV, 0xB8, "negative"), (MX, 0xFF, "NaN")],
)
def test_bad_scale_byte(folder, layer, byte, kind, load):
    name = f"{layer}.weight_scale"
    edit_tensors(folder, lambda tensors: tensors[name].view(torch.uint8)[5, 1].fill_(byte))
    assert_refused(folder, name, "model.safetensors", f"{kind} block scale", "at [5, 1]", load=load)


def bytes_of(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=torch.uint8).view(dtype)


@pytest.mark.parametrize(
    ("name", "tensor", "words"),
    [
        *(
            (f"{NV}.weight_global_scale", torch.tensor([value]), "must be positive and finite")
            for value in (0.0, -1.0, torch.inf, torch.nan, 1e-44)
        ),
        (f"{NV}.weight_global_scale", torch.ones(2), "must be one float, got F32 [2]"),
        (f"{NV}.weight_scale", bytes_of(96, 3), "F8_E4M3 [96, 4] (nvfp4) or U8 [96, 2] (mxfp4)"),
        (f"{NV}.weight_scale", torch.ones(96, 4), "got F32 [96, 4]"),
        (f"{MX}.weight_scale", bytes_of(96, 2, dtype=torch.float8_e4m3fn), "got F8_E4M3 [96, 2]"),
        (f"{NV}.weight_packed", bytes_of(1, 96, 32), "must have 2 dimensions"),
        (f"{NV}.pre_quant_scale", torch.ones(64), "AWQ"),
        (f"{NV}.weight_g_idx", torch.arange(64), "no part of a plain nvfp4 layer"),
        (f"{MX}.weight_global_scale", torch.ones(1), "no part of a plain mxfp4 layer"),
        (f"{NV}.bias", torch.ones(96), "has no place in the layer"),
        ("lm_head.weight", bytes_of(80, 64, dtype=torch.float8_e4m3fn), "(F8_E4M3 [80, 64])"),
        ("lm_head.weight", bytes_of(80, 64, dtype=torch.int8), "neither float nor packed"),
        ("lm_head.weight_scale", torch.ones(1), "neither float nor packed"),
    ],
)
def test_wrong_tensor(folder, name, tensor, words, load):
    edit_tensors(folder, lambda tensors: tensors.update({name: tensor}))
    assert_refused(folder, name, "model.safetensors", words, load=load)


@pytest.mark.parametrize(
    ("layer", "words"),
    [("model.norm", "belongs to a LlamaRMSNorm"), ("lm_head", "ties it to another weight")],
)
def test_a_weight_that_cannot_stay_packed(folder, layer, words, load):
    def pack(tensors):
        del tensors[f"{layer}.weight"]
        tensors[f"{layer}.weight_packed"] = bytes_of(80, 32)
        tensors[f"{layer}.weight_scale"] = bytes_of(80, 2)

    edit_tensors(folder, pack)
    edit_json(folder / "config.json", lambda config: config.update(tie_word_embeddings=True))
    assert_refused(folder, f"{layer}.weight_packed", words, load=load)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"intermediate_size": 128}, "implies [64, 128]"),
        ({"vocab_size": 10**12}, "implies [1000000000000, 64]"),
        ({"num_hidden_layers": 1}, "has no place in the LlamaForCausalLM"),
        ({"num_hidden_layers": 10**9}, "over the limit of 4096"),
        ({"vision_config": {"depth": 4097}}, "has depth = 4097, over the limit of 4096"),
        ({"num_local_experts": 2**16 + 1}, "over the limit of 65536"),
        ({"num_labels": 10**6}, "over the limit of 65536"),
    ],
)
def test_a_config_that_does_not_fit(folder, change, words, load):
    edit_json(folder / "config.json", lambda config: config.update(change))
    assert_refused(folder, "config.json", words, load=load)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"hidden_size": "wide"}, "is not a valid config"),
        ({"dtype": {"": {}}}, "dtype"),
        ({"hidden_act": "SILU"}, "KeyError('SILU')"),
        ({"model_type": "unheard-of"}, "has model_type 'unheard-of'"),
        ({"quantization_config": None}, "is not an FP4 checkpoint"),
        ({"quantization_config": "nvfp4"}, "as a JSON object"),
        ({"quantization_config": {"quant_method": "gptq"}}, "has quant_method 'gptq'"),
    ],
)
def test_wrong_config(folder, change, words):
    edit_json(folder / "config.json", lambda config: config.update(change))
    assert_refused(folder, "config.json", words)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            {"config_groups": {"g": {"weights": {"type": "int", "num_bits": 4}}}},
            "4-bit int weights",
        ),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse storage"),
        (
            {"transform_config": {"config_groups": {"v": {"apply": [{"location": "input"}]}}}},
            "run time",
        ),
        ({"config_groups": ["g"]}, "malformed"),
        (
            {"scale_layout": "swizzled"},
            "the quantisation setting 'scale_layout', which is not known",
        ),
    ],
)
def test_unsupported_settings(folder, change, words, load):
    change = change | {"format": "nvfp4-pack-quantized"}
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update(change))
    assert_refused(folder, "config.json", words, load=load)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_algo": "NVFP4_SVD"}, "quant_algo 'NVFP4_SVD'"),
        ({"quant_algo": "MXFP4", "weight_block_size": [64, 128]}, "weight_block_size [64, 128]"),
        ({"quant_algo": "MXFP4", "checkpoint_weight_scale_layout": "swizzled"}, "'swizzled'"),
        ({"quant_algo": "MXFP4", "swap_weight_nibbles": "yes"}, "swap_weight_nibbles = 'yes'"),
        ({"quant_method": "quark", "algo_config": [{"name": "rotation", "r4": True}]}, "rotation"),
        ({"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "int4"}}}, "int4"),
    ],
)
def test_unsupported_settings_of_other_exporters(tmp_path, settings, words):
    def rename(tensors):
        for name in list(tensors):
            tensors[name.removesuffix("_packed")] = tensors.pop(name)

    save_pretrained(quantize_model(llama(), "mxfp4"), tmp_path)
    edit_tensors(tmp_path, rename)
    edit_json(tmp_path / "config.json", lambda config: config.update(quantization_config=settings))
    assert_refused(tmp_path, "config.json", words)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
@pytest.mark.parametrize(
    ("content", "words"),
    [(b"", "not valid JSON"), (b'{"a": "\xe9"}', "not valid JSON"), (b"[]", "a JSON object")],
)
def test_broken_json(folder, name, content, words):
    (folder / name).write_bytes(content)
    assert_refused(folder, str(folder / name), words)


@pytest.mark.parametrize(("name", "limit"), [("config.json", 2**25), (INDEX, 2**27)])
def test_huge_json(folder, name, limit):
    shard(folder, "shard.safetensors")
    with (folder / name).open("wb") as file:
        file.truncate(limit + 1)
    assert_refused(folder, name, f"over the limit of {limit}")


@pytest.mark.parametrize("levels", [32, 33, 500, 10**6])
def test_deep_json(folder, levels):
    path, inner = folder / "config.json", levels - 1
    path.write_text(f'{{"notes": {"[" * inner}{"]" * inner}, {path.read_text()[1:]}')
    if levels <= 32:
        assert str(from_pretrained(folder).config.notes).count("[") == inner
    else:
        assert_refused(folder, "config.json is nested over the limit of 32 levels")


def test_too_many_shards(folder, load):
    shard(folder, "shard.safetensors", **{str(i): f"{i}.safetensors" for i in range(4096)})
    assert_refused(folder, INDEX, "names 4097 files, over the limit of 4096", load=load)


def test_a_skip_list_is_never_evaluated(folder):
    endless = {"ignore": ["re:((.*)*)*!", "re:("]}
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update(endless))
    with capped():
        assert from_pretrained(folder).get_submodule(NV).format == "nvfp4"


def test_a_layer_that_is_both_packed_and_float(folder, load):
    name = NV.removeprefix("model.") + ".weight"
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.ones(96, 64)}))
    assert_refused(folder, f"{NV}.weight both packed and in float", load=load)


def test_wrong_arguments(folder):
    assert_refused(str(folder / "absent"), "there is no folder", error=FileNotFoundError)
    assert_refused(folder.parent, "has no config.json", error=FileNotFoundError)
    assert_refused(folder / "config.json", "is a file", error=NotADirectoryError)
    assert_refused(folder, "dtype must be bfloat16, float16 or float32", dtype=torch.int8)
    assert_refused(folder, "dtype must be a torch.dtype, the name of one", dtype="bfloat")
    assert_refused(folder, "device_map must be given alone", device="meta", device_map="cpu")
    assert_refused(folder, "'atention'", error=TypeError, atention="eager")
    assert_refused(folder, "device must be one that torch can use, got 'auto'", device="auto")
