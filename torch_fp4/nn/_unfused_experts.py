"""`UnfusedExperts`: a checkpoint's experts that run a product at a time, with torch between.

Each matrix may then have a format of its own, FP8 among them, a rotation, or AWQ's scale for x.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_fp4._formats import FORMATS
from torch_fp4.nn._adapted_projection import gated
from torch_fp4.nn._experts import _PLAIN_GATE, EveryTokenExperts, Experts, Projection
from torch_fp4.nn._float_experts import FloatExperts
from torch_fp4.nn._fp8_projection import Fp8Projection, for_each_row
from torch_fp4.nn._packed import check_features
from torch_fp4.nn._rotation import Rotating
from torch_fp4.nn._saved_form import restore_experts


class _Part(Rotating):
    """A mixin, called as a `Projection` is. It may have a `pre_quant_scale`, [experts, in]."""

    def forward(self, x: Tensor, offsets: Tensor, **gate: Any) -> Tensor:  # type: ignore[override]
        if (factors := self._buffers.get("pre_quant_scale")) is not None:
            x = (x * for_each_row(factors, offsets, len(x))).to(x.dtype)
        return _gated_if_asked(super().forward(x, offsets), gate)


class _Fp4Part(_Part, Projection):
    pass


class _Fp8Part(_Part, Fp8Projection):
    pass


class _GateAndUp(Module):
    """Called as the one `Projection` that would hold them both."""

    def __init__(self, gate: Module, up: Module, interleaved: bool) -> None:
        super().__init__()
        # Not "gate": that is the router's name, and adapters find modules by how their names end.
        self.gate_part, self.up_part, self.interleaved = gate, up, interleaved

    def forward(self, x: Tensor, offsets: Tensor, **gate: Any) -> Tensor:
        both = self.gate_part(x, offsets), self.up_part(x, offsets)
        return _gated_if_asked(torch.stack(both, 2 if self.interleaved else 1).flatten(1), gate)


class UnfusedExperts(Experts):
    """Called as `Experts` is. A new module is on the meta device."""

    def __init__(self, source: FloatExperts, formats: Mapping[str, str]) -> None:
        """`formats` has one for each of `parts_of` these experts, or for "gate_up" and "down"."""
        # The constructor of the base class would allocate its own projections.
        Module.__init__(self)
        self.num_experts, self.hidden_size, self.intermediate_size = source.sizes
        self.format = "+".join(dict.fromkeys(formats.values()))
        vars(self).update(_PLAIN_GATE | source.form.gate, _is_gated=source.form.is_gated)
        parts = {part: _empty_part(source, part, format) for part, format in formats.items()}
        if "gate" in parts:
            self.add_module("gate_up", _GateAndUp(parts["gate"], parts["up"], self.interleaved))
        else:
            self.add_module("gate_up", next(iter(parts.values())))
        self.add_module("down", parts["down"])
        if source.form.activation is not None:
            self.act_fn = source.form.activation

    def _parts(self) -> dict[str, tuple[Any, slice]]:
        if not isinstance(self.gate_up, _GateAndUp):
            return super()._parts()
        parts = {"gate": self.gate_up.gate_part, "up": self.gate_up.up_part, "down": self.down}
        return {part: (each, slice(None)) for part, each in parts.items()}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        restore_experts(self, state_dict, prefix)
        Module._load_from_state_dict(self, state_dict, prefix, *rest)


class EveryTokenUnfusedExperts(EveryTokenExperts, UnfusedExperts):
    """Called as Llama 4's are."""


def parts_of(is_gated: bool) -> tuple[str, ...]:
    return ("gate", "up", "down") if is_gated else ("up", "down")


def _gated_if_asked(sums: Tensor, gate: dict[str, Any]) -> Tensor:
    return gated(sums.float(), **gate).to(sums.dtype) if gate else sums


def _empty_part(source: FloatExperts, part: str, format: str) -> Module:
    count, hidden, intermediate = source.sizes
    rows = source.weights["gate_up"].shape[1] if part == "gate_up" else intermediate
    shape = (count, hidden, intermediate) if part == "down" else (count, rows, hidden)
    has_bias = bool(source.biases)
    dtype = source.biases["down"].dtype if has_bias else None
    if format not in FORMATS:
        return _Fp8Part(shape, has_bias, format, dtype)
    check_features("intermediate_size" if part == "down" else "hidden_size", shape[2], format)
    return _Fp4Part(shape, has_bias, format, "meta", dtype)
