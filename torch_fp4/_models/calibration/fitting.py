"""Gathers a module's inputs, then writes better codes and scales into its packed twin.

The twin comes from the data-free rule. It keeps its global scales, and whatever no token reaches.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from torch_fp4._formats import FORMATS, NVFP4
from torch_fp4._models.calibration.batches import Batch
from torch_fp4._models.calibration.rounding import round_weights
from torch_fp4._models.calibration.statistics import Correlations, Regression, Tokens
from torch_fp4._models.selection import is_linear
from torch_fp4._quantized import Quantized, nvfp4_global_scale
from torch_fp4.nn._bytes import plain
from torch_fp4.nn._float_experts import FloatExperts
from torch_fp4.nn._linear import float_weight

# Experts are rounded together, as many as have this many weights and Hessian entries.
_ELEMENTS_PER_BATCH = 2**28


class Target(NamedTuple):
    name: str
    original: Module
    packed: Any


def inputs_of(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """Of a call to a linear layer or to experts."""
    return [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]


def fit_for(targets: Sequence[Target]) -> "LinearFit | ExpertsFit":
    return LinearFit(targets) if is_linear(targets[0].original) else ExpertsFit(*targets)


def _statistics(name: str, weights: Sequence[Tensor], first: Tokens) -> Correlations | Regression:
    if first.float_x is None:
        return Correlations(name, first.x.shape[1], first.x.device)
    return Regression(name, _stacked(weights, first.x.device), [len(each) for each in weights])


def _stacked(weights: Sequence[Tensor], device: torch.device) -> Tensor:
    return torch.cat([each.to(device) for each in weights]).float()


class LinearFit:
    """For linear layers that share an input, and so a Hessian."""

    def __init__(self, targets: Sequence[Target]) -> None:
        self._targets = targets
        self._statistics: Correlations | Regression | None = None

    def add(self, tokens: Tokens, routing: Sequence[Tensor], batch: Batch) -> None:
        tokens = batch.without_padding(tokens)
        if not len(tokens.x):
            return
        largest = tokens.x.abs().max()
        if self._statistics is None:
            self._statistics = _statistics(self._targets[0].name, self._weights(), tokens)
            self._largest = largest
        self._statistics.add(tokens)
        self._largest = self._largest.maximum(largest)

    def finish(self) -> bool:
        """Returns whether any token came."""
        statistics, self._statistics = self._statistics, None
        if statistics is None:
            return False
        device, layers = self._largest.device, [each.packed for each in self._targets]
        format = FORMATS[layers[0].format]
        wanted, hessian = statistics.problem(_stacked(self._weights(), device))
        del statistics
        heights = [layer.out_features for layer in layers]
        for layer, rows in zip(layers, wanted.split(heights), strict=True):
            if format is NVFP4:
                rows /= layer.weight_global_scale.to(device)
        codes, scales = round_weights(wanted[None], hessian[None], format)
        parts = zip(layers, codes[0].split(heights), scales[0].split(heights), strict=True)
        for layer, own_codes, own_scales in parts:
            plain(layer.weight).copy_(own_codes)
            plain(layer.weight_scale).copy_(own_scales)
            if layer.quantize_x and format is NVFP4:
                # The search rule's scale leaves room for inputs 1.75 times as large as any seen.
                input_scale = nvfp4_global_scale(self._largest, "search")
                layer.input_global_scale = input_scale.to(layer.weight.device)
        return True

    def _weights(self) -> list[Tensor]:
        return [float_weight(each.original) for each in self._targets]


class ExpertsFit:
    """Keeps the tokens themselves, which take less memory than a Hessian for every expert.

    Both models' inputs follow the quantised model's routing, and count by the router's weight.
    """

    def __init__(self, target: Target) -> None:
        self._target = target
        self._seen: list[tuple[Any, ...]] = []

    def add(self, tokens: Tokens, routing: Sequence[Tensor], batch: Batch) -> None:
        if not routing:
            self._add_copies(tokens, batch)
            return
        index, weights = sorted(routing, key=torch.is_floating_point)
        seen = tokens.x, tokens.float_x, tokens.importance, index, weights
        self._seen.append(tuple(batch.real_rows(each) for each in seen))

    def finish(self) -> bool:
        """Returns whether any token came."""
        if not self._seen:
            return False
        columns = zip(*self._seen, strict=True)
        joined: list[Any] = [None if each[0] is None else torch.cat(each) for each in columns]
        self._x, self._float_x, self._importance, self._index, self._weights = joined
        self._seen.clear()
        self._source = FloatExperts.of(self._target.original)
        count = self._source.sizes[0]
        reached = [each for each in self._index.unique().tolist() if 0 <= each < count]
        for name, stack in self._source.weights.items():  # gate and up, then down
            _, rows, width = stack.shape
            step = max(1, _ELEMENTS_PER_BATCH // ((rows + width) * width))
            for start in range(0, len(reached), step):
                self._round(name, reached[start : start + step])
        return bool(reached)

    def _add_copies(self, tokens: Tokens, batch: Batch) -> None:
        """Llama 4 gives each expert every token, already weighted, with the unchosen ones zero."""
        count = len(tokens.x) // self._target.packed.num_experts
        for expert, start in enumerate(range(0, len(tokens.x), count)):
            own = batch.without_padding(tokens.rows(slice(start, start + count)))
            x, float_x, *_ = own.rows(own.x.any(1))
            if float_x is not None:
                float_x = float_x.where(float_x.any(1, keepdim=True), x)
            index = torch.full((len(x), 1), expert, device=x.device)
            self._seen.append((x, float_x, None, index, torch.ones_like(index, dtype=x.dtype)))

    def _round(self, name: str, experts: list[int]) -> None:
        projection = getattr(self._target.packed, name)
        wanted, hessians = map(torch.stack, zip(*self._problems(name, experts), strict=True))
        if (global_scale := projection.weight_global_scale) is not None:
            wanted /= global_scale[experts].to(wanted.device)[:, :, None]
        codes, scales = round_weights(wanted, hessians, FORMATS[projection.format])
        for expert, own_codes, own_scales in zip(experts, codes, scales, strict=True):
            projection.store((expert,), Quantized(own_codes, own_scales, None, projection.format))

    def _problems(self, name: str, experts: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
        for expert in experts:
            rows, choices = (self._index == expert).nonzero(as_tuple=True)
            tokens = Tokens(self._x, self._float_x, None, self._importance).rows(rows)
            weights = self._weights[rows, choices, None].float()
            if name == "down":
                tokens = self._between_projections(expert, tokens)
                weights = weights if tokens.importance is None else weights * tokens.importance
            tokens = tokens._replace(importance=weights)
            weight = _stacked([self._source.weights[name][expert]], tokens.x.device)
            statistics = _statistics(self._target.name, [weight], tokens)
            statistics.add(tokens)
            yield statistics.problem(weight)

    def _between_projections(self, expert: int, tokens: Tokens) -> Tokens:
        packed, device = self._target.packed, tokens.x.device
        codes, scale, global_scale, bias = (
            None if each is None else plain(each)[expert].to(device)
            for each in packed.gate_up.operands()
        )
        rounded = Quantized(codes, scale, None, packed.format).dequantize()  # type: ignore[arg-type]
        if global_scale is not None:
            rounded *= global_scale[:, None]

        def hidden(x: Tensor, weight: Tensor) -> Any:
            y = x.float() @ weight.to(device).float().T
            return _gate(self._target.original, y if bias is None else y + bias)

        original = self._source.weights["gate_up"][expert]
        float_x = None if tokens.float_x is None else hidden(tokens.float_x, original)
        return tokens._replace(x=hidden(tokens.x, rounded), float_x=float_x)


def _gate(experts: Any, y: Tensor) -> Any:
    if not getattr(experts, "has_gate", True):
        return experts.act_fn(y)
    if hasattr(experts, "_apply_gate"):
        return experts._apply_gate(y)
    gate, up = y.chunk(2, dim=-1)
    return experts.act_fn(gate) * up
