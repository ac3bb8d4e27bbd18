"""`save_pretrained`: what it writes, who can read that, and what an interruption leaves."""

import copy
import json
from pathlib import Path

import pytest
import tiny_models
import torch
from safetensors.torch import load_file
from tiny_models import assert_same_logits, files_in, llama, logits, packed_names, transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from vocabulary import assert_equal, each_format

from torch_fp4 import from_pretrained, fuse_projections, quantize_model, save_pretrained

MODELS = {
    "llama": lambda: llama(attention_bias=True, tie_word_embeddings=True),
    "gpt2": tiny_models.gpt2,
    "float_experts": lambda: tiny_models.qwen3_moe(hidden_act="prelu"),
    "llava": tiny_models.llava,
}


def assert_same_state(actual, expected):
    actual, expected = actual.state_dict(), expected.state_dict()
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        one_ulp = 2**-23 if name.endswith("global_scale") else 0
        torch.testing.assert_close(actual[name], tensor, rtol=one_ulp, atol=0)


@each_format
@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_round_trip(format, make, tmp_path):
    model = quantize_model(make(), format)
    settings = model.config.to_dict()
    save_pretrained(model, tmp_path / "new" / "folder")
    assert model.config.to_dict() == settings
    loaded = from_pretrained(tmp_path / "new" / "folder")
    assert_same_state(loaded, model)
    assert_same_logits(loaded, model)
    assert len(list(loaded.parameters())) == len(list(model.parameters()))
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["folder"]
    assert len({path.stat().st_mode for path in (tmp_path / "new" / "folder").iterdir()}) == 1


