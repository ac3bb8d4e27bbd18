"""Whatever PEFT does to a packed model gives its float twin's result, or a clear refusal."""

import copy

import pytest
import torch
from tiny_adapters import packed_and_twin, peft, share_kept, trained, weights_of
from tiny_models import TOKENS, assert_same_logits, gpt2, llama, logits
from vocabulary import assert_equal

from torch_fp4 import dequantize_model, fuse_projections, quantize_model

TARGETS = ["q_proj", "down_proj"]
# These adapt no linear layer, or need more than a config to run on the float model.
OTHER_METHODS = {"ADAMSS", "ADAPTION_PROMPT", "POLY", "SHADOW", "TRAINABLE_TOKENS"}
SETTINGS = {
    "ADALORA": {"total_step": 10},
    "C3A": {"block_size": 16},
    "FOURIERFT": {"n_frequency": 100},
    "IA3": {"feedforward_modules": []},
    "VBLORA": {"vector_length": 16},
    "WAVEFT": {"n_frequency": 100},
}
METHODS = {
    name.value: (kind, SETTINGS.get(name, {}))
    for name, kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items()
    if "target_modules" in kind.__dataclass_fields__ and name not in OTHER_METHODS
}


def outcome(action):
    try:
        return action()
    except (ValueError, RuntimeError) as error:
        return error


def assert_refused(model, config, message):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        peft.get_peft_model(model, config)
    assert_equal(model.state_dict(), before)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("kind", "settings"), METHODS.values(), ids=METHODS)
def test_each_method_gives_the_twins_logits_or_is_refused(kind, settings):
    packed, twin = packed_and_twin(llama(attention_bias=True, mlp_bias=True))
    config = kind(target_modules=TARGETS, **settings)
    model = outcome(lambda: trained(packed, config))
    if isinstance(model, Exception):
        name = kind.__name__.removesuffix("Config")
        # FRoD reads the weights before PEFT has chosen its targets.
        assert ("not numbers" if name == "Frod" else f"{name} needs the float weight") in str(model)
        return
    twin = trained(twin, config)
    assert_same_logits(model, twin)
    expected = outcome(lambda: copy.deepcopy(twin).merge_and_unload())
    if isinstance(expected, Exception):
        assert type(outcome(model.merge_and_unload)) is type(expected)
        return
    before = weights_of(twin.unload())
    for safe_merge in (False, True):
        merged = copy.deepcopy(model).merge_and_unload(safe_merge=safe_merge)
        assert 0.8 < share_kept(before, weights_of(expected), weights_of(merged)) < 1.2


_PROMPT = {"num_virtual_tokens": 2}
WHOLE_MODEL_METHODS = {
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 1},
    "CARTRIDGE": _PROMPT,
    "CPT": {"cpt_token_ids": [3, 4]},
    "MULTITASK_PROMPT_TUNING": _PROMPT,
    "P_TUNING": _PROMPT,
    "POLY": {"target_modules": TARGETS},
    "PREFIX_TUNING": _PROMPT,
    "PROMPT_TUNING": _PROMPT,
    "SHADOW": {},
    "TRAINABLE_TOKENS": {"token_indices": [3]},
    "XLORA": {"hidden_size": 64, "adapters": {"0": "lora", "1": "lora"}},
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", WHOLE_MODEL_METHODS)
def test_the_other_methods_give_the_twins_gradients(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trained(llama(), peft.LoraConfig()).save_pretrained("lora")
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[name]
    config, gradients = kind(task_type="CAUSAL_LM", **WHOLE_MODEL_METHODS[name]), []
    task = {"task_ids": torch.tensor([0])} if name in ("POLY", "MULTITASK_PROMPT_TUNING") else {}
    for base in packed_and_twin(llama(use_cache=False)):
        model = trained(base, config)
        model(input_ids=TOKENS, labels=TOKENS, **task).loss.backward()
        gradients.append({n: p.grad for n, p in model.named_parameters() if p.grad is not None})
    assert gradients[0]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


VARIANTS = {
    "dora": {"use_dora": True},
    "dora_with_dropout": {"use_dora": True, "lora_dropout": 0.3},
    "olora": {"init_lora_weights": "olora", "lora_dropout": 0.3},
    "pissa": {"init_lora_weights": "pissa", "lora_alpha": 4},
}


@pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)
def test_variants_that_read_the_weight(settings, tmp_path):
    packed, twin = packed_and_twin(llama(attention_bias=True), skip="v_proj")
    base, before = copy.deepcopy(packed), weights_of(twin)
    config = peft.LoraConfig(target_modules=[*TARGETS, "v_proj"], **settings)
    models, gradients = [trained(each, config) for each in (packed, twin)], []
    assert_same_logits(*models)
    for model in models:
        torch.manual_seed(2)
        model.train()(TOKENS, labels=TOKENS).loss.backward()
        gradients.append({n: p.grad for n, p in model.eval().named_parameters() if p.requires_grad})
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)

    models[1].save_pretrained(tmp_path)
    assert_same_logits(loaded := peft.PeftModel.from_pretrained(base, tmp_path), models[1])
    assert peft.get_peft_model_state_dict(loaded).keys() == peft.load_peft_weights(tmp_path).keys()
    expected = models[1].merge_and_unload()
    assert_same_logits(dequantize_model(loaded).merge_and_unload(), expected)
    merged = weights_of(models[0].merge_and_unload())
    assert 0.9 < share_kept(before, weights_of(expected), merged) < 1.1


@pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)
def test_variants_keep_no_float_weight_and_leave_the_base_alone(settings, device):
    packed = quantize_model(llama(), "mxfp4").to(device, torch.bfloat16)
    expected, saved = logits(packed), []
    model = trained(packed, peft.LoraConfig(target_modules=["down_proj"], **settings)).train()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        model(TOKENS.to(device))
    assert not [each for each in saved if sorted(each.shape) == [64, 96]]
    with model.disable_adapter():
        assert_equal(logits(model), expected)
    model.add_adapter("other", peft.LoraConfig())
    model.set_adapter("other")
    model.delete_adapter("default")
    assert not [name for name, _ in model.named_buffers() if "default" in name]
    assert_equal(logits(model.unload()), expected)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("settings", [{}, VARIANTS["dora"], VARIANTS["olora"]])
def test_an_adapter_outlasts_the_return_of_transposed_weights(settings):
    config = peft.LoraConfig(target_modules=["c_attn", "c_proj"], **settings)
    packed, twin = (trained(each, config) for each in packed_and_twin(gpt2()))
    assert_same_logits(dequantize_model(packed), twin)
    assert_same_logits(packed.merge_and_unload(), twin)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"init_lora_weights": "orthogonal"}, "orthogonal initialisation"),
        ({"init_lora_weights": "olora", "use_dora": True}, "OLoRA with DoRA"),
        ({"init_lora_weights": "pissa_niter_2", "use_dora": True}, "PiSSA with DoRA"),
    ],
)
def test_variants_that_need_a_float_layer(settings, name):
    packed, twin = packed_and_twin(llama(), skip="v_proj")
    assert_refused(
        packed, peft.LoraConfig(**settings), f"{name} needs the float weight of .*q_proj"
    )
    config = peft.LoraConfig(**settings | {"target_modules": ["v_proj"]})
    assert_same_logits(trained(packed, config), trained(twin, config))


@pytest.mark.skipif(not hasattr(peft.tuners.lora.config, "KasaConfig"), reason="PEFT has no KaSA")
def test_kasa_which_would_rewrite_the_codes():
    config = peft.LoraConfig(kasa_config=peft.tuners.lora.config.KasaConfig())
    assert_refused(quantize_model(llama(), "nvfp4"), config, "KaSA needs the float weight")


def test_dora_is_loaded_whole_or_refused(tmp_path):
    packed = quantize_model(llama(), "nvfp4")
    model = trained(copy.deepcopy(packed), peft.LoraConfig(use_dora=True))
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(packed), tmp_path)
    assert_same_logits(loaded, model)
    try:
        packed.load_adapter(str(tmp_path))
    except ValueError as error:  # whether it can depends on transformers' version
        assert "PeftModel.from_pretrained" in str(error)  # noqa: PT017
    else:
        assert_same_logits(packed, model)


def test_a_second_adapter_is_checked_too():
    model = trained(quantize_model(llama(), "nvfp4"), peft.LoraConfig())
    expected = logits(model)
    with pytest.raises(ValueError, match="orthogonal initialisation needs the float weight"):
        model.add_adapter("second", peft.LoraConfig(init_lora_weights="orthogonal"))
    assert_equal(logits(model), expected)


def test_modules_to_save_are_expanded(caplog):
    config = peft.LoraConfig(modules_to_save=["o_proj", "layers.1.mlp"])
    packed, twin = (trained(each, config) for each in packed_and_twin(llama()))
    assert "Expanded to float (it is among the adapter's modules_to_save)" in caplog.text
    assert packed.get_nb_trainable_parameters()[0] == twin.get_nb_trainable_parameters()[0]
    assert_same_logits(packed, twin)


@pytest.mark.parametrize(
    ("targets", "saved"),
    [(each, None) for each in ("all-linear", ["qkv_proj"], ["gate_up_proj"], ["v_proj"])]
    + [(["o_proj"], ["qkv_proj"])],
)
def test_fused_layers_take_no_adapter(targets, saved):
    packed, twin = packed_and_twin(llama())
    fuse_projections(packed)
    config = peft.LoraConfig(target_modules=targets, modules_to_save=saved)
    assert_refused(packed, config, "add the adapter before fusing")
    config = peft.LoraConfig(target_modules=["o_proj", "down_proj"])
    assert_same_logits(trained(packed, config), trained(twin, config))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_preparing_for_kbit_training_turns_checkpointing_on():
    model = peft.prepare_model_for_kbit_training(quantize_model(llama(), "nvfp4"))
    assert all(
        getattr(layer, "activation_checkpointing", None) or layer.gradient_checkpointing
        for layer in model.model.layers
    )


def test_the_guards_need_only_a_bare_import(fresh_python):
    program = """
        import sys, torch, torch_fp4

        model = torch_fp4.quantize_model(torch.nn.Sequential(torch.nn.Linear(32, 32)), "nvfp4")
        assert not {"peft", "transformers"} & set(sys.modules)
        import peft

        try:
            peft.get_peft_model(model, peft.LoHaConfig(target_modules=["0"]))
        except ValueError as error:
            print(error)
    """
    assert fresh_python(program).startswith("LoHa needs the float weight of 0")
