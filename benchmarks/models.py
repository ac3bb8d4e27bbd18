"""transformers' own models in the shapes of published ones, with random weights."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import torch_fp4


def _shape(family: str, *sizes: int, **others: Any) -> dict[str, Any]:
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size")
    heads = ("num_attention_heads", "num_key_value_heads", "head_dim")
    return {"model_type": family, **dict(zip(names + heads, sizes, strict=True)), **others}


SHAPES = {
    "llama-3-8b": _shape("llama", 32, 4096, 14336, 128256, 32, 8, 128),
    "llama-3.2-1b": _shape("llama", 16, 2048, 8192, 128256, 32, 8, 64, tie_word_embeddings=True),
    "qwen3-8b": _shape("qwen3", 36, 4096, 12288, 151936, 32, 8, 128),
    "gemma-3-12b": _shape("gemma3_text", 48, 3840, 15360, 262208, 16, 8, 256, sliding_window=1024),
    "gpt-oss-20b": _shape("gpt_oss", 24, 2880, 2880, 201088, 64, 8, 64, num_local_experts=32),
    "qwen3-30b-a3b": _shape(
        "qwen3_moe", 48, 2048, 6144, 151936, 32, 4, 128, num_experts=128, moe_intermediate_size=768
    ),
}
_TINY = _shape("", 2, 64, 96, 96, 4, 2, 16, pad_token_id=None)
_TINY_EXPERTS = {"num_local_experts": 8, "num_experts": 8, "moe_intermediate_size": 32}
_RANK = 16
_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
_MLP = ["gate_proj", "up_proj", "down_proj"]
_EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def build(name: str, format: str, tiny: bool, **settings: Any) -> Any:
    """On the GPU, or in miniature on the CPU. The embeddings and the head stay bfloat16."""
    shape: dict[str, Any] = SHAPES[name] | {"max_position_embeddings": 131072, "eos_token_id": None}
    if tiny:
        shape |= _TINY | {"model_type": shape["model_type"]}
        shape |= {key: value for key, value in _TINY_EXPERTS.items() if key in shape}
    torch.manual_seed(0)
    with torch.device("cpu" if tiny else "cuda"):
        config = AutoConfig.for_model(**shape | settings)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if format != "bf16":
        # gpt-oss is published with only its experts packed.
        torch_fp4.quantize_model(model, format, skip=["self_attn"] if "gpt-oss" in name else [])
    return model.eval().requires_grad_(False)


def with_lora(base: Any, adapters: str) -> Any:
    """PEFT's model, with adapters on "all" projections or on those of "attention"."""
    import peft  # only some benchmarks need it

    has_experts = any(name.endswith(".experts") for name, _ in base.named_modules())
    config = peft.LoraConfig(
        r=_RANK,
        target_modules=_ATTENTION + (_MLP if adapters == "all" and not has_experts else []),
        target_parameters=_EXPERTS if adapters == "all" and has_experts else None,
    )
    with base.device:
        return peft.get_peft_model(base, config)


def under_each(precisions: Iterable[str], model: torch.nn.Module) -> Iterator[str]:
    """Gives the FP4 layers each precision in turn. A float model has one turn, as "exact"."""
    kinds = torch_fp4.nn.Linear, torch_fp4.nn.Experts
    layers: list[Any] = [module for module in model.modules() if isinstance(module, kinds)]
    for precision in precisions if layers else ["exact"]:
        for layer in layers:
            layer.precision = precision
        yield precision


def random_tokens(model: Any, batch: int, length: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(1, model.config.vocab_size, (batch, length), generator=generator)
    return tokens.to(model.device)
