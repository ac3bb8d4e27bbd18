"""A merged adapter survives in the packed weights, and a merge that fails changes nothing."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from tiny_adapters import EXPERTS, packed_and_twin, peft, share_kept, trained, weights_of
from tiny_models import (
    TOKENS,
    assert_same_logits,
    gpt_oss,
    llama,
    llama4,
    llava,
    logits,
    mixtral,
    packed_names,
    qwen3_moe,
    transformers,
)
from vocabulary import assert_equal, each_format

from torch_fp4 import (
    dequantize_model,
    from_pretrained,
    merge_adapter,
    quantize_model,
    save_pretrained,
)

ALL_LINEAR = peft.LoraConfig(target_modules="all-linear")


@each_format
def test_the_gain_in_loss_is_kept_and_the_result_saves(format, tmp_path, caplog):
    def loss(model):
        return model(TOKENS, labels=TOKENS).loss

    packed = quantize_model(llama(), format)
    names, before = packed_names(packed), loss(packed).item()
    model = peft.get_peft_model(packed, copy.deepcopy(ALL_LINEAR))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    for _ in range(12):
        loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()
    gain = before - loss(model).item()
    merged = merge_adapter(model)
    assert merged is packed
    assert packed_names(merged) == names
    assert before - loss(merged).item() > 0.8 * gain > 1
    save_pretrained(merged, tmp_path)
    assert "vLLM" not in caplog.text
    torch.testing.assert_close(logits(from_pretrained(tmp_path)), logits(merged))


@pytest.mark.parametrize(
    ("make", "format"), [(qwen3_moe, "nvfp4"), (gpt_oss, "mxfp4"), (llama4, "nvfp4")]
)
def test_experts(make, format, device):
    packed, twin = packed_and_twin(make(), format)
    before = weights_of(twin)
    packed, twin = (trained(each, peft.LoraConfig(**EXPERTS), 0.02) for each in (packed, twin))
    actual = weights_of(merge_adapter(packed.to(device)))
    assert 0.85 < share_kept(before, weights_of(twin.merge_and_unload()), actual) < 1.1


def test_merging_is_repeatable_and_unmerging_exact(device):
    model = trained(
        quantize_model(qwen3_moe(), "nvfp4", skip="self_attn"), peft.LoraConfig(**EXPERTS)
    )
    model, dense = (
        model.to(device),
        trained(quantize_model(llama(), "mxfp4"), ALL_LINEAR).to(device),
    )
    for each in (model, dense):
        before, random_state = copy.deepcopy(each.state_dict()), torch.get_rng_state()
        each.merge_adapter()
        merged = logits(each)
        each.unmerge_adapter()
        assert_equal(each.state_dict(), before)
        assert_equal(logits(merge_adapter(each)), merged)
        assert_equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("is_made_in_it", [True, False])
@pytest.mark.parametrize(
    ("make", "settings"),
    [(lambda: llama(attention_bias=True), {"lora_bias": True}), (qwen3_moe, EXPERTS)],
)
def test_inference_mode_changes_nothing(make, settings, is_made_in_it):
    original, config = make(), peft.LoraConfig(**settings)
    with torch.inference_mode(is_made_in_it):
        packed = quantize_model(copy.deepcopy(original), "nvfp4")
    model = trained(packed, config)
    with torch.inference_mode(not is_made_in_it):
        model.merge_adapter()
        model.unmerge_adapter()
        merged = merge_adapter(model)
    expected = merge_adapter(trained(quantize_model(original, "nvfp4"), config))
    assert_equal(merged.state_dict(), expected.state_dict())


def test_a_merge_is_not_half_undone_after_dequantising():
    model = trained(quantize_model(llama(), "nvfp4"), ALL_LINEAR)
    model.merge_adapter()
    merged = logits(dequantize_model(model))
    with pytest.raises(ValueError, match="unmerge it before dequantize_model"):
        model.unmerge_adapter()
    assert_equal(logits(merge_adapter(model)), merged)


def test_only_the_active_adapter_with_its_biases_and_saved_modules():
    merged, (packed, twin) = [], packed_and_twin(llama(attention_bias=True))
    before = weights_of(twin)
    for base, merge in ((packed, merge_adapter), (twin, lambda each: each.merge_and_unload())):
        model = trained(base, peft.LoraConfig(lora_bias=True, modules_to_save=["lm_head"]))
        model.add_adapter(
            "idle", peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False)
        )
        merged.append(merge(model))
    for name in ("lm_head.weight", "model.layers.0.self_attn.q_proj.bias"):
        torch.testing.assert_close(*(each.get_parameter(name) for each in merged))
    idle = [each.model.layers[0].self_attn.o_proj(torch.eye(64)) for each in merged]
    torch.testing.assert_close(*idle)
    assert 0.9 < share_kept(before, *map(weights_of, merged[::-1])) < 1.1


def test_an_adapter_that_transformers_added(tmp_path):
    packed, config = quantize_model(llama(), "nvfp4"), peft.LoraConfig(modules_to_save=["lm_head"])
    adapted = trained(copy.deepcopy(packed), config)
    packed.add_adapter(config)
    packed.load_state_dict(adapted.get_base_model().state_dict())
    merge_adapter(packed).save_pretrained(tmp_path / "merged")
    torch.testing.assert_close(
        logits(from_pretrained(tmp_path / "merged")), logits(merge_adapter(adapted))
    )


@pytest.mark.parametrize("make", [mixtral, llava])
def test_a_loaded_adapter_leaves_the_checkpoints_names(make, tmp_path):
    packed = quantize_model(make(), "nvfp4")
    save_pretrained(packed, tmp_path / "base")
    trained(packed, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "lora")
    model = from_pretrained(tmp_path / "base")
    model.load_adapter(str(tmp_path / "lora"))
    save_pretrained(merge_adapter(model), tmp_path / "merged")
    base, merged = (load_file(tmp_path / each / "model.safetensors") for each in ("base", "merged"))
    assert merged.keys() == base.keys()


def test_the_layers_of_a_deleted_adapter_are_removed(tmp_path):
    model = quantize_model(llama(), "nvfp4")
    expected = logits(model)
    model.add_adapter(peft.LoraConfig(init_lora_weights=False))
    model.delete_adapter("default")
    save_pretrained(merge_adapter(model), tmp_path)
    torch.testing.assert_close(logits(from_pretrained(tmp_path)), expected)


def tied_llama():
    return llama(tie_word_embeddings=True)


def bart():
    sizes = {"layers": 1, "ffn_dim": 32, "attention_heads": 2}
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    config = transformers.BartConfig(d_model=32, vocab_size=80, **sizes)
    return transformers.BartForConditionalGeneration(config).eval()


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("is_injected", [False, True])
@pytest.mark.parametrize(
    ("make", "settings", "stays_tied"),
    [
        (tied_llama, {"target_modules": ["lm_head"]}, False),
        (tied_llama, {"target_modules": ["embed_tokens", "lm_head"]}, False),
        (tied_llama, {"modules_to_save": ["lm_head"]}, False),
        (tied_llama, {"trainable_token_indices": [3]}, True),
        (bart, {"modules_to_save": ["lm_head"]}, False),
    ],
)
def test_a_tied_head(make, settings, stays_tied, is_injected, tmp_path):
    model = packed = quantize_model(make(), "nvfp4")
    if is_injected:
        packed.add_adapter(peft.LoraConfig(**settings))
    else:
        model = peft.get_peft_model(packed, peft.LoraConfig(**settings))
    # The packed layers' adapters stay at zero, so the merge has no rounding.
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and "layers" not in name:
            parameter.data += 0.05 * torch.randn_like(parameter)
    expected = logits(model.eval())
    save_pretrained(merge_adapter(model), tmp_path)
    loaded = from_pretrained(tmp_path)
    assert loaded.config.tie_word_embeddings == stays_tied
    for each in (packed, loaded):
        each.tie_weights()
        torch.testing.assert_close(logits(each), expected)


@pytest.mark.filterwarnings("ignore:.*tie")
def test_a_tie_outlasts_a_failed_merge_and_an_idle_adapter():
    packed = quantize_model(tied_llama(), "nvfp4")
    model = trained(packed, peft.LoraConfig(target_modules=["embed_tokens", "v_proj"]))
    packed.model.layers[1].self_attn.v_proj.lora_B.default.weight.data.fill_(torch.inf)
    before = packed.lm_head.weight.clone()
    with pytest.raises(ValueError, match="NaN"):
        merge_adapter(model)
    model.add_adapter("other", peft.LoraConfig(target_modules=["q_proj"]))
    model.set_adapter("other")
    assert merge_adapter(model).config.tie_word_embeddings
    assert packed.lm_head.weight is packed.model.embed_tokens.weight
    torch.testing.assert_close(packed.lm_head.weight, before)


@pytest.mark.parametrize("make", [llama, qwen3_moe])
def test_a_broken_adapter_changes_nothing(make):
    config = peft.LoraConfig(**EXPERTS) if make is qwen3_moe else peft.LoraConfig()
    model = trained(quantize_model(make(), "nvfp4"), config)
    *_, last = (each for name, each in model.named_parameters() if "lora_B" in name)
    last.data[-1, -1] = torch.inf
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="NaN"):
        merge_adapter(model)
    assert_equal(model.state_dict(), before)
    assert not any(getattr(each, "merged_adapters", None) for each in model.modules())


def test_refusals():
    accelerate = pytest.importorskip("accelerate")
    packed = quantize_model(llama(), "nvfp4")
    with pytest.raises(TypeError, match="must have a PEFT adapter, got a LlamaForCausalLM"):
        merge_adapter(packed)
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="learns a prompt cannot be merged"):
        merge_adapter(peft.get_peft_model(packed, prompt))
    for layers in (None, [2]):
        config = peft.LoraConfig(layer_replication=[(0, 2), (1, 2)], layers_to_transform=layers)
        replicated = trained(copy.deepcopy(packed), config)
        for merge in (merge_adapter, lambda model: model.merge_and_unload()):
            with pytest.raises(ValueError, match="the two share one packed weight"):
                merge(replicated)
    config = peft.LoraConfig(**EXPERTS)
    expected = logits(model := trained(quantize_model(qwen3_moe(), "nvfp4"), config))
    accelerate.cpu_offload(model, "cpu")
    with pytest.raises(ValueError, match="which is offloaded"):
        merge_adapter(model)
    assert_equal(model(TOKENS).logits, expected)


def test_an_adapter_that_came_before_quantising(fresh_python):
    program = """
        import peft, torch, torch_fp4

        config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
        model = peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(32, 32)), config)
        print(torch_fp4.quantize_model(model, "nvfp4").merge_and_unload()[0].format)
    """
    assert fresh_python(program).strip() == "nvfp4"


@pytest.mark.parametrize(
    ("settings", "skip"),
    [
        ({"target_modules": ["q_proj", "v_proj", "up_proj", "lm_head"]}, ()),
        ({"modules_to_save": ["lm_head", "o_proj"]}, "o_proj"),
    ],
)
def test_an_adapter_does_not_change_how_a_model_is_quantised(settings, skip):
    original = llama()
    model = peft.get_peft_model(copy.deepcopy(original), peft.LoraConfig(**settings))
    trainable = [each for each in model.parameters() if each.requires_grad]
    quantize_model(model, "nvfp4")
    assert set(trainable) <= set(model.parameters())
    expected = quantize_model(original, "nvfp4", skip=skip)
    assert_equal(model.unload().state_dict(), expected.state_dict())


@pytest.mark.parametrize("is_tied_by_hand", [False, True])
def test_a_tie_that_the_config_does_not_declare_is_saved_whole(is_tied_by_hand, tmp_path):
    """PEFT's own merge ends the config's ties for a trained head, and BART has two others."""
    model = quantize_model(llama(tie_word_embeddings=not is_tied_by_hand), "nvfp4")
    model.config.tie_word_embeddings = False
    model.lm_head.weight = model.model.embed_tokens.weight
    save_pretrained(model, tmp_path)
    assert_same_logits(from_pretrained(tmp_path), model)
