"""What importing `torch_fp4.integrations.transformers` gives: AutoModel, pipeline, device_map."""

import copy
import pickle

import exporters
import pytest
import torch
from exporters import compressed_tensors, export, keep_settings_apart, modelopt
from tiny_models import (
    TOKENS,
    assert_same_logits,
    edit_json,
    edit_tensors,
    gpt2,
    gpt_oss,
    llama,
    llava,
    logits,
    mixtral,
    packed_names,
    qwen3_moe,
    save_tokenizer,
    transformers,
)

import torch_fp4

AutoModelForCausalLM = transformers.AutoModelForCausalLM
FAMILIES = [
    (llama, compressed_tensors, "nvfp4"),
    (qwen3_moe, modelopt, "nvfp4"),
    (mixtral, compressed_tensors, "nvfp4"),
    (gpt_oss, exporters.gpt_oss, "mxfp4"),
]
each_family = pytest.mark.parametrize(("make", "exporter", "format"), FAMILIES)
OFFLOADED = {"model.layers.0": "cpu", "model.layers.1": "disk"}


def device_map(device):
    whole = ("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head")
    return dict.fromkeys(whole, 0 if device == "cuda" else device) | OFFLOADED


@each_family
def test_pipeline(make, exporter, format, integration, device, tmp_path):
    twin = export(make(eos_token_id=None), tmp_path, exporter, format)
    tokenizer = save_tokenizer(tmp_path)
    ours = transformers.pipeline("text-generation", model=str(tmp_path), device=device)
    theirs = transformers.pipeline("text-generation", twin, tokenizer=tokenizer, device="cpu")
    assert packed_names(ours.model)
    assert ours.model.device.type == device
    options = {"max_new_tokens": 6, "do_sample": False}
    assert ours("w5 w9 w7", **options) == theirs("w5 w9 w7", **options)


@each_family
@pytest.mark.parametrize("offload_buffers", [False, True])
def test_offload(make, exporter, format, offload_buffers, load, device, tmp_path):
    twin = export(make(), tmp_path / "model", exporter, format)
    model = load(
        tmp_path / "model",
        device_map=device_map(device),
        offload_folder=tmp_path / "offload",
        offload_buffers=offload_buffers,
    )
    assert all(each.is_meta for each in model.model.layers[1].parameters())
    assert_same_logits(model, twin)


@each_family
def test_auto_plans_by_the_packed_sizes(make, exporter, format, load, tmp_path):
    twin = export(make(num_hidden_layers=8, vocab_size=40), tmp_path, exporter, format)
    packed, whole = (each.get_memory_footprint() for each in (load(tmp_path), twin))
    assert 1.3 * packed < whole / 2

    def planned_with(size):
        memory = {"cpu": int(size)}
        return load(tmp_path, device_map="auto", max_memory=memory, offload_folder=tmp_path / "o")

    assert not any(each.is_meta for each in planned_with(1.3 * packed).parameters())
    tight = planned_with(0.7 * packed)
    assert set(tight.hf_device_map.values()) == {"cpu", "disk"}
    assert_same_logits(tight, twin)


def test_options_of_transformers(load, tmp_path):
    export(llama(), tmp_path / "part", modelopt, "nvfp4")
    keep_settings_apart(tmp_path / "part")
    model, report = load(
        tmp_path,
        subfolder="part",
        dtype="bfloat16",
        attn_implementation="eager",
        token=False,
        cache_dir=tmp_path / "cache",
        local_files_only=True,
        max_position_embeddings=99,
        output_loading_info=True,
    )
    assert not any(report.values())
    assert logits(model).dtype == torch.bfloat16
    assert model.model.layers[0].mlp.up_proj.weight_global_scale.dtype == torch.float32
    assert (model.config._attn_implementation, model.config.max_position_embeddings) == (
        "eager",
        99,
    )
    assert load(tmp_path / "part", dtype="auto").dtype == torch.float32


def test_float_tensors_of_a_renamed_family_take_the_dtype(integration, tmp_path):
    twin = export(llava(), tmp_path, compressed_tensors, "nvfp4", only="language_model")
    load = transformers.AutoModelForImageTextToText.from_pretrained
    assert_same_logits(load(tmp_path), twin)
    floats = (each for each in load(tmp_path, dtype="float16").parameters() if each.requires_grad)
    assert {each.dtype for each in floats} == {torch.float16}


@torch.no_grad()
def test_other_heads(integration, tmp_path):
    twin = export(qwen3_moe(), tmp_path, modelopt, "nvfp4")
    expected = twin.model(TOKENS)[0]
    base = transformers.AutoModel.from_pretrained(tmp_path)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    for model in (base, classifier.model):
        assert len(packed_names(model)) == 10
        torch.testing.assert_close(model(TOKENS)[0], expected, rtol=1e-3, atol=1e-3)
    assert classifier(TOKENS).logits.isfinite().all()
    edit_tensors(tmp_path, lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(ValueError, match=r"lacks model\.norm\.weight of a Qwen3MoeForSeq"):
        transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)


