"""Seeded random products, their float64 results, and the error that a kernel may add.

    operands = Case("nvfp4", m=5, n=72, k=320, x="packed", w_scale_layout="blocked").build("cuda")
    operands.assert_close(operands.run())

`Operands` holds row-major tensors, so a test can plant a NaN or an extreme scale with
`dataclasses.replace` and get both the laid-out arguments and the expected value from it.
"""

import dataclasses
import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torch_fp4._testing import reference

FLOAT_KINDS = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
X_KINDS = (*FLOAT_KINDS, "packed", "fp8")

# 2^-5 to 1: varied enough to expose a misplaced scale, and float16 results stay finite.
_SCALE_BYTES = {"nvfp4": (0x10, 0x38), "mxfp4": (122, 127)}
# The reference expands this many weights at a time, to bound its memory.
_CHUNK_ELEMENTS = 2**24
# The norm of fewer results can be small by cancellation alone.
_MIN_ELEMENTS_FOR_NORM = 32


@dataclasses.dataclass(frozen=True)
class Case:
    """One call of `gemm` or `gemv`, without its data."""

    format: str
    m: int
    n: int
    k: int
    slices: int | None = None  # L; None for a 2-D weight
    x: str = "bfloat16"  # one of X_KINDS
    quantize_x: bool = False
    w_layout: str = "row"
    w_scale_layout: str = "row"
    x_scale_layout: str = "row"
    # A global scale is None, "tensor" or "row" ([N] or [L, N]); with slices it may also be
    # "slice" ([L, 1]) or "shared_row" ([1, N]).
    w_global_scale: str | None = None
    x_global_scale: str | None = None
    bias: str | None = None  # "row" ([N] or [L, N]) or "shared_row" ([N])
    out_dtype: torch.dtype | None = None
    op: str = "gemm"  # or "gemv", for m = 1
    seed: int = 0

    def __post_init__(self) -> None:
        if self.x not in X_KINDS:
            raise ValueError(f"x must be one of {X_KINDS}, got {self.x!r}")
        if self.op == "gemv" and self.m != 1:
            raise ValueError(f"gemv needs m = 1, got {self.m}")

    def __str__(self) -> str:
        """The format, the shape and whatever is not the default; it serves as a test id."""
        words = [self.format, self.shape]
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.name != "slices" and field.default not in (dataclasses.MISSING, value):
                words.append(f"{field.name}={str(value).removeprefix('torch.')}")
        return "-".join(words)

    @property
    def shape(self) -> str:
        """MxNxK, or MxNxKxL."""
        return "x".join(str(size) for size in (self.m, self.n, self.k, *self.batch))

    @property
    def batch(self) -> tuple[int, ...]:
        return () if self.slices is None else (self.slices,)

    @property
    def has_narrow_x(self) -> bool:
        """Whether this is W4A4 or W4A8."""
        return self.quantize_x or self.x not in FLOAT_KINDS

    @property
    def result_dtype(self) -> torch.dtype:
        return self.out_dtype or FLOAT_KINDS.get(self.x, torch.bfloat16)

    def build(self, device: torch.device | str = "cpu") -> "Operands":
        """Draws the operands on `device`. Each kind of device has its own random stream."""
        draw = _Sampler(self, torch.device(device))
        x_rows = self.batch if self.op == "gemv" else (*self.batch, self.m)
        w_rows = (*self.batch, self.n)
        is_packed = self.x == "packed"
        return Operands(
            self,
            x=draw.codes(x_rows) if is_packed else draw.activations(x_rows),
            w=draw.codes(w_rows),
            w_scale=draw.scales(w_rows),
            x_scale=draw.scales(x_rows) if is_packed else None,
            w_global_scale=draw.global_scale(self.w_global_scale, w_rows),
            x_global_scale=draw.global_scale(self.x_global_scale, x_rows),
            bias=draw.bias(w_rows),
        )


