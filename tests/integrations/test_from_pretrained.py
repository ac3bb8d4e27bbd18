"""`from_pretrained` on good checkpoints, however they were saved."""

import codecs
import json
import pickle
import shutil

import pytest
import torch
from conftest import GOLDEN
from safetensors.torch import load_file
from tiny_models import (
    TOKENS,
    assert_same_logits,
    edit_json,
    edit_tensors,
    llama,
    logits,
    packed_names,
    transformers,
)
from vocabulary import assert_equal

from torch_fp4 import from_pretrained, quantize_model, save_pretrained

DENSE = ("ct_mxfp4a16_llama", "ct_nvfp4_llama", "modelopt_nvfp4_llama", "quark_mxfp4_llama")
EXPERTS = ("ct_nvfp4a16_qwen3moe", "gptoss_mxfp4", "modelopt_nvfp4_qwen3moe")
K_PROJ = "model.layers.0.self_attn.k_proj"


@pytest.fixture
def golden(load_golden, tmp_path):
    """Gives a copy of another library's checkpoint."""

    def copy_of(name):
        (tmp_path / name).mkdir()
        for path in (GOLDEN / "checkpoints" / name).iterdir():
            shutil.copyfile(path, tmp_path / name / path.name)
        return tmp_path / name

    return copy_of


@torch.no_grad()
def assert_expected_logits(model, folder):
    expected = load_file(folder / "expected.safetensors")
    actual = model(expected["input_ids"].to(model.device)).logits
    torch.testing.assert_close(actual.cpu(), expected["logits"], rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", DENSE)
def test_other_libraries_checkpoints(name, golden, load, device, tmp_path):
    folder = golden(name)
    model = load(folder, dtype=torch.float32, device_map=device)
    assert type(model) is transformers.LlamaForCausalLM
    assert not any(module.training for module in model.modules())
    assert len(packed_names(model)) == (13 if name in DENSE[::2] else 14)
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {device}
    assert_expected_logits(model, folder)
    save_pretrained(model, tmp_path / "again")
    assert_expected_logits(from_pretrained(tmp_path / "again"), folder)


def test_the_dtype_is_the_configs(golden):
    folder = golden("ct_nvfp4_llama")
    model = from_pretrained(folder)
    assert logits(model).dtype == torch.bfloat16
    assert_expected_logits(model.float(), folder)
    edit_json(folder / "config.json", lambda config: config.pop("dtype"))
    assert from_pretrained(folder).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("name", "file", "stored_name", "power"),
    [
        ("modelopt_nvfp4_llama", "model", "input_scale", 1),
        ("ct_nvfp4_llama", "model-00001-of-00002", "input_global_scale", -1),
    ],
)
def test_w4a4_on_request(name, file, stored_name, power, golden):
    folder = golden(name)
    stored = load_file(folder / f"{file}.safetensors")[f"{K_PROJ}.{stored_name}"]
    layer = from_pretrained(folder, quantize_x=True).get_submodule(K_PROJ)
    assert layer.quantize_x
    assert_equal(layer.input_global_scale, stored.reshape(()) ** power)


@pytest.mark.parametrize("name", EXPERTS)
def test_other_libraries_experts(name, golden, load, device, tmp_path):
    folder = golden(name)
    model = load(folder, dtype=torch.float32, device_map=device)
    assert "model.layers.1.mlp.experts" in packed_names(model)
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {device}
    assert_expected_logits(model, folder)
    save_pretrained(model, tmp_path / "again")
    assert_expected_logits(from_pretrained(tmp_path / "again"), folder)
    if not name.startswith("modelopt"):
        theirs, ours = (
            load_file(each / "model.safetensors") for each in (folder, tmp_path / "again")
        )
        assert {n: t.shape for n, t in ours.items()} == {n: t.shape for n, t in theirs.items()}
    assert logits(from_pretrained(folder, device=device)).dtype == torch.bfloat16


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["ct_nvfp4_llama", "modelopt_nvfp4_llama"])
def test_json_as_windows_saves_it(name, encoding, golden):
    folder = golden(name)
    edit_json(folder / "generation_config.json", lambda settings: settings.update(eos_token_id=7))
    if name.startswith("modelopt"):
        # As its older exports, which keep the settings in hf_quant_config.json alone.
        edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))
    for path in folder.glob("*.json"):
        path.write_text(
            json.dumps(json.loads(path.read_text()), indent=1), encoding, newline="\r\n"
        )
        assert path.read_bytes().startswith((codecs.BOM_UTF8, codecs.BOM_UTF16))
    model = from_pretrained(str(folder), dtype=torch.float32)
    assert model.generation_config.eos_token_id == 7
    assert_expected_logits(model, folder)


def test_modelopt_mxfp4(golden):
    folder = golden("quark_mxfp4_llama")  # the two write the same tensors
    settings = {"quant_method": "modelopt", "quant_algo": "MXFP4", "group_size": 32}
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=settings))

    def give_types(tensors):
        for name, dtype in (
            ("weight", torch.float4_e2m1fn_x2),
            ("weight_scale", torch.float8_e8m0fnu),
        ):
            tensors[f"{K_PROJ}.{name}"] = tensors[f"{K_PROJ}.{name}"].view(dtype)

    edit_tensors(folder, give_types)
    assert_expected_logits(from_pretrained(folder, dtype=torch.float32), folder)


