"""Llama with a static cache, in plain torch, with the projection names of transformers.

Each decoder layer is one function of its module, so that it is compiled once for all of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_ROPE_BASE = 500_000.0
_NORM_EPSILON = 1e-5
WEIGHT_DEVIATION = 0.02

Cache = tuple[Tensor, Tensor]  # keys and values


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int

    @property
    def qkv_widths(self) -> list[int]:
        return [heads * self.head_size for heads in (self.heads, self.kv_heads, self.kv_heads)]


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


def split_heads(
    qkv: Sequence[Tensor], shape: Shape, cache: Cache | None, positions: Positions
) -> tuple[Tensor, Tensor, Tensor]:
    """Also rotates q and k, and writes k and v to the cache."""
    q, k, v = (each.unflatten(-1, (-1, shape.head_size)).transpose(1, 2) for each in qkv)
    q, k = positions.rotate(q), positions.rotate(k)
    if cache is not None:
        keys, values = cache
        keys[:, :, positions.indices] = k
        values[:, :, positions.indices] = v
    return q, k, v


class _Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.q_proj, self.k_proj, self.v_proj = (
            _projection(shape.hidden, width) for width in shape.qkv_widths
        )
        self.o_proj = _projection(shape.qkv_widths[0], shape.hidden)
        self.float_qkv: nn.Linear | None = None

    def forward(self, x: Tensor, cache: Cache | None, positions: Positions) -> Tensor:
        if self.float_qkv is None:
            projected = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        else:
            projected = self.float_qkv(x).split(self.shape.qkv_widths, dim=-1)
        q, k, v = split_heads(projected, self.shape, cache, positions)
        if positions.mask is None or cache is None:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            mixed = mixed.transpose(1, 2)
        else:
            # The heads that share a key become its queries, so the cache is read once.
            q = q.reshape(1, self.shape.kv_heads, -1, self.shape.head_size)
            mixed = F.scaled_dot_product_attention(q, *cache, attn_mask=positions.mask)
        result: Tensor = self.o_proj(mixed.reshape(x.shape))
        return result


class _MLP(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = _projection(shape.hidden, shape.intermediate)
        self.up_proj = _projection(shape.hidden, shape.intermediate)
        self.down_proj = _projection(shape.intermediate, shape.hidden)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
        return result


class _FusedFloatMLP(nn.Module):
    def __init__(self, mlp: _MLP) -> None:
        super().__init__()
        self.gate_up_proj = _stacked(mlp.gate_proj, mlp.up_proj)
        self.down_proj = mlp.down_proj

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x).chunk(2, dim=-1)
        result: Tensor = self.down_proj(F.silu(gate) * up)
        return result


class Layer(nn.Module):
    def __init__(self, shape: Shape, attention: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(shape.hidden, _NORM_EPSILON)
        self.attention = attention
        self.mlp_norm = nn.RMSNorm(shape.hidden, _NORM_EPSILON)
        self.mlp = mlp

    def forward(
        self, residual: Tensor, update: Tensor, cache: Cache | None, positions: Positions
    ) -> tuple[Tensor, Tensor]:
        """The last update is added by the next layer, where it joins the norm's kernel."""
        residual = residual + update
        residual = residual + self.attention(self.attention_norm(residual), cache, positions)
        return residual, self.mlp(self.mlp_norm(residual))


LayerFunction = Callable[[Layer, Tensor, Tensor, Cache | None, Positions], tuple[Tensor, Tensor]]


class Llama(nn.Module):
    def __init__(self, shape: Shape, layer: Callable[[], Layer], spare_slots: int = 0) -> None:
        super().__init__()
        self.shape = shape
        self.spare_slots = spare_slots  # in the cache, after those of the context
        self.embed_tokens = nn.Embedding(shape.vocabulary, shape.hidden)
        self.layers = nn.ModuleList(layer() for _ in range(shape.layers))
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


def fill_randomly(model: Llama, device: torch.device) -> None:
    """Takes a model from the meta device to bfloat16. Stacks of experts are left to the caller."""
    model.bfloat16().requires_grad_(False).eval().to_empty(device=device)
    generator = torch.Generator(device).manual_seed(0)
    for name, parameter in model.named_parameters():
        if name.endswith("norm.weight"):
            parameter.fill_(1)
        elif parameter.dim() < 3:
            parameter.normal_(0, WEIGHT_DEVIATION, generator=generator)


def random_llama(shape: Shape, device: torch.device) -> Llama:
    """The same weights at every call."""
    with torch.device("meta"):
        model = Llama(shape, lambda: Layer(shape, _Attention(shape), _MLP(shape)))
    fill_randomly(model, device)
    return model


def fuse_in_float(model: Llama) -> Llama:
    """What `fuse_projections` does for packed layers, so that the baseline gains too."""
    for layer in model.layers:
        attention, mlp = layer.attention, layer.mlp
        assert isinstance(attention, _Attention)
        assert isinstance(mlp, _MLP)
        attention.float_qkv = _stacked(attention.q_proj, attention.k_proj, attention.v_proj)
        del attention.q_proj, attention.k_proj, attention.v_proj
        layer.mlp = _FusedFloatMLP(mlp)
    return model


class Session:
    """One sequence and its cache. No method waits for the device, so each can be captured."""

    def __init__(self, model: Llama, context: int) -> None:
        shape, like = model.shape, model.lm_head.weight
        self._model = model
        size = (1, shape.kv_heads, context + model.spare_slots, shape.head_size)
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
