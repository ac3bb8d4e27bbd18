"""Trials of a whole layer of experts: an `nn.Experts` call, its floor, and bfloat16."""

import dataclasses
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_fp4._bench import trials
from torch_fp4._bench.groups import Row
from torch_fp4._bench.timing import Trial, rotation
from torch_fp4._dispatch.experts.routing import route
from torch_fp4._testing.experts import ACTIVATIONS, ExpertsCase, ExpertsOperands
from torch_fp4.nn import Experts

_ROUTINGS = 32


def _layer_of(row: Row) -> ExpertsCase:
    assert row.layer is not None
    return row.layer


def _rotating(
    copies: list[Callable[[Tensor], Tensor]], index: Tensor, row: Row
) -> list[Callable[[], Tensor]]:
    """A few tokens read only a few experts, so those change too. The last call has `index`."""
    experts, count = _layer_of(row).experts, 1 if row.job == "host" else _ROUTINGS
    shifts = [turn * experts // count for turn in reversed(range(count))]
    return [
        partial(copies[turn % len(copies)], (index + shift) % experts)
        for turn, shift in enumerate(shifts)
    ]


def _module(operands: ExpertsOperands, weights: tuple[Tensor, ...]) -> Experts:
    case = operands.case
    sizes = case.experts, case.hidden_size, case.intermediate_size
    gate = ACTIVATIONS[case.activation]
    module = Experts(*sizes, bool(case.bias), format=case.format, device="meta", **gate)
    state: dict[str, Tensor] = {}
    for name, stack, (codes, scale) in (
        ("gate_up", operands.gate_up, weights[:2]),
        ("down", operands.down, weights[2:]),
    ):
        own = {"weight": codes, "weight_scale": scale, "bias": stack.bias}
        own["weight_global_scale"] = stack.w_global_scale
        state |= {f"{name}.{key}": value for key, value in own.items() if value is not None}
    module.load_state_dict(state, assign=True)
    module.precision = case.precision
    return module.requires_grad_(False)


def ours(row: Row, device: torch.device) -> list[Trial]:
    operands = _layer_of(row).build(device)
    first, second = operands.gate_up, operands.down

    def call(module: Experts, index: Tensor) -> Tensor:
        result: Tensor = module(operands.x, index, operands.top_k_weights)
        return result

    weights = rotation(first.w, first.w_scale, second.w, second.w_scale)
    copies: list[Callable[[Tensor], Tensor]] = [
        partial(call, _module(operands, each)) for each in weights
    ]
    return [Trial(_rotating(copies, operands.top_k_index, row), operands.assert_close)]


def read_floor(row: Row, device: torch.device) -> list[Trial]:
    """One launch that reads as many bytes as the chosen experts have."""
    layer = _layer_of(row)
    chosen = (1,) * len(layer.draw_index().unique())
    stacks = (dataclasses.replace(case, group_sizes=chosen) for case in layer.projections)
    return trials.read_bytes(sum(map(trials.weight_bytes, stacks)), device)


def dense(row: Row, device: torch.device) -> list[Trial]:
    """torch's grouped product on unquantised weights, with no bias and a plain SwiGLU."""
    layer, draw = _layer_of(row), partial(torch.randn, dtype=torch.bfloat16, device=device)
    x, weights = draw(layer.tokens, layer.hidden_size), draw(layer.tokens, layer.top_k)

    def call(gate_up: Tensor, down: Tensor, index: Tensor) -> Tensor:
        routing = route(index, layer.experts)
        rows = routing.dispatch(x).contiguous()
        gate, up = torch._grouped_mm(rows, gate_up.mT, routing.offsets).chunk(2, dim=-1)
        results = torch._grouped_mm(F.silu(gate) * up, down.mT, routing.offsets)
        return routing.combine(results, weights).to(x.dtype)

    stacks = rotation(*(draw(*case.w_rows, case.k) for case in layer.projections))
    copies: list[Callable[[Tensor], Tensor]] = [partial(call, *each) for each in stacks]
    return [Trial(_rotating(copies, layer.draw_index().to(device), row))]
