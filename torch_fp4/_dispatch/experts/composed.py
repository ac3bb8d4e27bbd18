"""A layer of experts as grouped products, with torch's ops for the routing around them."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_fp4._checks.experts import ExpertsArguments
from torch_fp4._dispatch.experts.routing import route

_MOST_SCRATCH_BYTES = 500_000_000


def compose(layer: ExpertsArguments) -> Tensor:
    routing = route(layer.top_k_index, layer.down.shape[0])
    hidden = _first_projection(layer, routing.dispatch(layer.x), routing.offsets)
    weight = layer.down, layer.down_scale, routing.offsets, layer.down_global_scale
    rows = torch.ops.fp4.grouped_gemm.default(hidden, *weight, layer.down_bias, **_options(layer))
    return routing.combine(rows, layer.top_k_weights).to(layer.result_dtype)


def compose_in_chunks(layer: ExpertsArguments) -> Tensor:
    """Bounds the scratch memory, whatever the number of tokens."""
    (tokens, hidden_size), top_k = layer.x.shape, layer.top_k_index.shape[1]
    # At most, with a product's own copy of float32 x, and with an activation in float32.
    row_bytes = 20 * (hidden_size + layer.gate_up.shape[1]) + 64
    chunk = max(_MOST_SCRATCH_BYTES // (row_bytes * max(top_k, 1)), 1)
    if tokens <= chunk:
        return compose(layer)
    result = layer.x.new_empty(layer.x.shape, dtype=layer.result_dtype)
    by_token = result, layer.x, layer.top_k_index, layer.top_k_weights
    for out, x, index, weights in zip(*(each.split(chunk) for each in by_token), strict=True):
        out.copy_(compose(replace(layer, x=x, top_k_index=index, top_k_weights=weights)))
    return result


def _options(layer: ExpertsArguments) -> dict[str, str | None]:
    return {"format": layer.format, "precision": layer.precision}


def _first_projection(layer: ExpertsArguments, rows: Tensor, offsets: Tensor) -> Tensor:
    weight = layer.gate_up, layer.gate_up_scale, offsets, layer.gate_up_global_scale
    operands = rows, *weight, layer.gate_up_bias
    if layer.activation == "swiglu":
        gate = {
            name: getattr(layer, name) for name in ("interleaved", "alpha", "limit", "up_shift")
        }
        hidden: Tensor = torch.ops.fp4.grouped_swiglu.default(*operands, **_options(layer), **gate)
        return hidden
    sums: Tensor = torch.ops.fp4.grouped_gemm.default(
        *operands, **_options(layer), out_dtype=torch.float32
    )
    if not layer.is_gated:
        return sums.relu().square().to(rows.dtype)
    gates, ups = (sums[:, ::2], sums[:, 1::2]) if layer.interleaved else sums.tensor_split(2, dim=1)
    approximate = "tanh" if layer.activation == "geglu_tanh" else "none"
    return (F.gelu(gates, approximate=approximate) * ups).to(rows.dtype)
