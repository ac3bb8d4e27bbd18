"""Llama with a static cache, in plain torch, with the module names of transformers.

Each decoder layer is one function of its module, so that it is compiled once for all of them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_ROPE_BASE = 500_000.0
_NORM_EPSILON = 1e-5
_WEIGHT_DEVIATION = 0.02

Cache = tuple[Tensor, Tensor]  # keys and values


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocabulary: int

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads


@dataclass(frozen=True)
class Positions:
    """What every layer needs to know of where the tokens stand."""

    indices: Tensor
    cos: Tensor
    sin: Tensor
    mask: Tensor | None  # to add to one token's scores; None for a whole prompt

    def rotate(self, x: Tensor) -> Tensor:
        first, second = x.float().chunk(2, dim=-1)
        return (x * self.cos + torch.cat([-second, first], dim=-1) * self.sin).to(x.dtype)


def _cos_and_sin(indices: Tensor, head_size: int) -> tuple[Tensor, Tensor]:
    pairs = torch.arange(0, head_size, 2, device=indices.device)
    angles = torch.outer(indices, _ROPE_BASE ** (-pairs / head_size)).repeat(1, 2)
    return angles.cos(), angles.sin()


def _projection(in_features: int, out_features: int) -> nn.Linear:
    return nn.Linear(in_features, out_features, bias=False)


def _stacked(*layers: nn.Linear) -> nn.Linear:
    weight = torch.cat([layer.weight for layer in layers])
    stacked = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    stacked.weight = nn.Parameter(weight, requires_grad=False)
    return stacked


class Layer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.attention_norm = nn.RMSNorm(shape.hidden, _NORM_EPSILON)
        self.q_proj = _projection(shape.hidden, shape.hidden)
        self.k_proj = _projection(shape.hidden, shape.kv_heads * shape.head_size)
        self.v_proj = _projection(shape.hidden, shape.kv_heads * shape.head_size)
        self.o_proj = _projection(shape.hidden, shape.hidden)
        self.mlp_norm = nn.RMSNorm(shape.hidden, _NORM_EPSILON)
        self.gate_proj = _projection(shape.hidden, shape.intermediate)
        self.up_proj = _projection(shape.hidden, shape.intermediate)
        self.down_proj = _projection(shape.intermediate, shape.hidden)
        self.is_fused_in_float = False

    def fuse_in_float(self) -> None:
        """What `fuse_projections` does for packed layers, so that the baseline gains too."""
        self.qkv = _stacked(self.q_proj, self.k_proj, self.v_proj)
        self.gate_up = _stacked(self.gate_proj, self.up_proj)
        del self.q_proj, self.k_proj, self.v_proj, self.gate_proj, self.up_proj
        self.is_fused_in_float = True

    def forward(
        self, residual: Tensor, update: Tensor, cache: Cache | None, positions: Positions
    ) -> tuple[Tensor, Tensor]:
        """The last update is added by the next layer, where it joins the norm's kernel."""
        residual = residual + update
        residual = residual + self._attend(self.attention_norm(residual), cache, positions)
        x = self.mlp_norm(residual)
        if self.is_fused_in_float:
            gate, up = self.gate_up(x).chunk(2, dim=-1)
        else:
            gate, up = self.gate_proj(x), self.up_proj(x)
        return residual, self.down_proj(F.silu(gate) * up)

    def _attend(self, x: Tensor, cache: Cache | None, positions: Positions) -> Tensor:
        head_size, kv_heads = self.shape.head_size, self.shape.kv_heads
        if self.is_fused_in_float:
            widths = [self.shape.hidden, kv_heads * head_size, kv_heads * head_size]
            projected = self.qkv(x).split(widths, dim=-1)
        else:
            projected = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        q, k, v = (each.unflatten(-1, (-1, head_size)).transpose(1, 2) for each in projected)
        q, k = positions.rotate(q), positions.rotate(k)
        if cache is not None:
            keys, values = cache
            keys[:, :, positions.indices] = k
            values[:, :, positions.indices] = v

        if positions.mask is None:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            mixed = mixed.transpose(1, 2)
        else:
            # The heads that share a key become its queries, so the cache is read once.
            q = q.reshape(1, kv_heads, -1, head_size)
            mixed = F.scaled_dot_product_attention(q, keys, values, attn_mask=positions.mask)
        result: Tensor = self.o_proj(mixed.reshape(x.shape))
        return result


LayerFunction = Callable[[Layer, Tensor, Tensor, Cache | None, Positions], tuple[Tensor, Tensor]]


class Llama(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.embed_tokens = nn.Embedding(shape.vocabulary, shape.hidden)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.hidden, _NORM_EPSILON)
        self.lm_head = _projection(shape.hidden, shape.vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        """The logits of every token, with no cache, as in training."""
        indices = torch.arange(tokens.shape[1], device=tokens.device)
        positions = Positions(indices, *_cos_and_sin(indices, self.shape.head_size), None)
        residual = self.embed_tokens(tokens)
        update = torch.zeros_like(residual)
        for layer in self.layers:
            residual, update = layer(residual, update, None, positions)
        logits: Tensor = self.lm_head(self.norm(residual + update))
        return logits


def random_llama(shape: Shape, device: torch.device) -> Llama:
    """The same bfloat16 weights at every call, made on the device."""
    with torch.device("meta"):
        model = Llama(shape).bfloat16().requires_grad_(False)
    model.to_empty(device=device)
    generator = torch.Generator(device).manual_seed(0)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.fill_(1)
        else:
            parameter.normal_(0, _WEIGHT_DEVIATION, generator=generator)
    return model.eval()


class Session:
    """One sequence and its cache. No method waits for the device, so each can be captured."""

    def __init__(self, model: Llama, context: int) -> None:
        shape, like = model.shape, model.lm_head.weight
        self._model = model
        size = (1, shape.kv_heads, context, shape.head_size)
        self._caches = [(like.new_zeros(size), like.new_zeros(size)) for _ in model.layers]
        self._slots = torch.arange(context, device=like.device)
        self._cos, self._sin = _cos_and_sin(self._slots, shape.head_size)
        self._masks = like.new_full((context, context), -torch.inf).triu(1)
        self.token = self._slots.new_zeros(1, 1)
        self.position = self._slots.new_zeros(1)

    def prefill(self, tokens: Tensor, run_layer: LayerFunction) -> Tensor:
        self.position.fill_(tokens.shape[1])
        return self._run(tokens, self._slots[: tokens.shape[1]], None, run_layer)

    def decode(self, run_layer: LayerFunction) -> Tensor:
        mask = self._masks[self.position].view(1, 1, 1, -1)
        logits = self._run(self.token, self.position, mask, run_layer)
        self.position += 1
        return logits

    def _run(
        self, tokens: Tensor, indices: Tensor, mask: Tensor | None, run_layer: LayerFunction
    ) -> Tensor:
        """Chooses the next token, and returns its logits."""
        positions = Positions(indices, self._cos[indices], self._sin[indices], mask)
        residual = self._model.embed_tokens(tokens)
        update = torch.zeros_like(residual)
        for layer, cache in zip(self._model.layers, self._caches, strict=True):
            assert isinstance(layer, Layer)
            residual, update = run_layer(layer, residual, update, cache, positions)
        logits: Tensor = self._model.lm_head(self._model.norm(residual[:, -1] + update[:, -1]))
        self.token.copy_(logits.argmax(-1, keepdim=True))
        return logits
