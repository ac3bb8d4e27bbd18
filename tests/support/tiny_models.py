"""Small random transformers models, and ways to edit a checkpoint on disk."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import torch_fp4

transformers = pytest.importorskip("transformers")

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 80,
    "max_position_embeddings": 64,
    # With the usual 0.02 the layers would hardly move the logits.
    "initializer_range": 0.2,
}
WORDS = ["unknown", "start", "end", "é", *(f"w{n}" for n in range(4, SIZES["vocab_size"]))]
FUSED_WITH = {
    "k_proj": "q_proj",
    "v_proj": "q_proj",
    "up_proj": "gate_proj",
    "kv_a_proj_with_mqa": "q_a_proj",
}
TOKENS = torch.tensor([[3, 14, 15, 9, 26, 5, 35, 8]])


def llama(**settings):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | settings))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter)
    return model.eval()


def gpt2():
    config = transformers.GPT2Config(
        n_embd=64, n_layer=2, n_head=4, vocab_size=80, bos_token_id=1, eos_token_id=2
    )
    config.initializer_range = 0.2
    return transformers.GPT2LMHeadModel(config).eval()


def qwen3_moe(**settings):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    config = transformers.Qwen3MoeConfig(**SIZES | experts | settings)
    return transformers.Qwen3MoeForCausalLM(config).eval()


def mixtral(**settings):
    experts = {"num_local_experts": 4, "intermediate_size": 32}
    config = transformers.MixtralConfig(**SIZES | experts | settings)
    return transformers.MixtralForCausalLM(config).eval()


def gpt_oss(**settings):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}
    context = {"max_position_embeddings": 131072}  # as its default rotary settings imply
    config = transformers.GptOssConfig(**SIZES | experts | context | settings)
    model = transformers.GptOssForCausalLM(config)
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(parameter, std=3)  # so that the clamps matter
    return model.eval()


def nemotron():
    experts = {"n_routed_experts": 4, "moe_intermediate_size": 32, "num_experts_per_tok": 2}
    sizes = {key: value for key, value in SIZES.items() if key != "num_hidden_layers"}
    config = transformers.NemotronHConfig(
        **sizes | experts,
        moe_shared_expert_intermediate_size=32,
        head_dim=16,
        layers_block_type=["attention", "moe"],
    )
    return transformers.NemotronHForCausalLM(config).eval()


def llama4(**settings):
    sizes = {"head_dim": 16, "intermediate_size_mlp": 32, "num_local_experts": 4}
    return transformers.Llama4ForCausalLM(
        transformers.Llama4TextConfig(**SIZES | sizes | settings)
    ).eval()


def llava():
    """transformers has other names for its modules than its checkpoints have."""
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config=SIZES | {"model_type": "llama"},
        vision_config=vision | {"num_hidden_layers": 1, "image_size": 32, "patch_size": 16},
    )
    return transformers.LlavaForConditionalGeneration(config).eval()


def save_tokenizer(folder):
    import tokenizers

    vocabulary = {word: index for index, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="unknown"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "start {{ messages[0].content }} w9"
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=words, chat_template=template, pad_token="unknown"
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits


def packed_names(model):
    kinds = torch_fp4.nn.Linear | torch_fp4.nn.Experts
    return [name for name, each in model.named_modules() if isinstance(each, kinds)]


def matrices_of(layer):
    """Views, each [out, in]. An expert's gate and up are one."""
    if hasattr(layer, "weight"):
        return [layer.weight if isinstance(layer, torch.nn.Linear) else layer.weight.T]
    if type(layer).__name__ in ("GptOssExperts", "Llama4TextExperts"):
        return [*layer.gate_up_proj.mT, *layer.down_proj.mT]
    return [*(layer.gate_up_proj if layer.has_gate else layer.up_proj), *layer.down_proj]


@torch.no_grad()
def rounded_copy(model, names, format, rule="search"):
    """A float model in which the named layers hold the values that quantising gives them."""
    model, groups = copy.deepcopy(model), {}
    for name in names:
        fused = [FUSED_WITH.get(part, part) for part in name.split(".")]
        for index, weight in enumerate(matrices_of(model.get_submodule(name))):
            groups.setdefault((*fused, index, weight.shape[1]), []).append(weight)
    for weights in groups.values():
        rounded = torch_fp4.quantize(torch.cat(weights), format, rule=rule).dequantize()
        for weight, rows in zip(
            weights, rounded.split([len(each) for each in weights]), strict=True
        ):
            weight.copy_(rows)
    return model


def assert_same_logits(actual, expected):
    torch.testing.assert_close(logits(actual).cpu(), logits(expected).cpu(), rtol=1e-3, atol=1e-3)


def assert_same_tokens_once_prepared(model, twin, monkeypatch):
    """The CPU takes the GPU's decoding step too, and the model must not fall back."""
    from torch_fp4.integrations._transformers.generation import coverage

    monkeypatch.setattr(coverage, "DEVICE_TYPES", {"cpu", "cuda"})
    torch_fp4.prepare_for_generation(model)
    assert coverage.why_not_model(model) is None
    options = {"max_new_tokens": 6, "do_sample": False}
    tokens = model.generate(TOKENS.to(model.device), **options)
    assert torch.equal(tokens.cpu(), twin.generate(TOKENS, **options))


def assert_compiles(module, *inputs):
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*inputs), module(*inputs))


def loaded_saved_and_loaded(folder, twin, device):
    """Loads `folder`/first by one way in, and what that saves as `folder`/again by the other.

    Returns both models and the saved tensors. It needs the `integration` fixture.
    """
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "first", device_map=device)
    assert_same_logits(model, twin)
    torch_fp4.save_pretrained(model, folder / "again")
    again = torch_fp4.from_pretrained(folder / "again", device=device)
    state = model.state_dict()
    kept = again.state_dict()
    assert all(name.endswith("input_global_scale") for name in state.keys() - kept)  # weight-only
    for name, tensor in kept.items():
        ulp = 2**-23 if name.endswith("global_scale") else 0  # it is stored as its reciprocal
        torch.testing.assert_close(tensor, state[name], rtol=ulp, atol=0)
    return model, again, load_file(folder / "again/model.safetensors")


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


def files_in(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }
