"""Seeded random products, their float64 results, and the error that a kernel may add.

    operands = Case("nvfp4", m=5, n=72, k=320, x="packed", w_scale_layout="blocked").build("cuda")
    operands.assert_close(operands.run())

`Operands` holds row-major tensors, so a test can plant a NaN or an extreme scale with
`dataclasses.replace` and get both the laid-out arguments and the expected value from it.
"""

import dataclasses
import itertools
import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torch_fp4._testing import fp8_cores, fp8_roundings, reference
from torch_fp4._testing.products import Gate, Layer, Norm

FLOAT_KINDS = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
X_KINDS = (*FLOAT_KINDS, "packed", "fp8")
GATES = {
    "halves": Gate(),
    "interleaved": Gate(interleaved=True),
    "gpt-oss": Gate(interleaved=True, alpha=1.702, limit=7.0, up_shift=1.0),
}
# The first eps is large enough to show in a result.
NORMS = {"plain": Norm(eps=0.05), "gemma": Norm(norm_shift=1.0)}

# 2^-5 to 1: varied enough to expose a misplaced scale, and float16 results stay finite.
_SCALE_BYTES = {"nvfp4": (0x10, 0x38), "mxfp4": (122, 127)}
# The norm of fewer results can be small by cancellation alone.
_MIN_ELEMENTS_FOR_NORM = 32
_LISTED_GROUPS = 8


@dataclasses.dataclass(frozen=True)
class Case:
    """One call of a product op, without its data."""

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
    # Either of these makes the op grouped_gemm, swiglu or grouped_swiglu. Groups take the place of
    # slices in the global scale and the bias, and m may exceed their sum. n counts rows of w.
    group_sizes: tuple[int, ...] | None = None
    gate: str | None = None  # one of GATES
    # These make it norm_gemm, norm_swiglu or gemm_add.
    norm: str | None = None  # one of NORMS
    residual: str | None = None  # one of FLOAT_KINDS
    precision: str = "exact"

    def __post_init__(self) -> None:
        if self.x not in X_KINDS:
            raise ValueError(f"x must be one of {X_KINDS}, got {self.x!r}")
        if self.op == "gemv" and self.m != 1:
            raise ValueError(f"gemv needs m = 1, got {self.m}")
        if self.gate not in (None, *GATES):
            raise ValueError(f"gate must be one of {tuple(GATES)}, got {self.gate!r}")
        layouts = {self.w_layout, self.w_scale_layout, self.x_scale_layout}
        needs_gemm = self.has_narrow_x or self.batch or self.x_global_scale or layouts != {"row"}
        if self.op_name != self.op and (needs_gemm or self.op != "gemm"):
            raise ValueError(f"{self.op_name} is weight-only, row-major and not batched: {self}")

    def __str__(self) -> str:
        """The format, the shape and whatever is not the default; it serves as a test id."""
        words = [self.format, self.shape]
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.name == "group_sizes" and value is not None:
                listed = ",".join(map(str, value[:_LISTED_GROUPS]))
                words.append(f"groups={listed}{',...' * (len(value) > _LISTED_GROUPS)}")
            elif field.name != "slices" and field.default not in (dataclasses.MISSING, value):
                words.append(f"{field.name}={str(value).removeprefix('torch.')}")
        return "-".join(words)

    @property
    def shape(self) -> str:
        """MxNxK, MxNxKxL or TxNxKxE."""
        return "x".join(str(size) for size in (self.m, self.n, self.k, *self.w_rows[:-1]))

    @property
    def op_name(self) -> str:
        """The op in `torch.ops.fp4` that this case calls."""
        name = self.op if self.gate is None else "swiglu"
        name = f"{'norm_' * bool(self.norm)}{name}{'_add' * bool(self.residual)}"
        return name if self.group_sizes is None else f"grouped_{name}"

    @property
    def w_rows(self) -> tuple[int, ...]:
        return (
            (*self.batch, self.n) if self.group_sizes is None else (len(self.group_sizes), self.n)
        )

    @property
    def batch(self) -> tuple[int, ...]:
        return () if self.slices is None else (self.slices,)

    @property
    def has_narrow_x(self) -> bool:
        """Whether this is W4A4 or W4A8."""
        return self.quantize_x or self.x not in FLOAT_KINDS

    @property
    def result_dtype(self) -> torch.dtype:
        dtype = FLOAT_KINDS.get(self.x, torch.bfloat16)
        if self.residual:
            dtype = torch.promote_types(dtype, FLOAT_KINDS[self.residual])
        return self.out_dtype or dtype

    def build(self, device: torch.device | str = "cpu") -> "Operands":
        """Draws the operands on `device`. Each kind of device has its own random stream."""
        draw = _Sampler(self, torch.device(device))
        x_rows = self.batch if self.op == "gemv" else (*self.batch, self.m)
        w_rows, is_packed = self.w_rows, self.x == "packed"
        offsets = None
        if self.group_sizes is not None:
            ends = list(itertools.accumulate(self.group_sizes))
            offsets = torch.tensor(ends, dtype=torch.int32, device=device)
        return Operands(
            self,
            x=draw.codes(x_rows) if is_packed else draw.activations(x_rows),
            w=draw.codes(w_rows),
            w_scale=draw.scales(w_rows),
            x_scale=draw.scales(x_rows) if is_packed else None,
            w_global_scale=draw.global_scale(self.w_global_scale, w_rows),
            x_global_scale=draw.global_scale(self.x_global_scale, x_rows),
            bias=draw.bias(w_rows),
            offsets=offsets,
            norm_weight=draw.norm_weight(),
            residual=draw.residual(x_rows),
        )