@each_family
def test_a_folder_with_an_adapter(make, exporter, format, integration, tmp_path):
    peft = pytest.importorskip("peft")
    twin = export(make(), tmp_path / "base", exporter, format)
    config = peft.LoraConfig(
        target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    twin.name_or_path = str(tmp_path / "base")
    adapted = peft.get_peft_model(twin, config)
    adapted.save_pretrained(tmp_path / "adapter")
    for kind in (peft.AutoPeftModelForCausalLM, AutoModelForCausalLM):
        model = kind.from_pretrained(tmp_path / "adapter")
        assert packed_names(model)
        assert_same_logits(model, adapted)


@each_family
def test_a_loaded_model_is_like_any_other(make, exporter, format, load, tmp_path):
    twin = export(make(), tmp_path / "theirs", exporter, format)
    model = load(tmp_path / "theirs")
    model.save_pretrained(tmp_path / "ours")
    assert_same_logits(load(tmp_path / "ours"), twin)
    assert_same_logits(copy.deepcopy(model).float(), twin)
    assert_same_logits(pickle.loads(pickle.dumps(model)), twin)


@pytest.mark.parametrize("make", [gpt2, lambda: llama(tie_word_embeddings=True)])
@pytest.mark.parametrize("share", [0.1, 0.7])
def test_offload_with_tied_or_initialised_weights(make, share, load, tmp_path):
    packed = torch_fp4.quantize_model(make(), "nvfp4")
    torch_fp4.save_pretrained(packed, tmp_path / "model")
    memory = {"cpu": int(share * packed.get_memory_footprint())}
    model = load(
        tmp_path / "model", device_map="auto", max_memory=memory, offload_folder=tmp_path / "o"
    )
    assert "disk" in model.hf_device_map.values()
    torch.testing.assert_close(model(TOKENS).logits, logits(packed), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("make", [llama, qwen3_moe])
def test_an_adapter_on_a_model_offloaded_to_disk(make, integration, tmp_path, monkeypatch):
    peft = pytest.importorskip("peft")
    monkeypatch.chdir(tmp_path)  # PEFT writes copies of the offloaded files here
    export(make(), tmp_path / "base", compressed_tensors, "nvfp4")
    model = AutoModelForCausalLM.from_pretrained(str(tmp_path / "base"))
    memory = {"cpu": int(0.7 * model.get_memory_footprint())}
    config = peft.LoraConfig(
        target_modules=["v_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    (adapted := peft.get_peft_model(model, config)).save_pretrained(tmp_path / "adapter")
    offloaded = peft.AutoPeftModelForCausalLM.from_pretrained(
        tmp_path / "adapter", device_map="auto", max_memory=memory, offload_folder=tmp_path / "o"
    )
    assert "disk" in offloaded.hf_device_map.values()
    assert_same_logits(offloaded, adapted)


def test_the_config_keeps_the_quantisation_settings(load, tmp_path):
    twin = export(llama(), tmp_path, compressed_tensors, "nvfp4")
    config = load(tmp_path).config
    assert_same_logits(load(tmp_path, config=config), twin)
    config.save_pretrained(tmp_path)
    assert_same_logits(load(tmp_path), twin)


def test_a_config_without_them_loads_no_random_weights(integration, tmp_path):
    twin = export(llama(), tmp_path, compressed_tensors, "nvfp4")
    with pytest.raises(
        ValueError, match="weight_packed, but the config in use has no quantization"
    ):
        AutoModelForCausalLM.from_pretrained(tmp_path, config=twin.config)


def test_w4a4_on_request(integration, tmp_path, caplog):
    export(llama(), tmp_path, modelopt, "nvfp4")
    config = integration.Fp4Config("mxfp4", quantize_x=True)
    layer = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    layer = layer.model.layers[0].mlp.up_proj
    assert (layer.format, layer.quantize_x) == ("nvfp4", True)
    assert (
        "is quantised already, so of Fp4Config only quantize_x and precision apply" in caplog.text
    )


def test_other_checkpoints_are_left_to_transformers(integration, tmp_path):
    pytest.importorskip("compressed_tensors")
    original = llama()
    original.save_pretrained(tmp_path)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": null}}')
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert not hasattr(model, "hf_quantizer")
    assert_same_logits(model, original)

    weights = {"type": "float", "num_bits": 8, "strategy": "tensor"}
    settings = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }
    edit_json(tmp_path / "config.json", lambda config: config.update(quantization_config=settings))
    _, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert "lm_head.weight_scale" in report["missing_keys"]  # which compressed-tensors asked for


def test_another_librarys_config_stands(integration, tmp_path):
    twin = export(gpt_oss(), tmp_path, exporters.gpt_oss, "mxfp4")
    config = transformers.Mxfp4Config(dequantize=True)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    assert not packed_names(model)
    assert_same_logits(model.float(), twin)


def test_only_the_import_changes_transformers(tmp_path, fresh_python):
    export(gpt_oss(), tmp_path, exporters.gpt_oss, "mxfp4")
    program = f"""
        import sys, torch_fp4
        print("transformers" in sys.modules)
        torch_fp4.from_pretrained({str(tmp_path)!r})
        from transformers import AutoModelForCausalLM

        def experts():
            model = AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})
            return type(model.model.layers[0].mlp.experts).__name__

        print(experts())
        import torch_fp4.integrations.transformers
        print(experts())
    """
    assert fresh_python(program).split() == ["False", "GptOssExperts", "Experts"]


def test_a_layer_whose_owner_reads_its_weight_is_expanded(load, tmp_path, caplog):
    config = transformers.MambaConfig(
        hidden_size=64, time_step_rank=32, num_hidden_layers=1, vocab_size=80
    )
    twin = export(transformers.MambaForCausalLM(config).eval(), tmp_path, modelopt, "nvfp4")
    model = load(tmp_path)
    assert not isinstance(model.backbone.layers[0].mixer.dt_proj, torch_fp4.nn.Linear)
    assert any("Expanded to float" in each and "dt_proj" in each for each in caplog.messages)
    assert_same_logits(model, twin)
