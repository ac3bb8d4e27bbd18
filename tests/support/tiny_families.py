"""A small random model of each family that `prepare_for_generation` covers."""

import torch
from tiny_models import SIZES, transformers

import torch_fp4

_WINDOW = {"sliding_window": 6}
_MIXED = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_YARN = {
    "rope_type": "yarn",
    "factor": 8.0,
    "original_max_position_embeddings": 8,
    "rope_theta": 1e4,
}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": _WINDOW,
    "ministral": _MIXED,
    "ministral3": {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.5}},
    "mixtral": {"num_local_experts": 4},
    "qwen2": _MIXED | {"use_sliding_window": True},
    "qwen3": {},
    "qwen2_moe": _EXPERTS | {"shared_expert_intermediate_size": 64},
    "qwen3_moe": _EXPERTS | {"mlp_only_layers": [1]},
    "gemma": {},
    "gemma2": _MIXED | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 5.0},
    "gemma3_text": _MIXED,
    "gemma4_text": _MIXED
    | {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 5.0}
    | {"attention_k_eq_v": True, "global_head_dim": 96, "num_global_key_value_heads": 1},
    "gpt_oss": _WINDOW
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "rope_parameters": _YARN},
}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}


def config_of(family, **settings):
    # Tied to the embeddings, a random head would repeat its input.
    usual = SIZES | _TOKENS | {"head_dim": 64, "tie_word_embeddings": False}
    return transformers.AutoConfig.for_model(family, **usual | FAMILIES.get(family, {}) | settings)


@torch.no_grad()
def randomized(model):
    """Norms, biases and sinks start as constants, which would hide a mistake in their use."""
    for tensor in model.state_dict().values():
        if tensor.dim() == 1:
            tensor.add_(torch.randn_like(tensor), alpha=0.3)
    return model.eval()


def float_model(family="llama", **settings):
    return randomized(transformers.AutoModelForCausalLM.from_config(config_of(family, **settings)))


def packed_model(family="llama", format="nvfp4", **settings):
    return torch_fp4.quantize_model(float_model(family, **settings), format)
