"""LoRA on packed experts gives its float twin's results, gradients and files."""

import copy
import shutil

import pytest
import torch
from tiny_adapters import ATTENTION, EXPERTS, SEVEN, packed_and_twin, peft, trained
from tiny_experts import GPT_OSS_GATE, exact_result, random_experts, random_inputs, relative_error
from tiny_models import (
    SIZES,
    TOKENS,
    assert_same_logits,
    gpt_oss,
    llama4,
    logits,
    mixtral,
    nemotron,
    qwen3_moe,
    transformers,
)
from vocabulary import assert_equal

from torch_fp4 import dequantize_model, nn
from torch_fp4._testing import reference
from torch_fp4.parallel._experts import _RankExperts

each_way_to_load = pytest.mark.parametrize(
    "attach",
    [
        peft.PeftModel.from_pretrained,
        lambda model, folder: peft.PeftModel.from_pretrained(model, folder, low_cpu_mem_usage=True),
        lambda model, folder: model.load_adapter(folder),
    ],
    ids=["peft", "low_memory", "transformers"],
)


def shared_experts():
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    config = transformers.Qwen2MoeConfig(**SIZES | experts, shared_expert_intermediate_size=32)
    return transformers.Qwen2MoeForCausalLM(config).eval()


def gelu():
    return qwen3_moe(hidden_act="gelu")


def gradients(model):
    tokens = TOKENS.to(model.device)
    model.train()(tokens, labels=tokens, use_cache=False).loss.backward()
    return {name: each.grad.cpu() for name, each in model.named_parameters() if each.requires_grad}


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
def test_a_config_makes_the_twins_adapter(make, targets):
    packed, twin = (trained(each, peft.LoraConfig(**targets)) for each in packed_and_twin(make()))
    assert_equal(*map(peft.get_peft_model_state_dict, (packed, twin)))
    assert_same_logits(packed, twin)
    assert not [name for name in packed.state_dict() if name.endswith("_proj")]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("make", "format"),
    [(gelu, "nvfp4"), (gpt_oss, "mxfp4"), (llama4, "nvfp4"), (nemotron, "mxfp4")],
)
def test_gradients_under_checkpointing_and_then_dequantising(make, format, device):
    packed, twin = packed_and_twin(make(), format)
    packed.gradient_checkpointing_enable()
    config = peft.LoraConfig(**EXPERTS, r=3, use_rslora=True)
    packed, twin = trained(packed, config).to(device), trained(twin, config)
    actual, expected = gradients(packed), gradients(twin)
    assert actual.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (actual[name] - gradient).norm() < 2e-3 * gradient.norm()
    assert_same_logits(dequantize_model(packed), twin)
    assert_same_logits(packed.merge_and_unload(), twin)


class Holder(torch.nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.experts = experts

    def forward(self, *inputs):
        return self.experts(*inputs)


@pytest.mark.parametrize("tokens", [1, 2, 200])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 4e-2)])
def test_against_float64_with_indices_of_no_expert(tokens, dtype, tolerance, device):
    experts = random_experts("nvfp4", device, bias=True, **GPT_OSS_GATE)
    model = trained(Holder(experts), peft.LoraConfig(**EXPERTS, r=2, lora_alpha=6), size=0.2)
    adapter, stacks = peft.get_peft_model_state_dict(model), {}
    for projection, name in ((experts.gate_up, "experts.base_layer"), (experts.down, "experts")):
        a, b = (adapter[f"base_model.model.{name}.lora_{each}.weight"].double() for each in "AB")
        updates = torch.stack([3 * b[:, e::5] @ a[2 * e : 2 * e + 2] for e in range(5)])
        codes, scale, global_scale, _ = projection.operands()
        stacks[projection] = (
            reference.dequantize(codes, scale, "nvfp4", global_scale).to(a) + updates
        )
    x, index, weights = random_inputs(tokens, device, dtype)
    index[::2, 0], index[1::3, 1] = 5, -1
    expected = exact_result(experts, x, index, weights, stacks)
    assert relative_error(model(x, index, weights), expected) < tolerance
    assert model(x[:0], index[:0], weights[:0]).shape == (0, 64)


def test_no_float_stack_is_ever_made(device):
    experts = random_experts("mxfp4", device, count=40)
    model = trained(Holder(experts), peft.LoraConfig(**EXPERTS, r=2))
    x, index, weights = random_inputs(4, device, count=40)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = model(x.requires_grad_(), index, weights)
    assert max(each.numel() for each in saved if each.is_floating_point()) < 64 * 96
    leaves = [x, *(each for each in model.parameters() if each.requires_grad)]
    assert_equal(*(torch.autograd.grad(y.sum(), leaves, retain_graph=True) for _ in range(2)))


def test_adapters_are_switched_joined_and_disabled():
    packed, twin = packed_and_twin(qwen3_moe())
    plain, models = logits(packed), []
    for base in (packed, twin):
        models.append(model := trained(base, peft.LoraConfig(**EXPERTS)))
        model.add_adapter("second", peft.LoraConfig(**EXPERTS, r=2, init_lora_weights=False))
    for active in ("second", ["default", "second"]):
        for model in models:
            model.base_model.set_adapter(active)
        assert_same_logits(*models)
    with models[0].disable_adapter():
        assert_equal(logits(models[0]), plain)
    assert_equal(logits(models[0].unload()), plain)


@each_way_to_load
@pytest.mark.parametrize("make", [qwen3_moe, gpt_oss])
def test_files_are_interchangeable(make, attach, tmp_path):
    models = packed_and_twin(make())
    config = peft.LoraConfig(**EXPERTS | {"target_modules": ["q_proj"]})
    for writer, reader in (models, models[::-1]):
        (expected := trained(copy.deepcopy(writer), config)).save_pretrained(tmp_path)
        attach(reader := copy.deepcopy(reader), str(tmp_path))
        assert_same_logits(reader, expected)


@each_way_to_load
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_a_stored_adapter_that_names_the_experts_and_holds_none(attach, dropout, tmp_path):
    """Format version 1 saved such adapters."""
    packed, twin = packed_and_twin(qwen3_moe())
    expected = trained(twin, peft.LoraConfig(target_modules=ATTENTION))
    expected.save_pretrained(tmp_path)
    options = {"init_lora_weights": False, "lora_dropout": dropout, "inference_mode": True}
    peft.LoraConfig(target_modules=SEVEN, **options).save_pretrained(tmp_path)
    attach(packed, str(tmp_path))
    assert_same_logits(packed, expected)


@each_way_to_load
@pytest.mark.filterwarnings("ignore")
def test_tensors_that_the_config_leaves_out_are_refused(attach, tmp_path):
    packed, twin = packed_and_twin(qwen3_moe())
    trained(twin, peft.LoraConfig(target_modules=SEVEN)).save_pretrained(tmp_path)
    peft.LoraConfig(target_modules=ATTENTION).save_pretrained(tmp_path / "other")
    shutil.copy(tmp_path / "other" / "adapter_config.json", tmp_path)
    with pytest.raises(ValueError, match="its config puts no such LoRA on those packed experts"):
        attach(packed, str(tmp_path))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"target_parameters": ["down_proj_bias"]}, r"target_parameters name .*down_proj_bias"),
        ({"target_parameters": ["q_proj.weight"]}, r"target_parameters name .*q_proj\.weight"),
        ({"target_parameters": ["down.weight"]}, r"target_parameters name .*down\.weight"),
        (EXPERTS | {"lora_dropout": 0.1}, "does not work with lora_dropout"),
        (EXPERTS | {"init_lora_weights": "olora"}, "OLoRA cannot start from packed experts"),
    ],
)
def test_refusals_leave_the_model_as_it_was(settings, words):
    packed, _ = packed_and_twin(gpt_oss())
    before = copy.deepcopy(packed.state_dict())
    with pytest.raises(ValueError, match=words):
        peft.get_peft_model(packed, peft.LoraConfig(**settings))
    assert_equal(packed.state_dict(), before)


def test_experts_that_were_split_under_their_adapter_are_refused():
    """A rank counts its experts from 0, so it would give them the updates of others."""
    model = trained(packed_and_twin(qwen3_moe())[0], peft.LoraConfig(**EXPERTS))
    experts = next(each for each in model.modules() if isinstance(each, nn.Experts))
    experts._share = _RankExperts(mesh=None, held=range(2, 4))
    with pytest.raises(ValueError, match="cannot run on experts that are split across ranks"):
        logits(model)


def test_experts_left_in_float_take_an_adapter():
    packed, twin = packed_and_twin(qwen3_moe(), skip="experts")
    config = peft.LoraConfig(target_modules=SEVEN)
    assert_same_logits(trained(packed, config), trained(twin, config))
