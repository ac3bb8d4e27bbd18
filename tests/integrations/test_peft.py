"""Whatever PEFT does to a packed model gives its float twin's result, or a clear refusal."""

import copy
import shutil

import pytest
import torch
from tiny_models import (
    SIZES,
    assert_same_logits,
    gpt_oss,
    llama,
    logits,
    mixtral,
    packed_names,
    qwen3_moe,
    rounded_copy,
    transformers,
)
from vocabulary import assert_equal

from torch_fp4 import fuse_projections, quantize_model

peft = pytest.importorskip("peft")

TARGETS = ["q_proj", "down_proj"]
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
SEVEN = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]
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


def packed_and_twin(original, **options):
    packed = quantize_model(copy.deepcopy(original), "nvfp4", **options)
    return packed, rounded_copy(original, packed_names(packed), "nvfp4")


def trained(base, config):
    torch.manual_seed(1)
    model = peft.get_peft_model(base, copy.deepcopy(config)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model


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
    for safe_merge in (False, True):
        copied = copy.deepcopy(model)
        merged = outcome(lambda: copied.merge_and_unload(safe_merge=safe_merge))  # noqa: B023
        if isinstance(merged, Exception) and not isinstance(merged, NotImplementedError):
            assert "no adapter can be merged" in str(merged)
        assert_same_logits(copied, twin)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"init_lora_weights": "olora"}, "OLoRA"),
        ({"init_lora_weights": "pissa"}, "PiSSA"),
        ({"init_lora_weights": "pissa_niter_2", "target_modules": "all-linear"}, "PiSSA"),
    ],
)
def test_variants_of_lora_that_read_the_weight(settings, name):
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


def test_a_second_adapter_is_checked_too():
    model = trained(quantize_model(llama(), "nvfp4"), peft.LoraConfig())
    expected = logits(model)
    with pytest.raises(ValueError, match="DoRA needs the float weight"):
        model.add_adapter("second", peft.LoraConfig(use_dora=True))
    assert_equal(logits(model), expected)


def shared_experts():
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    config = transformers.Qwen2MoeConfig(**SIZES | experts, shared_expert_intermediate_size=32)
    return transformers.Qwen2MoeForCausalLM(config).eval()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [qwen3_moe, mixtral, gpt_oss, shared_experts])
@pytest.mark.parametrize(
    "targets",
    [
        {"target_modules": SEVEN},
        {"target_modules": ATTENTION},
        {"target_modules": "all-linear"},
        {"target_modules": r".*_proj"},
        {"target_modules": ATTENTION, "target_parameters": ["mlp.experts.down_proj"]},
    ],
    ids=["seven", "attention", "all_linear", "regex", "parameters"],
)
def test_experts_are_never_passed_over(make, targets):
    packed, twin = packed_and_twin(make())
    config = peft.LoraConfig(**targets)
    twin = trained(twin, config)
    if any(".experts." in name and "lora_" in name for name in twin.state_dict()):
        assert_refused(packed, config, "packed FP4 experts take no adapter")
    else:
        packed = trained(packed, config)
        assert packed.get_nb_trainable_parameters()[0] == twin.get_nb_trainable_parameters()[0]
        assert_same_logits(packed, twin)
        assert not [name for name in packed.state_dict() if name.endswith("_proj")]


@pytest.mark.parametrize(
    "attach", [peft.PeftModel.from_pretrained, lambda model, folder: model.load_adapter(folder)]
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_stored_adapter_is_judged_by_its_tensors(attach, tmp_path):
    """Format version 1 saved adapters that name the experts, and hold nothing of them."""

    def adapt(model, targets, folder):
        config = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
        (adapted := peft.get_peft_model(copy.deepcopy(model), config)).save_pretrained(folder)
        return adapted

    packed, twin = packed_and_twin(qwen3_moe())
    adapt(twin, SEVEN, tmp_path / "seven")
    with pytest.raises(ValueError, match="packed FP4 experts take no adapter"):
        attach(copy.deepcopy(packed), str(tmp_path / "seven"))

    expected = adapt(twin, ATTENTION, tmp_path / "attention")
    shutil.copy(tmp_path / "seven" / "adapter_config.json", tmp_path / "attention")
    attach(packed, str(tmp_path / "attention"))
    assert_same_logits(packed, expected)


def test_experts_left_in_float_take_an_adapter():
    packed, twin = packed_and_twin(qwen3_moe(), skip="experts")
    config = peft.LoraConfig(target_modules=SEVEN)
    assert_same_logits(trained(packed, config), trained(twin, config))


@pytest.mark.parametrize("targets", ["all-linear", ["qkv_proj"], ["gate_up_proj"], ["v_proj"]])
def test_fused_layers_take_no_adapter(targets):
    packed, twin = packed_and_twin(llama())
    fuse_projections(packed)
    assert_refused(packed, peft.LoraConfig(target_modules=targets), "add the adapter before fusing")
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