def test_cache_scales_are_not_needed(golden, caplog):
    folder = golden("modelopt_nvfp4_llama")
    edit_tensors(folder, lambda tensors: tensors.update({f"{K_PROJ}.k_scale": torch.tensor(0.1)}))
    assert_expected_logits(from_pretrained(folder, dtype=torch.float32), folder)
    assert "The key-value cache is not quantised" in caplog.text


def test_the_model_outlives_its_files(golden):
    folder = golden("modelopt_nvfp4_llama")
    model, path = from_pretrained(folder), folder / "model.safetensors"
    expected = logits(model)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_equal(logits(model), expected)


def test_a_loaded_model_can_be_sent_to_another_process(tmp_path):
    # T5's encoder works on a copy of the config.
    config = transformers.T5Config(d_model=32, d_kv=8, d_ff=64, num_layers=1, vocab_size=80)
    save_pretrained(quantize_model(transformers.T5Model(config), "nvfp4"), tmp_path)
    model = from_pretrained(tmp_path)
    assert_equal(pickle.loads(pickle.dumps(model)).encoder(TOKENS)[0], model.encoder(TOKENS)[0])


def test_a_hub_name_fetches_only_what_is_needed(golden, tmp_path, monkeypatch):
    remote, snapshot, revisions = golden("ct_nvfp4_llama"), tmp_path / "c0ffee", []
    snapshot.mkdir()

    def download(name, revision, allow_patterns, token, cache_dir):
        assert (name, token, cache_dir) == ("someone/model", "secret", tmp_path)
        revisions.append(revision)
        for path in (path for pattern in allow_patterns for path in remote.glob(pattern)):
            (snapshot / path.name).symlink_to(path)
        return str(snapshot)

    monkeypatch.setattr("torch_fp4._checkpoints.folder.snapshot_download", download)
    model = from_pretrained(
        "someone/model", revision="v1", token="secret", cache_dir=tmp_path, dtype=torch.float32
    )
    assert_expected_logits(model, remote)
    assert model.name_or_path == "someone/model"
    assert (revisions[0], set(revisions[1:])) == ("v1", {"c0ffee"})
    left = {path.name for path in remote.iterdir()} - {path.name for path in snapshot.iterdir()}
    assert left == {"expected.safetensors", "recipe.yaml"}


def test_remote_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.syspath_prepend(tmp_path / "m")
    model, folder, witness = quantize_model(llama(), "mxfp4"), tmp_path / "own", tmp_path / "ran"
    save_pretrained(model, folder)
    (folder / "own.py").write_text(
        "import transformers\n"
        f"open({str(witness)!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig): model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM): config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(folder / "config.json", lambda config: config.update(auto_map=classes))
    assert type(from_pretrained(folder)) is transformers.LlamaForCausalLM
    edit_json(folder / "config.json", lambda config: config.update(model_type="own"))
    with pytest.raises(ValueError, match="own code, which runs only with trust_remote_code"):
        from_pretrained(folder)
    assert not witness.exists()
    trusted = from_pretrained(folder, trust_remote_code=True)
    assert type(trusted).__name__ == "Model"
    assert witness.exists()
    assert_same_logits(trusted, model)


def test_a_config_cannot_choose_the_attention_code(golden):
    folder = golden("quark_mxfp4_llama")
    edit_json(folder / "config.json", lambda config: config.update(attn_implementation="eager"))
    assert from_pretrained(folder).config._attn_implementation == "sdpa"


def test_lora_and_a_static_cache(tmp_path, device):
    peft = pytest.importorskip("peft")
    save_pretrained(quantize_model(llama(), "nvfp4"), tmp_path / "base")
    model, tokens = from_pretrained(tmp_path / "base", device=device), TOKENS.to(device)
    static = {"cache_implementation": "static", "disable_compile": True}
    assert_equal(*(model.generate(tokens, max_new_tokens=4, **how) for how in (static, {})))

    plain = logits(model)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    assert sum(each.requires_grad for each in adapted.parameters()) == 2 * 14
    assert not torch.allclose(logits(adapted), plain, atol=0.1)
    adapted.save_pretrained(tmp_path / "adapter")
    again = from_pretrained(tmp_path / "base", device=device)
    assert_same_logits(peft.PeftModel.from_pretrained(again, tmp_path / "adapter"), adapted)


@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_a_variant(shard_size, load, tmp_path):
    usual, other = (quantize_model(llama(), "nvfp4") for _ in range(2))
    usual.save_pretrained(tmp_path)
    other.save_pretrained(tmp_path, variant="tuned", max_shard_size=shard_size)
    assert_same_logits(load(tmp_path, variant="tuned"), other)
    assert_same_logits(load(tmp_path), usual)
    with pytest.raises(OSError, match=r"model\.absent\.safetensors"):
        load(tmp_path, variant="absent")
    with pytest.raises(ValueError, match="variant must be a part of a file's name"):
        from_pretrained(tmp_path, variant="/../tuned")
