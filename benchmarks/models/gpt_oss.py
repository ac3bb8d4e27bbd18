"""gpt-oss's decoder layer, for the model and the session of `llama`, with three kinds of experts.

Every layer attends to the whole context, where gpt-oss has a window in every other one.
"""

from dataclasses import dataclass

import torch
import torch._inductor.test_operators
import torch.nn.functional as F
from torch import Tensor, nn

import torch_fp4
from benchmarks.models import llama
from benchmarks.models.llama import Cache, Llama, Positions
from torch_fp4.nn._routing import route

_ALPHA, _LIMIT = 1.702, 7.0
# One is needed. More keep the mask aligned as the attention kernel wants it.
_SPARE_SLOTS = 16


@dataclass(frozen=True)
class Shape(llama.Shape):
    experts: int
    top_k: int


def _gated(both: Tensor) -> Tensor:
    gate, up = both[..., ::2].clamp(max=_LIMIT), both[..., 1::2].clamp(-_LIMIT, _LIMIT)
    return (up + 1) * gate * torch.sigmoid(_ALPHA * gate)


class _FloatProjection(nn.Module):
    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))
        self.bias = nn.Parameter(torch.empty(shape[:2]))


class _FloatExperts(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_up = _FloatProjection(shape.experts, 2 * shape.intermediate, shape.hidden)
        self.down = _FloatProjection(shape.experts, shape.hidden, shape.intermediate)

    def forward(self, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        if len(x) == 1:
            return (self._chosen(x, index[0]).float() * weights.T).sum(0, keepdim=True).to(x.dtype)
        # A prompt is not timed, so every expert takes all of it.
        both = torch.baddbmm(
            self.gate_up.bias[:, None],
            x.expand(len(self.down.bias), -1, -1),
            self.gate_up.weight.mT,
        )
        y = torch.baddbmm(self.down.bias[:, None], _gated(both), self.down.weight.mT)
        chosen = y[index, torch.arange(len(x), device=x.device)[:, None]]
        return (chosen.float() * weights[..., None]).sum(1).to(x.dtype)

    def _chosen(self, x: Tensor, index: Tensor) -> Tensor:
        """A row for each of one token's experts, with no other expert read and no wait."""
        raise NotImplementedError


class GatherExperts(_FloatExperts):
    """Inductor fuses the gather, the product and the sum, so no weight is copied."""

    def _chosen(self, x: Tensor, index: Tensor) -> Tensor:
        def project(projection: _FloatProjection, x: Tensor) -> Tensor:
            return (projection.weight[index].float() * x[:, None]).sum(-1) + projection.bias[index]

        gated = _gated(project(self.gate_up, x)).to(x.dtype)
        # Otherwise inductor may compute the gate again for every weight that it multiplies.
        return project(self.down, torch.ops._inductor_test.realize(gated))


class GroupedExperts(_FloatExperts):
    """torch's grouped product, after the routing of `nn.Experts`."""

    def _chosen(self, x: Tensor, index: Tensor) -> Tensor:
        rows, offsets = route(index, len(self.down.bias))
        each_row = torch.arange(len(index), device=x.device)
        ascending = ((rows == each_row[:, None]) * index).sum(1)
        both = F.grouped_mm(x.repeat(len(index), 1), self.gate_up.weight.mT, offs=offsets)
        gated = _gated(both + self.gate_up.bias[ascending])
        y: Tensor = F.grouped_mm(gated, self.down.weight.mT, offs=offsets)
        return y[rows] + self.down.bias[index]


def _packed_experts(shape: Shape) -> nn.Module:
    sizes = shape.experts, shape.hidden, shape.intermediate
    return torch_fp4.nn.Experts(
        *sizes, bias=True, format="mxfp4", interleaved=True, alpha=_ALPHA, limit=_LIMIT, up_shift=1
    )


EXPERTS = {"mxfp4": _packed_experts, "bf16-gather": GatherExperts, "bf16-grouped": GroupedExperts}


class _Attention(nn.Module):
    """A sink is a slot of the cache that is never written, with the sink's logit as its mask."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.qkv_proj = nn.Linear(shape.hidden, sum(shape.qkv_widths))
        self.o_proj = nn.Linear(shape.qkv_widths[0], shape.hidden)
        self.sinks = nn.Parameter(torch.empty(shape.heads))

    def forward(self, x: Tensor, cache: Cache, positions: Positions) -> Tensor:
        shape, (keys, values) = self.shape, cache
        projected = self.qkv_proj(x).split(shape.qkv_widths, dim=-1)
        q, _, _ = llama.split_heads(projected, shape, cache, positions)
        slots = torch.arange(keys.shape[2], device=x.device)
        causal = torch.where(slots <= positions.indices[:, None], 0, -torch.inf).to(x.dtype)
        mask = torch.where(slots == len(slots) - 1, self.sinks[:, None, None], causal)
        # The heads that share a key become its queries, so the cache is read once.
        mixed = F.scaled_dot_product_attention(
            q.reshape(1, shape.kv_heads, -1, shape.head_size),
            keys,
            values,
            attn_mask=mask.view(1, shape.kv_heads, -1, len(slots)),
        )
        result: Tensor = self.o_proj(mixed.reshape(q.shape).transpose(1, 2).flatten(2))
        return result


class _Mixture(nn.Module):
    def __init__(self, shape: Shape, variant: str) -> None:
        super().__init__()
        self.top_k = shape.top_k
        self.router = nn.Linear(shape.hidden, shape.experts)
        self.experts = EXPERTS[variant](shape)

    def forward(self, x: Tensor) -> Tensor:
        logits, index = self.router(x[0]).topk(self.top_k, sorted=False)
        result: Tensor = self.experts(x[0], index, logits.softmax(-1))[None]
        return result


@torch.no_grad()
def random_gpt_oss(shape: Shape, variant: str, device: torch.device) -> Llama:
    """Every variant draws the same weights. Packed ones are never whole in bfloat16."""

    def layer() -> llama.Layer:
        return llama.Layer(shape, _Attention(shape), _Mixture(shape, variant))

    with torch.device("meta"):
        model = Llama(shape, layer, _SPARE_SLOTS)
    llama.fill_randomly(model, device)
    generator = torch.Generator(device).manual_seed(1)
    matrices = {
        "gate_up": (2 * shape.intermediate, shape.hidden),
        "down": (shape.hidden, shape.intermediate),
    }
    for name, projection in model.named_modules():
        if size := matrices.get(name.rpartition(".")[2]):
            codes, matrix = projection.get_parameter("weight"), model.lm_head.weight.new_empty(size)
            for expert in range(shape.experts):
                matrix.normal_(0, llama.WEIGHT_DEVIATION, generator=generator)
                if codes.is_floating_point():
                    codes[expert] = matrix
                else:
                    packed = torch_fp4.quantize(matrix, "mxfp4")
                    codes[expert] = packed.codes
                    projection.get_parameter("weight_scale")[expert] = packed.scale
    return model