class _Sampler:
    """Draws the tensors of one case from its seed."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case = case
        self.blocks = case.k // reference.BLOCK_SIZE[case.format]
        generator = torch.Generator(device).manual_seed(case.seed)
        self.source: dict[str, Any] = {"generator": generator, "device": device}
        # Sums are about twice the root of k. A gate wants them near 6, where its sigmoid is not
        # yet a step and a limit of 7 clamps some.
        self.gain = 1.0 if case.gate is None else 3 / math.sqrt(case.k + 1)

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
        x *= self.gain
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
        bias = torch.randn(shape, **self.source) * math.sqrt(self.case.k + 1) * self.gain
        return bias.to(self.case.result_dtype)

    def norm_weight(self) -> Tensor | None:
        if self.case.norm is None:
            return None
        factors = torch.randn(self.case.k, **self.source) * self.gain
        return (factors - NORMS[self.case.norm].norm_shift).to(FLOAT_KINDS[self.case.x])

    def residual(self, rows: tuple[int, ...]) -> Tensor | None:
        if self.case.residual is None:
            return None
        residual = torch.randn(*rows, self.case.n, **self.source) * math.sqrt(self.case.k + 1)
        return residual.to(FLOAT_KINDS[self.case.residual])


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
    offsets: Tensor | None = None
    norm_weight: Tensor | None = None
    residual: Tensor | None = None
    is_rounded: bool = False  # the reference then makes the roundings of `precision="fp8"`

    def arguments(self) -> dict[str, Any]:
        """The op's arguments by name, in the schema's order and laid out, with NaN as padding."""
        case = self.case
        nan = reference.NAN_SCALE[case.format]
        x_scale = self.x_scale
        if x_scale is not None and case.x_scale_layout != "row":
            x_scale = reference.swizzle_scales(self._as_gemm(x_scale), case.x_scale_layout, nan)
        values = {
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
            "precision": case.precision,
            "offsets": self.offsets,
            "norm_weight": self.norm_weight,
            "residual": self.residual,
            **(dataclasses.asdict(NORMS[case.norm]) if case.norm else {}),
            **(dataclasses.asdict(GATES[case.gate]) if case.gate else {}),
        }
        names = [argument.name for argument in self.op.default._schema.arguments]
        return {name: values[name] for name in names if name in values}

    @property
    def op(self) -> Any:
        return getattr(torch.ops.fp4, self.case.op_name)

    def run(self, **overrides: Any) -> Tensor:
        """Calls the op. `overrides` replace or add arguments, such as `streams`."""
        result: Tensor = self.op(**self.arguments() | overrides)
        return result

    @cached_property
    def expected(self) -> Tensor:
        """The result in float64."""
        sums = self._sums_and_magnitude[0]
        return GATES[self.case.gate].apply(sums) if self.case.gate else sums

    def error_bound(self, part_of: Case | None = None) -> Tensor:
        """How far each element may lie from `expected`: summation, a gate, one rounding."""
        sums, magnitude = self._sums_and_magnitude
        root_k = math.sqrt(max(self.case.k, 1))
        # The roundings of a float32 sum add up like a random walk; the epilogue has a few more.
        summation = (root_k + 16) * 2**-23
        before_rounding = summation * magnitude
        if self.is_rounded or fp8_cores.serve(part_of or self.case, self.x.device):
            # FP8 tensor cores cut a partial sum to about 14 bits, up to 32 times over. A typical
            # one is sqrt(k) times smaller than the sum of the magnitudes, and the largest among
            # millions of results some 16 times a typical one.
            before_rounding += 2**-5 / root_k * magnitude * self._fp8_chains
        if self.case.norm and self.norm_weight is not None:
            low, high = map(
                self._narrowed, NORMS[self.case.norm].extremes(self.x, self.norm_weight)
            )
            slack = (high - low).abs()
            before_rounding += dataclasses.replace(self.layer, bias=None).multiply(slack)[1]
        if self.case.gate:
            before_rounding = GATES[self.case.gate].error_bound(sums, before_rounding)
        result = torch.finfo(self.case.result_dtype)
        rounded = (self.expected.abs() + before_rounding).clamp(min=result.smallest_normal)
        return before_rounding + result.eps / 2 * rounded

    def assert_close(self, actual: Tensor, part_of: Case | None = None) -> None:
        """Raises AssertionError, naming the case, unless `actual` keeps the ops' promises.

        The bound depends on the kernel, so call it within any block that forces a plan. If
        `actual` was cut from a larger product, `part_of` names that one.
        """
        if not fp8_cores.may_round(self.case, self.x.device):
            return self.assert_matches(actual, part_of)
        try:
            self.rounded.assert_matches(actual)
        except AssertionError:
            self.assert_matches(actual, part_of)

    @cached_property
    def rounded(self) -> "Operands":
        return dataclasses.replace(self, is_rounded=True)

    def assert_matches(self, actual: Tensor, part_of: Case | None = None) -> None:
        """The same, against only the exact reference or only the rounded one."""
        case, expected = self.case, self.expected
        if (actual.shape, actual.dtype) != (expected.shape, case.result_dtype):
            raise AssertionError(
                f"{case}: expected {case.result_dtype} {list(expected.shape)}, "
                f"got {actual.dtype} {list(actual.shape)}"
            )
        actual = actual.to(expected)
        error, bound = (actual - expected).abs(), self.error_bound(part_of)
        finite = expected.to(case.result_dtype).isfinite()
        wrong = torch.where(finite, ~(error <= bound), actual.isfinite())
        if case.gate:
            # An infinite sum may come out as NaN, or as Inf, which the limit makes finite again.
            wrong &= ~(finite & ~bound.isfinite())
            finite &= bound.isfinite()
        if wrong.any():
            index = tuple(wrong.nonzero()[0].tolist())
            raise AssertionError(
                f"{case}: {int(wrong.sum())} of {wrong.numel()} elements are wrong; the first, at "
                f"{list(index)}, is {actual[index]:.8g} instead of {expected[index]:.8g} "
                f"+- {bound[index]:.2g}"
            )
        if case.result_dtype == torch.float32 and finite.sum() >= _MIN_ELEMENTS_FOR_NORM:
            limit = 5e-4 if case.has_narrow_x else 2e-4
            limit = 5e-4 * self._fp8_chains if self.is_rounded else limit
            relative = error[finite].norm() / expected[finite].norm()
            if relative > limit:
                raise AssertionError(f"{case}: relative error {relative:.2e} exceeds {limit:.0e}")

    def x_values(self) -> Tensor:
        """The float64 values that enter the product as x."""
        format, global_scale = self.case.format, self.x_global_scale
        if self.case.norm and self.norm_weight is not None:
            values = NORMS[self.case.norm].apply(self.x, self.norm_weight)
        elif self.case.quantize_x:
            values = reference.dequantize(*reference.quantize(self.x, format, global_scale), format)
        elif self.x_scale is not None:
            values = reference.dequantize(self.x, self.x_scale, format)
        else:
            values = self.x.double()
        return self._narrowed(values) * reference.per_row(global_scale, self.x)

    def _narrowed(self, x: Tensor) -> Tensor:
        return fp8_roundings.round_x(x) if self.is_rounded and self.case.x != "fp8" else x

    @property
    def _fp8_chains(self) -> float:
        """Under `precision="fp8"` the error of a sum grows with K, and otherwise only up to 512."""
        return max(self.case.k / 512, 1) if self.is_rounded else 1

    def _as_gemm(self, like_x: Tensor) -> Tensor:
        return like_x.unsqueeze(-2) if self.case.op == "gemv" else like_x

    @property
    def layer(self) -> Layer:
        terms = self.w_global_scale, self.bias
        return Layer(self.case.format, self.w, self.w_scale, *terms, self.is_rounded)

    @cached_property
    def _sums_and_magnitude(self) -> tuple[Tensor, Tensor]:
        """The result before any gate, and the same sum over the magnitudes of its terms."""
        if self.offsets is not None:
            return self.layer.multiply_groups(self.x_values(), self.offsets)
        sums, magnitude = self.layer.multiply(self._as_gemm(self.x_values()))
        if self.residual is not None:
            return sums + self.residual, magnitude + self.residual.abs()
        if self.case.op == "gemv":
            return sums.squeeze(-2), magnitude.squeeze(-2)
        return sums, magnitude