class _Sampler:
    """Draws the tensors of one case from its seed."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case = case
        self.blocks = case.k // reference.BLOCK_SIZE[case.format]
        generator = torch.Generator(device).manual_seed(case.seed)
        self.source: dict[str, Any] = {"generator": generator, "device": device}

    def codes(self, rows: tuple[int, ...]) -> Tensor:
        return torch.randint(256, (*rows, self.case.k // 2), dtype=torch.uint8, **self.source)

    def scales(self, rows: tuple[int, ...]) -> Tensor:
        low, high = _SCALE_BYTES[self.case.format]
        return torch.randint(low, high + 1, (*rows, self.blocks), dtype=torch.uint8, **self.source)

    def activations(self, rows: tuple[int, ...]) -> Tensor:
        # Blocks differ in magnitude, so that quantising x gives varied scales too.
        block_size = reference.BLOCK_SIZE[self.case.format]
        octaves = 4 * torch.rand((*rows, self.blocks, 1), **self.source) - 2
        x = torch.randn((*rows, self.blocks, block_size), **self.source) * octaves.exp2()
        return x.flatten(-2).to(FLOAT_KINDS.get(self.case.x, torch.float8_e4m3fn))

    def global_scale(self, kind: str | None, rows: tuple[int, ...]) -> Tensor | None:
        if kind is None:
            return None
        shapes = {
            "tensor": (),
            "row": rows,
            "slice": (*rows[:1], *(1 for _ in rows[1:])),
            "shared_row": (*(1 for _ in rows[:1]), *rows[1:]),
        }
        return 0.25 + 0.5 * torch.rand(shapes[kind], **self.source)

    def bias(self, rows: tuple[int, ...]) -> Tensor | None:
        if self.case.bias is None:
            return None
        shape = {"row": rows, "shared_row": rows[-1:]}[self.case.bias]
        # As large as the products, so that it does not vanish in a 16-bit result.
        bias = torch.randn(shape, **self.source) * math.sqrt(self.case.k + 1)
        return bias.to(self.case.result_dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Operands:
    """The data of a case, with codes and scales row-major whatever layouts the case names."""

    case: Case
    x: Tensor
    w: Tensor
    w_scale: Tensor
    x_scale: Tensor | None
    w_global_scale: Tensor | None
    x_global_scale: Tensor | None
    bias: Tensor | None

    def arguments(self) -> dict[str, Any]:
        """The op's arguments by name, in the schema's order and laid out, with NaN as padding."""
        case = self.case
        nan = reference.NAN_SCALE[case.format]
        x_scale = self.x_scale
        if x_scale is not None and case.x_scale_layout != "row":
            x_scale = reference.swizzle_scales(self._as_gemm(x_scale), case.x_scale_layout, nan)
        return {
            "x": self.x,
            "w": reference.swizzle_codes(self.w, case.w_layout),
            "w_scale": reference.swizzle_scales(self.w_scale, case.w_scale_layout, nan),
            "x_scale": x_scale,
            "w_global_scale": self.w_global_scale,
            "x_global_scale": self.x_global_scale,
            "bias": self.bias,
            "format": case.format,
            "quantize_x": case.quantize_x,
            "w_layout": case.w_layout,
            "w_scale_layout": case.w_scale_layout,
            "x_scale_layout": case.x_scale_layout,
            "out_dtype": case.out_dtype,
        }

    def run(self, **overrides: Any) -> Tensor:
        """Calls the op. `overrides` replace or add arguments, such as `streams`."""
        result: Tensor = getattr(torch.ops.fp4, self.case.op)(**self.arguments() | overrides)
        return result

    @property
    def expected(self) -> Tensor:
        """The result in float64."""
        return self._expected_and_magnitude[0]

    def error_bound(self) -> Tensor:
        """How far each element may lie from `expected`: summation, then one rounding."""
        expected, magnitude = self._expected_and_magnitude
        root_k = math.sqrt(max(self.case.k, 1))
        # The roundings of a float32 sum add up like a random walk; the epilogue has a few more.
        summation = (root_k + 16) * 2**-23
        before_rounding = summation * magnitude
        if self.case.has_narrow_x and self.case.format == "mxfp4" and self.x.is_cuda:
            # FP8 tensor cores cut a partial sum to about 14 bits, up to 32 times over. A typical
            # one is sqrt(k) times smaller than the sum of the magnitudes, and the largest among
            # millions of results some 16 times a typical one.
            before_rounding += 2**-5 / root_k * magnitude
        result = torch.finfo(self.case.result_dtype)
        rounded = (expected.abs() + before_rounding).clamp(min=result.smallest_normal)
        return before_rounding + result.eps / 2 * rounded

    def assert_close(self, actual: Tensor) -> None:
        """Raises AssertionError, naming the case, unless `actual` keeps the ops' promises."""
        case, expected = self.case, self.expected
        if (actual.shape, actual.dtype) != (expected.shape, case.result_dtype):
            raise AssertionError(
                f"{case}: expected {case.result_dtype} {list(expected.shape)}, "
                f"got {actual.dtype} {list(actual.shape)}"
            )
        actual = actual.to(expected)
        error, bound = (actual - expected).abs(), self.error_bound()
        finite = expected.to(case.result_dtype).isfinite()
        wrong = torch.where(finite, ~(error <= bound), actual.isfinite())
        if wrong.any():
            index = tuple(wrong.nonzero()[0].tolist())
            raise AssertionError(
                f"{case}: {int(wrong.sum())} of {wrong.numel()} elements are wrong; the first, at "
                f"{list(index)}, is {actual[index]:.8g} instead of {expected[index]:.8g} "
                f"+- {bound[index]:.2g}"
            )
        if case.result_dtype == torch.float32 and finite.sum() >= _MIN_ELEMENTS_FOR_NORM:
            limit = 5e-4 if case.has_narrow_x else 2e-4
            relative = error[finite].norm() / expected[finite].norm()
            if relative > limit:
                raise AssertionError(f"{case}: relative error {relative:.2e} exceeds {limit:.0e}")

    def x_values(self) -> Tensor:
        """The float64 values that enter the product as x."""
        format, global_scale = self.case.format, self.x_global_scale
        if self.case.quantize_x:
            codes, scale = reference.quantize(self.x, format, global_scale)
            return reference.dequantize(codes, scale, format, global_scale)
        if self.x_scale is not None:
            return reference.dequantize(self.x, self.x_scale, format, global_scale)
        return self.x.double() * reference.per_row(global_scale, self.x)

    def _as_gemm(self, like_x: Tensor) -> Tensor:
        return like_x.unsqueeze(-2) if self.case.op == "gemv" else like_x

    @cached_property
    def _expected_and_magnitude(self) -> tuple[Tensor, Tensor]:
        """The result, and the same sum over the magnitudes of its terms."""
        case, x = self.case, self._as_gemm(self.x_values())
        x_magnitude = x.abs()
        rows = max(1, _CHUNK_ELEMENTS // max(1, math.prod(case.batch) * case.k))
        sums, magnitudes = [], []
        for codes, scale in zip(self.w.split(rows, -2), self.w_scale.split(rows, -2), strict=True):
            w = reference.dequantize(codes, scale, case.format).mT
            sums.append(x @ w)
            magnitudes.append(x_magnitude @ w.abs())

        global_scale = reference.per_row(self.w_global_scale, self.w)
        if global_scale.dim() > 1:
            global_scale = global_scale.mT
        expected = torch.cat(sums, dim=-1) * global_scale
        magnitude = torch.cat(magnitudes, dim=-1) * global_scale.abs()
        if self.bias is not None:
            expected += self.bias.unsqueeze(-2)
            magnitude += self.bias.unsqueeze(-2).abs()
        if case.op == "gemv":
            return expected.squeeze(-2), magnitude.squeeze(-2)
        return expected, magnitude
