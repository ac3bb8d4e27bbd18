"""The checks of csrc/binding/experts.cpp, for tensors without data."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from torch_fp4 import _checks
from torch_fp4._checks.product import check_bias, check_floats, check_gate_options
from torch_fp4._formats import ROW, Format

ACTIVATIONS = ("swiglu", "geglu", "geglu_tanh", "relu2")


@dataclass(frozen=True)
class ExpertsArguments:
    """The arguments of `fp4::experts`."""

    x: Tensor
    top_k_index: Tensor
    top_k_weights: Tensor
    gate_up: Tensor
    gate_up_scale: Tensor
    down: Tensor
    down_scale: Tensor
    gate_up_global_scale: Tensor | None = None
    down_global_scale: Tensor | None = None
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    _: KW_ONLY
    format: str | None = None
    activation: str = "swiglu"
    interleaved: bool = False
    alpha: float = 1.0
    limit: float | None = None
    up_shift: float = 0.0
    out_dtype: torch.dtype | None = None
    precision: str = "exact"

    @property
    def is_gated(self) -> bool:
        return self.activation != "relu2"

    @property
    def result_dtype(self) -> torch.dtype:
        return self.out_dtype or self.x.dtype

    def check(self) -> None:
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        _checks.check_same_device("x", self.x, tensors)
        self._check_routing()
        _checks.check_choice("activation", self.activation, ACTIVATIONS)
        self._check_stacks()
        format, down_format = (_check_weights(name, self) for name in ("gate_up", "down"))
        if down_format is not format and self.down.numel() > 0:
            raise ValueError(
                f"down must be {format.name} as gate_up is, got scales for {down_format.name}"
            )
        self._check_activation()
        _checks.check_precision(self.precision)
        _checks.check_float("out_dtype", self.result_dtype)

    def _check_routing(self) -> None:
        x, index = self.x, self.top_k_index
        _checks.check_float("x", x.dtype)
        if x.dim() != 2:
            raise ValueError(f"x must have shape [T, H], got shape {list(x.shape)}")
        if index.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"top_k_index must be int32 or int64, got {_checks.dtype_name(index.dtype)}"
            )
        if index.dim() != 2 or index.shape[0] != x.shape[0]:
            raise ValueError(
                f"top_k_index must have shape [T, k] to match x of shape {list(x.shape)}, "
                f"got shape {list(index.shape)}"
            )
        check_floats("top_k_weights", self.top_k_weights, list(index.shape))

    def _check_stacks(self) -> None:
        x, gate_up, down = self.x, self.gate_up, self.down
        _checks.check_codes("gate_up", gate_up)
        _checks.check_codes("down", down)
        if down.dim() != 3 or down.shape[1] != x.shape[1]:
            raise ValueError(
                f"down must have shape [E, H, I/2] to match x of shape {list(x.shape)}, "
                f"got shape {list(down.shape)}"
            )
        experts, hidden_size, row_bytes = down.shape
        shape = [experts, (4 if self.is_gated else 2) * row_bytes, hidden_size // 2]
        if list(gate_up.shape) != shape or hidden_size % 2 != 0:
            raise ValueError(
                f"gate_up must have shape {'[E, 2I, H/2]' if self.is_gated else '[E, I, H/2]'} "
                f"to match down of shape {list(down.shape)}, got shape {list(gate_up.shape)}"
            )

    def _check_activation(self) -> None:
        options = self.alpha, self.limit, self.up_shift
        if self.activation != "swiglu" and options != (1, None, 0):
            raise ValueError(
                "alpha, limit and up_shift must have their defaults unless activation is 'swiglu'"
            )
        if self.interleaved and not self.is_gated:
            raise ValueError("interleaved must be False for 'relu2', which has no gate, got True")
        check_gate_options(*options)


def _check_weights(name: str, layer: ExpertsArguments) -> Format:
    codes, scale, global_scale, bias = (
        getattr(layer, name + ending) for ending in ("", "_scale", "_global_scale", "_bias")
    )
    scales = _checks.Scales(f"{name}_scale", scale, ROW, codes, slice_dims=1)
    format = _checks.check_scales(layer.format, name, [scales])
    _checks.check_global_scale(f"{name}_global_scale", global_scale, codes.shape[:-1])
    if bias is not None:
        check_bias(f"{name}_bias", bias, codes.shape[:-1])
    return format
