"""The checks of csrc/binding/product_checks.cpp, for tensors without data."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from torch_fp4 import _checks
from torch_fp4._checks import dtype_name
from torch_fp4._checks.overlap import may_overlap, may_overlap_itself
from torch_fp4._formats import CODE_DTYPES, FLOAT_DTYPES, Format

# The numbers of dimensions that w may have, and their meaning.
_WEIGHT_SHAPES = {
    "gemm": {2: "[N, K/2]", 3: "[L, N, K/2]"},
    "gemv": {2: "[N, K/2]", 3: "[L, N, K/2]"},
    "grouped_gemm": {3: "[E, N, K/2]"},
    "swiglu": {2: "[2N, K/2]"},
    "grouped_swiglu": {3: "[E, 2N, K/2]"},
    "norm_gemm": {2: "[N, K/2]"},
    "norm_swiglu": {2: "[2N, K/2]"},
    "gemm_add": {2: "[N, K/2]"},
}


@dataclass(frozen=True)
class ProductArguments:
    """The arguments of any product op, in gemm's order. One that an op lacks has its default."""

    op: str
    x: Tensor
    w: Tensor
    w_scale: Tensor
    x_scale: Tensor | None = None
    w_global_scale: Tensor | None = None
    x_global_scale: Tensor | None = None
    bias: Tensor | None = None
    _: KW_ONLY
    format: str | None = None
    quantize_x: bool = False
    w_layout: str = "row"
    w_scale_layout: str = "row"
    x_scale_layout: str = "row"
    streams: int = 0
    precision: str = "exact"
    offsets: Tensor | None = None
    interleaved: bool = False
    alpha: float = 1.0
    limit: float | None = None
    up_shift: float = 0.0
    norm_weight: Tensor | None = None
    eps: float = 1e-6
    norm_shift: float = 0.0
    residual: Tensor | None = None

    @property
    def is_gated(self) -> bool:
        return self.op.endswith("swiglu")

    @property
    def inputs(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @property
    def result_shape(self) -> list[int]:
        rows = self.w.shape[-2]
        return [*self.x.shape[:-1], rows // 2 if self.is_gated else rows]

    def result_dtype(self, out_dtype: torch.dtype | None) -> torch.dtype:
        dtype = self.x.dtype if self.x.dtype in FLOAT_DTYPES else torch.bfloat16
        if self.residual is not None:
            dtype = torch.promote_types(dtype, self.residual.dtype)
        dtype = out_dtype or dtype
        _checks.check_float("out_dtype", dtype)
        return dtype

    def check(self) -> Format:
        x, w = self.x, self.w
        _checks.check_same_device("x", x, self.inputs)
        _checks.check_codes("w", w)
        if self.op in ("gemm", "gemv"):
            self._check_kind_of_x()
        else:
            _checks.check_float("x", x.dtype)
        self._check_shapes()
        format = self._check_layouts_and_scales()
        _checks.check_global_scale("w_global_scale", self.w_global_scale, w.shape[:-1])
        _checks.check_global_scale("x_global_scale", self.x_global_scale, x.shape[:-1])
        if self.bias is not None:
            check_bias("bias", self.bias, w.shape[:-1])
        if self.streams < 0:
            raise ValueError(f"streams must be 0 or more, got {self.streams}")
        if self.offsets is not None:
            _check_offsets(self.offsets, w)
        if self.is_gated:
            self._check_gate()
        if self.norm_weight is not None:
            self._check_norm(self.norm_weight)
        if self.residual is not None:
            check_floats("residual", self.residual, self.result_shape)
        _checks.check_precision(self.precision)
        return format

    def _check_kind_of_x(self) -> None:
        dtype, name = self.x.dtype, dtype_name(self.x.dtype)
        is_float, is_packed = dtype in FLOAT_DTYPES, dtype in CODE_DTYPES
        if not is_float and not is_packed and dtype != torch.float8_e4m3fn:
            raise ValueError(
                "x must be bfloat16, float16, float32, float8_e4m3fn, uint8 or float4_e2m1fn_x2, "
                f"got {name}"
            )
        if is_packed and self.x_scale is None:
            raise ValueError(f"x_scale must be given with packed x, got None with {name} x")
        if not is_packed and self.x_scale is not None:
            raise ValueError(f"x_scale must be None unless x is packed, got a tensor with {name} x")
        if not is_float and self.quantize_x:
            raise ValueError(
                "quantize_x must be False unless x is bfloat16, float16 or float32, "
                f"got True with {name} x"
            )
        if is_float and not self.quantize_x and self.x_global_scale is not None:
            raise ValueError(
                f"x_global_scale must be None for {name} x without quantize_x, got a tensor"
            )

    def _check_shapes(self) -> None:
        x, w = self.x, self.w

        def mismatch(expected: str) -> ValueError:
            return ValueError(
                f"x must have {expected} to match w of shape {list(w.shape)}, "
                f"got shape {list(x.shape)}"
            )

        if w.dim() not in _WEIGHT_SHAPES[self.op]:
            patterns = " or ".join(_WEIGHT_SHAPES[self.op].values())
            raise ValueError(f"w must have shape {patterns}, got shape {list(w.shape)}")
        batched = w.dim() == 3 and self.offsets is None
        if self.offsets is not None:
            pattern, dim_fits = "[T, K]", x.dim() == 2
        elif self.op == "gemv":
            pattern, dim_fits = ("[L, K]", x.dim() == 2) if batched else ("[K]", x.dim() == 1)
        else:
            pattern, dim_fits = (
                ("[L, M, K]", x.dim() == 3) if batched else ("[..., K]", x.dim() > 0)
            )
        if not dim_fits or (batched and x.shape[0] != w.shape[0]):
            raise mismatch(f"shape {pattern}")
        columns = w.shape[-1] if x.dtype in CODE_DTYPES else 2 * w.shape[-1]
        if x.shape[-1] != columns:
            raise mismatch(f"{columns} columns")

    def _check_layouts_and_scales(self) -> Format:
        slice_dims, n, k = self.w.dim() - 2, self.w.shape[-2], 2 * self.w.shape[-1]
        _checks.check_choice("w_layout", self.w_layout, ("row", "aiter"))
        if self.w_layout == "aiter" and (n % 16 != 0 or k % 64 != 0):
            raise ValueError(
                "w must have N a multiple of 16 and K of 64 in the 'aiter' layout, "
                f"got N = {n} and K = {k}"
            )
        w_layout = _checks.parse_scale_layout("w_scale_layout", self.w_scale_layout)
        x_layout = _checks.parse_scale_layout("x_scale_layout", self.x_scale_layout)
        scales = [_checks.Scales("w_scale", self.w_scale, w_layout, self.w, slice_dims)]
        if self.x_scale is not None:
            scales.append(_checks.Scales("x_scale", self.x_scale, x_layout, self.x, slice_dims))
        return _checks.check_scales(self.format, "w", scales)

    def _check_gate(self) -> None:
        if self.w.shape[-2] % 2 != 0:
            raise ValueError(
                "w must have an even number of rows, a gate and an up for each result, "
                f"got shape {list(self.w.shape)}"
            )
        check_gate_options(self.alpha, self.limit, self.up_shift)

    def _check_norm(self, weight: Tensor) -> None:
        check_floats("norm_weight", weight, [self.x.shape[-1]])
        _check_finite("eps", self.eps)
        if self.eps < 0:
            raise ValueError(f"eps must be 0 or more, got {self.eps:g}")
        _check_finite("norm_shift", self.norm_shift)

    def check_out(self, out: Tensor) -> None:
        _checks.check_same_device("x", self.x, {"out": out})
        check_floats("out", out, self.result_shape)
        if may_overlap_itself(out):
            raise ValueError(
                "out must not overlap itself, "
                f"got shape {list(out.shape)} with strides {list(out.stride())}"
            )
        for name, input in self.inputs.items():
            if may_overlap(out, input):
                raise ValueError(
                    f"out must not overlap an input, got one that shares memory with {name}"
                )


def check_bias(name: str, bias: Tensor, w_rows: Sequence[int]) -> None:
    if not bias.is_floating_point() or bias.dtype in CODE_DTYPES:
        raise ValueError(f"{name} must have a float dtype, got {dtype_name(bias.dtype)}")
    shapes = [list(w_rows[-dims:]) for dims in range(1, len(w_rows) + 1)]
    if not any(bias.dim() == len(shape) and list(bias.shape) == shape for shape in shapes):
        raise ValueError(
            f"{name} must have shape {' or '.join(map(str, shapes))}, got shape {list(bias.shape)}"
        )


def check_gate_options(alpha: float, limit: float | None, up_shift: float) -> None:
    _check_finite("alpha", alpha)
    if limit is not None and not limit > 0:
        raise ValueError(f"limit must be above 0 or None, got {limit:g}")
    _check_finite("up_shift", up_shift)


def _check_offsets(offsets: Tensor, w: Tensor) -> None:
    if offsets.dtype != torch.int32:
        raise ValueError(f"offsets must be int32, got {dtype_name(offsets.dtype)}")
    if offsets.dim() != 1 or offsets.shape[0] != w.shape[0]:
        raise ValueError(
            f"offsets must have shape {list(w.shape[:1])} to match w of shape {list(w.shape)}, "
            f"got shape {list(offsets.shape)}"
        )


def check_floats(name: str, tensor: Tensor, shape: list[int]) -> None:
    _checks.check_float(name, tensor.dtype)
    if tensor.dim() != len(shape) or list(tensor.shape) != shape:
        raise ValueError(f"{name} must have shape {shape}, got shape {list(tensor.shape)}")


def _check_finite(name: str, value: float) -> None:
    if not abs(value) <= torch.finfo(torch.float32).max:
        raise ValueError(f"{name} must be finite in float32, got {value:g}")