@pytest.mark.parametrize("formats", [["nvfp4"], ["mxfp4"], ["nvfp4", "mxfp4"]], ids="+".join)
@pytest.mark.parametrize("quantize_x", [False, True])
def test_compressed_tensors_reads_it(formats, quantize_x, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = llama(attention_bias=True).bfloat16()
    for format, skip in zip(formats, ["mlp", "o_proj"], strict=False):
        quantize_model(model, format, skip=skip, quantize_x=quantize_x)
    layers = {name: model.get_submodule(name) for name in packed_names(model)}
    for layer in layers.values():
        layer.input_global_scale = torch.tensor(0.004) if layer.format == "nvfp4" else None
    save_pretrained(model, tmp_path)

    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(report.values())
    assert logits(theirs).isfinite().all()  # the first call expands the weights
    x = torch.randn(5, 96).bfloat16()
    for name, ours in layers.items():
        actual, expected = (
            each(x[:, : ours.in_features]) for each in (theirs.get_submodule(name), ours)
        )
        # They round weights to bfloat16, and with them a few activations the other way.
        assert (actual - expected).norm() / expected.norm() < (0.04 if quantize_x else 0.01)
    if quantize_x:
        assert_same_state(from_pretrained(tmp_path), model)


def test_weights_that_the_family_stores_stacked(tmp_path):
    """Its checkpoints have one float weight for q, k and v, which transformers splits."""
    sizes = {key: tiny_models.SIZES[key] for key in ("hidden_size", "num_attention_heads")}
    config = transformers.NomicBertConfig(num_hidden_layers=1, vocab_size=80, **sizes)
    model = quantize_model(transformers.NomicBertModel(config), "mxfp4")
    save_pretrained(model, tmp_path)
    assert_same_state(from_pretrained(tmp_path), model)

    def stack(tensors):
        for key in ("weight_packed", "weight_scale"):
            parts = [tensors.pop(f"layers.0.self_attn.{each}_proj.{key}") for each in "qkv"]
            tensors[f"encoder.layers.0.attn.Wqkv.{key}"] = torch.cat(parts)

    tiny_models.edit_tensors(tmp_path, stack)
    with pytest.raises(ValueError, match=r"Wqkv\.weight_packed .* must rearrange that weight"):
        from_pretrained(tmp_path)


def test_w4a4_with_no_input_scale_is_saved_as_weight_only(tmp_path, caplog):
    save_pretrained(quantize_model(llama(), "nvfp4", quantize_x=True), tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert settings["config_groups"]["group_0"]["input_activations"] is None
    assert "load them with quantize_x=True" in caplog.text


def deepseek():
    sizes = {"q_lora_rank": 32, "kv_lora_rank": 32, "num_key_value_heads": 4}
    config = transformers.DeepseekV3Config(**tiny_models.SIZES | sizes)
    return transformers.DeepseekV3ForCausalLM(config).eval()


@pytest.mark.parametrize(
    ("make", "skip", "fused"),
    [
        (llama, "mlp", ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
        (llama, "self_attn", ["mlp.gate_proj", "mlp.up_proj"]),
        (deepseek, "mlp", ["self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa"]),
        (tiny_models.qwen3_moe, "self_attn", ["mlp.experts.1.gate_proj", "mlp.experts.1.up_proj"]),
    ],
)
def test_what_vllm_fuses_has_one_global_scale(make, skip, fused, tmp_path, caplog):
    def distinct_scales(**options):
        save_pretrained(
            quantize_model(make(), "nvfp4", skip=skip, **options), tmp_path, overwrite=True
        )
        stored = load_file(tmp_path / "model.safetensors")
        return len({float(stored[f"model.layers.0.{name}.weight_global_scale"]) for name in fused})

    assert distinct_scales() == 1
    assert "vLLM" not in caplog.text
    assert distinct_scales(share_global_scales=False) == len(fused)
    assert "vLLM will give wrong results" in caplog.text


@each_format
def test_a_fused_model_is_saved_unfused(format, tmp_path, device):
    model = quantize_model(llama(attention_bias=True).to(device), format)
    save_pretrained(model, tmp_path / "apart")
    save_pretrained(fuse_projections(model), tmp_path / "fused")
    assert files_in(tmp_path / "fused") == files_in(tmp_path / "apart")


def test_the_models_own_method_writes_shards_that_load(tmp_path):
    model = quantize_model(llama(), "nvfp4")
    model.save_pretrained(tmp_path, max_shard_size=10_000)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_same_state(from_pretrained(tmp_path), model)


def test_generation_settings_are_kept(tmp_path):
    model = quantize_model(llama(), "nvfp4")
    model.generation_config.temperature = 0.6  # transformers will not save it without do_sample
    save_pretrained(model, tmp_path)
    assert from_pretrained(tmp_path).generation_config.temperature == 0.6


@pytest.fixture
def occupied(tmp_path):
    """A folder with a sharded checkpoint and a file of the user's."""
    quantize_model(llama(), "nvfp4").save_pretrained(tmp_path / "old", max_shard_size=50_000)
    (tmp_path / "old" / "notes.txt").write_text("mine")
    return tmp_path / "old"


def test_overwriting_must_be_asked_for(occupied):
    model, before = quantize_model(llama(), "mxfp4"), files_in(occupied)
    with pytest.raises(FileExistsError, match="is not empty"):
        save_pretrained(model, occupied)
    assert files_in(occupied) == before
    save_pretrained(model, occupied, overwrite=True)
    assert sorted(files_in(occupied)) == [
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "notes.txt",
    ]
    assert_same_state(from_pretrained(occupied), model)


@pytest.mark.parametrize("name", ["old", "new"])
def test_interrupted_while_writing(occupied, name, tmp_path, monkeypatch):
    def write_half(tensors, path, **_):
        Path(path).write_bytes(b"half")
        raise KeyboardInterrupt

    model, before = from_pretrained(occupied), files_in(tmp_path)
    monkeypatch.setattr("transformers.modeling_utils.safe_save_file", write_half)
    with pytest.raises(KeyboardInterrupt):
        save_pretrained(model, tmp_path / name, overwrite=True)
    assert files_in(tmp_path) == before


def test_interrupted_at_every_step_of_replacing(occupied, monkeypatch):
    model, before, rename = from_pretrained(occupied), files_in(occupied), Path.rename
    moves = len(before) - 1 + 3  # all but the notes leave, and three files arrive
    for fatal in range(moves):
        steps = iter(range(2 * moves + 1))

        def rename_then_fail(source, destination, fatal=fatal, steps=steps):
            rename(source, destination)
            if next(steps) == fatal:
                # Were the process killed here, a config would only ever be with a whole checkpoint.
                assert (occupied / "config.json").exists() == (fatal == moves - 1)
                raise KeyboardInterrupt

        monkeypatch.setattr(Path, "rename", rename_then_fail)
        with pytest.raises(KeyboardInterrupt):
            save_pretrained(model, occupied, overwrite=True)
        assert files_in(occupied) == before


def test_refusals_write_nothing(tmp_path):
    with pytest.raises(TypeError, match="must be a transformers model, got Sequential"):
        save_pretrained(torch.nn.Sequential(), tmp_path)
    with pytest.raises(ValueError, match="call quantize_model first"):
        save_pretrained(llama(), tmp_path)
    foreign = llama()
    foreign.hf_quantizer = object()
    with pytest.raises(ValueError, match="must have no other quantiser"):
        save_pretrained(quantize_model(foreign, "nvfp4"), tmp_path)
    model = quantize_model(llama(), "nvfp4")
    model.model.layers[1].mlp.up_proj.weight_global_scale = torch.linspace(1, 2, 96)
    with pytest.raises(ValueError, match=r"1\.mlp\.up_proj\.weight_global_scale differs by row"):
        save_pretrained(model, tmp_path)
    assert files_in(tmp_path) == {}


def save_by_method(model, folder, overwrite=True):
    model.save_pretrained(folder)


each_way = pytest.mark.parametrize("save", [save_pretrained, save_by_method])


@each_way
@pytest.mark.parametrize("part", ["model", "model.layers.1"])
def test_a_model_of_which_a_part_was_quantised(save, part, tmp_path):
    model = tiny_models.mixtral()
    quantize_model(model.get_submodule(part), "nvfp4")
    save(model, tmp_path)
    assert_same_state(from_pretrained(tmp_path), model)


@each_way
@pytest.mark.parametrize("wrap", [torch.compile, checkpoint_wrapper])
@pytest.mark.parametrize("part", ["model.layers.1", "model.layers.1.self_attn.o_proj"])
def test_a_model_with_a_wrapped_part(save, wrap, part, tmp_path):
    model = quantize_model(tiny_models.qwen3_moe(), "nvfp4")
    expected = copy.deepcopy(model)
    model.set_submodule(part, wrap(model.get_submodule(part)))
    save(model, tmp_path)
    assert_same_state(from_pretrained(tmp_path), expected)


@each_way
def test_a_family_whose_renamings_do_not_reverse(save, tmp_path):
    if not hasattr(transformers, "HYV4Config"):
        pytest.skip("this transformers has no HYV4")
    sizes = {"q_lora_rank": 32, "kv_lora_rank": 32, "moe_intermediate_size": 32}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    config = transformers.HYV4Config(**tiny_models.SIZES | sizes | tokens, n_routed_experts=8)
    model = quantize_model(transformers.HYV4ForCausalLM(config), "nvfp4")
    assert "model.layers.1.mlp.experts" in packed_names(model)
    save(model, tmp_path)
    assert_same_state(from_pretrained(tmp_path), model)


@each_way
def test_draft_layers_that_are_not_saved_are_not_declared(save, tmp_path, caplog):
    save(quantize_model(llama(num_nextn_predict_layers=1), "nvfp4"), tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["num_nextn_predict_layers"] == 0
    assert "The draft layers are not saved" in caplog.text


def offload(model):
    pytest.importorskip("accelerate").cpu_offload(model, "cpu")


@each_way
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda model: model.model.layers.pop(1),
            r"would not load again: .* lacks model\.layers\.1",
        ),
        (lambda model: setattr(model.config, "intermediate_size", 32), "would not load again"),
        (offload, "got some offloaded"),
    ],
)
def test_a_save_that_would_not_load_replaces_nothing(save, change, message, occupied):
    model, before = quantize_model(llama(), "mxfp4"), files_in(occupied)
    change(model)
    with pytest.raises(ValueError, match=message):
        save(model, occupied, overwrite=True)
    assert files_in(occupied) == before


def test_the_models_own_method_leaves_no_earlier_weights(tmp_path):
    quantize_model(llama(), "nvfp4").save_pretrained(tmp_path)
    model = quantize_model(llama(), "mxfp4")
    model.save_pretrained(tmp_path, max_shard_size=50_000)
    assert_same_state(from_pretrained(tmp_path), model)


def test_a_state_that_is_not_the_models_is_not_ignored(tmp_path):
    model = quantize_model(llama(), "nvfp4")
    model.save_pretrained(tmp_path, True, model.state_dict())
    other = model.state_dict() | {"model.norm.weight": torch.zeros(64)}
    with pytest.raises(ValueError, match=r"but model\.norm\.weight differs"):
        model.save_pretrained(tmp_path, state_dict=other)


def test_an_adapter_in_the_folder_is_not_left_on_top(occupied):
    (occupied / "adapter_config.json").write_text("{}")
    with pytest.raises(FileExistsError, match="holds an adapter"):
        save_pretrained(quantize_model(llama(), "mxfp4"), occupied, overwrite=True)


def test_an_adapter_is_saved_alone(tmp_path):
    peft = pytest.importorskip("peft")
    model = quantize_model(llama(), "nvfp4")
    model.add_adapter(peft.LoraConfig(target_modules=["v_proj"]))
    with pytest.raises(ValueError, match="must have no adapter"):
        save_pretrained(model, tmp_path)
    model.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "adapter_model.safetensors")
    name = "model.layers.1.self_attn.v_proj.lora_A"
    assert_equal(saved[f"base_model.model.{name}.weight"], model.get_submodule(name).default.weight)
