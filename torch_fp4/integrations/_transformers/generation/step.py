"""What a covered model computes for one new token of each sequence, from its own modules' weights.

With packed, fused layers a decoder layer is four products and attention: each product takes in the
norm before it or the residual after it. Any other projection, such as a float one or one with an
adapter, is called as the module that it is, and so is a mixture of experts.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.activations import ACT2CLS

from torch_fp4._models.fusion import FusedPart
from torch_fp4.integrations._transformers.generation.attention import LayerCache, Settings, attend
from torch_fp4.integrations._transformers.generation.norms import norm_options, normalize
from torch_fp4.nn import Linear
from torch_fp4.nn._call import call_op
from torch_fp4.nn._precision import keywords

Rotations = dict[str | None, Tensor]  # by the type of layer, or under None if all rotate alike


def rotations(decoder: Any, positions: Tensor, like: Tensor) -> Rotations:
    """From positions [steps, batch] to the `rotation` of `attend` for each step."""
    embedding, config = decoder.rotary_emb, decoder.config
    tables = {}
    for kind in embedding.rope_type if isinstance(embedding.rope_type, dict) else [None]:
        cos, sin = embedding(like, positions, kind) if kind else embedding(like, positions)
        half = cos.shape[-1] // (1 if config.model_type == "gpt_oss" else 2)  # the others repeat it
        for_k = for_q = torch.cat([cos[..., :half], sin[..., :half]], dim=-1).float()
        if config.model_type == "ministral3":  # its queries grow with the position
            rope = config.rope_parameters
            contexts = positions[..., None] // rope["original_max_position_embeddings"]
            for_q = for_k * (1 + rope["llama_4_scaling_beta"] * contexts.log1p())
        tables[kind] = torch.stack([for_q, for_k], dim=2)
    return tables


def hidden_states(decoder: Any, x: Tensor, caches: list[LayerCache], turns: Rotations) -> Tensor:
    """From the embeddings [batch, hidden size] to the input of the head."""
    config = decoder.config
    windows = [getattr(each, "sliding_window", 0) for each in DynamicCache(config=config).layers]
    for index, (layer, cache) in enumerate(zip(decoder.layers, caches, strict=False)):
        rotation = turns[None if None in turns else config.layer_types[index]]
        attention = layer.self_attn
        q, k, v = _queries_keys_values(x, layer.input_layernorm, attention)
        mixed = attend(q, k, v, rotation, cache, _settings(attention, windows[index]))
        x = _finish_layer(layer, mixed, x)
    return normalize(x, decoder.norm)


def logits(model: Any, hidden: Tensor) -> Tensor:
    result: Tensor = model.lm_head(hidden)
    # Of the models that take images, only Gemma 4 applies the cap of its text config.
    config = model.config.text_config if model.config.model_type == "gemma4" else model.config
    cap = getattr(config, "final_logit_softcapping", None)
    return result if cap is None else torch.tanh(result / cap) * cap


def _queries_keys_values(x: Tensor, norm: Any, attention: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Gemma 4 normalises its values, and some of its layers take them from the keys."""
    parts = ("q", "k") if attention.v_proj is None else ("q", "k", "v")
    q, k, *own_values = _project(x, norm, attention, "qkv", parts)
    v = own_values[0] if own_values else k
    if hasattr(attention, "v_norm"):
        heads = v.unflatten(1, (-1, attention.head_dim))
        v = torch.rms_norm(
            heads, [attention.head_dim], None, attention.config.rms_norm_eps
        ).flatten(1)
    return q, k, v


def _settings(attention: Any, window: int) -> Settings:
    config, softcap = attention.config, 0.0
    # transformers' sdpa leaves the cap out, and the prompt's tokens went through that.
    if config.model_type == "gemma2" and config._attn_implementation != "sdpa":
        softcap = attention.attn_logit_softcapping or 0.0
    settings = Settings(attention.scaling, window, softcap, getattr(attention, "sinks", None))
    if not hasattr(attention, "q_norm"):
        return settings
    q_norm, k_norm = attention.q_norm, attention.k_norm
    return settings._replace(q_norm=q_norm.weight, k_norm=k_norm.weight, **norm_options(q_norm))


def _finish_layer(layer: Any, mixed: Tensor, x: Tensor) -> Tensor:
    """All that follows attention."""
    out, mlp, norm = layer.self_attn.o_proj, layer.mlp, layer.post_attention_layernorm
    if hasattr(layer, "pre_feedforward_layernorm"):  # from Gemma 2 on, updates have norms too
        x = x + normalize(out(mixed), norm)
        update = mlp.down_proj(_gated(x, layer.pre_feedforward_layernorm, mlp))
        x = x + normalize(update, layer.post_feedforward_layernorm)
        return x * layer.layer_scalar if hasattr(layer, "layer_scalar") else x
    x = _add_product(x, out, mixed)
    if not hasattr(mlp, "experts"):
        return _add_product(x, mlp.down_proj, _gated(x, norm, mlp))
    mixture = mlp(normalize(x, norm)[:, None])
    update = mixture[0] if isinstance(mixture, tuple) else mixture  # gpt-oss adds the routing
    result: Tensor = x + update[:, 0]
    return result


def _gated(x: Tensor, norm: Any, mlp: Any) -> Tensor:
    is_silu = type(mlp.act_fn) in (torch.nn.SiLU, ACT2CLS["silu"])
    if is_silu and (fused := _fused(mlp, "gate_up", ("gate", "up"))):
        return _norm_product(torch.ops.fp4.norm_swiglu.default, x, norm, fused)
    gate, up = _project(x, norm, mlp, "gate_up", ("gate", "up"))
    result: Tensor = mlp.act_fn(gate) * up
    return result


def _project(x: Tensor, norm: Any, owner: Any, whole: str, parts: tuple[str, ...]) -> list[Tensor]:
    """Each of these projections of the normalised x."""
    layers = [getattr(owner, f"{part}_proj") for part in parts]
    if fused := _fused(owner, whole, parts):
        columns = _norm_product(torch.ops.fp4.norm_gemm.default, x, norm, fused)
        return list(columns.split([layer.out_features for layer in layers], dim=1))
    x = normalize(x, norm)
    return [layer(x) for layer in layers]


def _fused(owner: Any, whole: str, parts: tuple[str, ...]) -> Linear | None:
    """The one layer that stands for these projections, unless an adapter has come between."""
    if not all(type(getattr(owner, f"{part}_proj")) is FusedPart for part in parts):
        return None
    layer = getattr(owner, f"{whole}_proj")
    return layer if _is_weight_only(layer) else None


def _is_weight_only(layer: Any) -> bool:
    return type(layer) is Linear and not layer.quantize_x


def _norm_product(op: Any, x: Tensor, norm: Any, layer: Linear) -> Tensor:
    codes, scale, global_scale, bias = layer._tensors()
    options = keywords(layer.format, layer._precision) | norm_options(norm)
    return call_op(op, (x, codes, scale, norm.weight, global_scale, bias), options)


def _add_product(residual: Tensor, layer: Any, x: Tensor) -> Tensor:
    if not _is_weight_only(layer):
        return torch.add(residual, layer(x))
    codes, scale, global_scale, bias = layer._tensors()
    operands = x, codes, scale, residual, global_scale, bias
    return call_op(
        torch.ops.fp4.gemm_add.default, operands, keywords(layer.format, layer._precision)
    )
