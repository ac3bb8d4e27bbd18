"""Which models and calls take the fast path. Each function returns a reason against, or None.

Every call asks again, as a model may be moved, hooked or given an adapter after it was prepared.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module
from transformers import DynamicCache, GenerationConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.generation.configuration_utils import GenerationMode

from torch_fp4._models.selection import holds_float_experts

DEVICE_TYPES = {"cuda"}

# Those whose decoder layers `step.py` computes.
_MODEL_TYPES = {
    *("llama", "mistral", "ministral", "ministral3", "mixtral", "gpt_oss"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
    *("gemma", "gemma2", "gemma3_text", "gemma4_text"),
}
# These add images to the prompt of such a model, and nothing to a decoding step.
_MULTIMODAL_TYPES = {"gemma3", "gemma4", "mistral3"}
_UNCOVERED_SETTINGS = ("hidden_size_per_layer_input", "num_kv_shared_layers", "enable_moe_block")

# Beside the family's own, the modules that are known not to wait for the device.
_KNOWN_MODULES = (
    *("torch.nn.modules.", "transformers.activations.", "peft.tuners.lora.layer.Linear"),
    *("torch_fp4.nn.", "torch_fp4._models.", "torch_fp4.integrations."),
)
_KNOWN_ATTENTION = ("eager", "sdpa", "flash_attention", "flex_attention", "kernels-community/")
_REPLACEABLE_CACHES = (None, "dynamic", "static", "sliding_window")


def why_not_model(model: Any) -> str | None:
    return _why_not_architecture(model) or _why_not_state(model) or _why_not_modules(model)


def why_not_call(config: GenerationConfig, arguments: dict[str, Any]) -> str | None:
    mode = config.get_generation_mode(arguments.get("assistant_model"))
    if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        return f"the call asks for {mode.value.replace('_', ' ')}"
    if config.is_assistant:
        return "the model is another's assistant"
    for name in ("output_attentions", "output_hidden_states", "token_healing"):
        if getattr(config, name):
            return f"the call has {name}"
    for name in ("custom_generate", "synced_gpus"):
        if arguments.get(name):
            return f"the call has {name}"
    if not config.use_cache:
        return "the call has use_cache=False"
    if config.cache_implementation not in _REPLACEABLE_CACHES:
        return f"the call has cache_implementation={config.cache_implementation!r}"
    cache = arguments.get("cache", arguments.get("past_key_values"))
    if cache is not None and not is_plain_cache(cache):
        return f"the call's {type(cache).__name__} is not a plain DynamicCache"
    return None


def is_plain_cache(cache: Any) -> bool:
    return (
        type(cache) is DynamicCache
        and not cache.offloading
        and all(type(each) in (DynamicLayer, DynamicSlidingWindowLayer) for each in cache.layers)
    )


def _why_not_architecture(model: Any) -> str | None:
    config = model.config.get_text_config()
    if (
        model.config.model_type not in _MODEL_TYPES | _MULTIMODAL_TYPES
        or config.model_type not in _MODEL_TYPES
        or not type(model).__module__.startswith("transformers.models.")
    ):
        return f"{type(model).__name__} is not one of the architectures that it covers"
    for name in _UNCOVERED_SETTINGS:
        if getattr(config, name, None):
            return f"the model's config sets {name}"
    if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        return "the model's attention is bidirectional"
    if not config._attn_implementation.startswith(_KNOWN_ATTENTION):
        return f"the model's attention is {config._attn_implementation!r}"
    kinds = model.get_decoder().rotary_emb.rope_type
    for kind in kinds.values() if isinstance(kinds, dict) else [kinds]:
        if "dynamic" in kind or kind == "longrope":
            return f"the model's {kind} rotary embedding changes with the length"
    return None


def _why_not_state(model: Any) -> str | None:
    decoder = model.get_decoder()
    parameters = dict(decoder.named_parameters())
    device, *other_devices = {
        each.device for each in [*parameters.values(), *model.lm_head.parameters()]
    }
    if other_devices:
        return "the model is spread over several devices"
    if device.type not in DEVICE_TYPES:
        return f"the model is on the {device.type.upper()}"
    dtype = getattr(decoder.embed_tokens, "dtype", decoder.embed_tokens.weight.dtype)
    if any(each.dtype != dtype for name, each in parameters.items() if "norm" in name):
        return "the model's norms and embeddings differ in dtype"
    if torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type) != dtype:
        return "autocast changes the model's dtype"
    if decoder.training and (decoder.config.attention_dropout or decoder.gradient_checkpointing):
        return "the model is in training mode"
    if "prepare_inputs_for_generation" in vars(model) and _is_prompt_tuned(model):
        return "an adapter adds tokens to the model's prompt"
    return None


def _is_prompt_tuned(model: Any) -> bool:
    """PEFT then puts a method of its own model here for the length of a call."""
    return getattr(model.prepare_inputs_for_generation, "__self__", None) is not model


def _why_not_modules(model: Any) -> str | None:
    for name, module in model.named_modules():
        if "forward" in vars(module):
            return f"the `forward` of {name or 'the model'} has been replaced"
        if any(_foreign_hooks(module)):
            return f"{name or 'the model'} has a hook, which a CUDA graph would not call"
    decoder = model.get_decoder()
    known = (*_KNOWN_MODULES, f"{type(decoder).__module__}.")
    for name, module in decoder.named_modules():
        kind = f"{type(module).__module__}.{type(module).__name__}"
        if name.startswith(("layers.", "norm")) and not kind.startswith(known):
            return f"{name} is a {kind}"
        if vars(module).get("lora_variant"):
            return f"{name} has a variant of LoRA"
        if name.endswith(".experts") and holds_float_experts(name, module):
            return "the model's experts are not quantised"
    return None


def _foreign_hooks(module: Module) -> Iterator[Any]:
    """transformers leaves hooks of its own, which are idle unless hidden states are asked for."""
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        if getattr(hook, "__module__", None) != "transformers.utils.output_capturing":
            yield hook
