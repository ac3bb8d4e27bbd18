"""Seeded random layers of experts, their float64 results, and the error that a kernel may add."""

import dataclasses
import math
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_fp4._testing import fp8_cores
from torch_fp4._testing.cases import FLOAT_KINDS, GATES, Case, Operands
from torch_fp4._testing.products import Gate

# Each as the keywords of `fp4::experts`.
ACTIVATIONS: dict[str, dict[str, Any]] = {
    **{name: dataclasses.asdict(gate) for name, gate in GATES.items()},
    "geglu": {"activation": "geglu"},
    "geglu_tanh": {"activation": "geglu_tanh", "interleaved": True},
    "relu2": {"activation": "relu2"},
}
_STEEPEST_GELU = 1.13
# The gate, the up and the down projection may each be off by 4.5e-2.
_FP8_LAYER_ERROR, _FP8_TOKEN_ERROR = 0.08, 0.2


@dataclasses.dataclass(frozen=True)
class ExpertsCase:
    """One call of `fp4::experts`, without its data."""

    format: str
    tokens: int
    experts: int
    hidden_size: int
    intermediate_size: int
    top_k: int
    x: str = "bfloat16"  # one of FLOAT_KINDS
    activation: str = "halves"  # one of ACTIVATIONS
    global_scale: str | None = None  # these two as in `Case`
    bias: str | None = None
    # "even" and "skewed" draw different experts for a token, the n-th most popular of "skewed"
    # with a weight of 1 / n. "any" repeats experts, and has indices that name none.
    routing: str = "even"
    out_dtype: torch.dtype | None = None
    seed: int = 0
    precision: str = "exact"

    @property
    def shape(self) -> str:
        """Tokens x top k of experts, then the hidden and intermediate sizes."""
        sizes = f"{self.hidden_size}x{self.intermediate_size}"
        return f"{self.tokens}x{self.top_k}/{self.experts},{sizes}"

    @property
    def projections(self) -> tuple[Case, Case]:
        """The first brings x, at a size that suits a gate."""
        rows = self.intermediate_size * (1 if self.activation == "relu2" else 2)
        options: dict[str, Any] = {
            "x": self.x,
            "w_global_scale": self.global_scale,
            "bias": self.bias,
            "group_sizes": (0,) * self.experts,
        }
        hidden, seed = self.hidden_size, 2 * self.seed
        return (
            Case(self.format, self.tokens, rows, hidden, gate="halves", seed=seed, **options),
            Case(self.format, 0, hidden, self.intermediate_size, seed=seed + 1, **options),
        )

    def draw_index(self) -> Tensor:
        source, shape = torch.Generator().manual_seed(self.seed), (self.tokens, self.top_k)
        if self.routing == "any":
            return torch.randint(-1, self.experts + 1, shape, generator=source)
        ranks = torch.randperm(self.experts, generator=source) + 1.0
        popularity = 1 / ranks if self.routing == "skewed" else torch.ones_like(ranks)
        return torch.multinomial(popularity.expand(self.tokens, -1), self.top_k, generator=source)

    def build(self, device: torch.device | str = "cpu") -> "ExpertsOperands":
        gate_up, down = (case.build(device) for case in self.projections)
        index = self.draw_index()
        weights = torch.rand(index.shape, generator=torch.Generator().manual_seed(self.seed + 1))
        weights /= self.top_k
        return ExpertsOperands(self, gate_up.x, index.to(device), weights.to(device), gate_up, down)


@dataclasses.dataclass(frozen=True, eq=False)
class ExpertsOperands:
    case: ExpertsCase
    x: Tensor
    top_k_index: Tensor
    top_k_weights: Tensor
    gate_up: Operands
    down: Operands

    def arguments(self) -> dict[str, Any]:
        arguments = {name: getattr(self, name) for name in ("x", "top_k_index", "top_k_weights")}
        for name, stack in (("gate_up", self.gate_up), ("down", self.down)):
            arguments[name], arguments[f"{name}_scale"] = stack.w, stack.w_scale
            arguments[f"{name}_global_scale"] = stack.w_global_scale
            arguments[f"{name}_bias"] = stack.bias
        options = {"format": self.case.format, "out_dtype": self.case.out_dtype}
        options["precision"] = self.case.precision
        return arguments | options | ACTIVATIONS[self.case.activation]

    @property
    def op(self) -> Any:
        return torch.ops.fp4.experts

    def run(self, **overrides: Any) -> Tensor:
        result: Tensor = self.op(**self.arguments() | overrides)
        return result

    @cached_property
    def expected_and_bound(self) -> tuple[Tensor, Tensor]:
        """The result before its last rounding, and how far a kernel's may lie from it."""
        expected, bound = (torch.zeros_like(self.x, dtype=torch.float64) for _ in range(2))
        for expert in self.top_k_index.unique().tolist():
            if not 0 <= expert < self.case.experts:
                continue
            tokens, choices = (self.top_k_index == expert).nonzero(as_tuple=True)
            rows, errors = self._expert(expert, self.x[tokens].double())
            weights = self.top_k_weights[tokens, choices].double()[:, None]
            expected = expected.index_add(0, tokens, weights * rows)
            errors = errors + self.case.top_k * 2**-23 * rows.abs()
            bound = bound.index_add(0, tokens, weights.abs() * errors)
        return expected, bound.detach()

    def assert_close(self, actual: Tensor) -> None:
        expected, bound = self.expected_and_bound
        dtype = self.case.out_dtype or FLOAT_KINDS[self.case.x]
        if (actual.shape, actual.dtype) != (expected.shape, dtype):
            raise AssertionError(f"{self.case}: got {actual.dtype} {list(actual.shape)}")
        projection = dataclasses.replace(self.gate_up.case, precision=self.case.precision)
        if fp8_cores.may_round(projection, self.x.device):
            return self._assert_roughly(actual, expected)
        limits = torch.finfo(dtype)
        bound = bound + limits.eps / 2 * (expected.abs() + bound).clamp(min=limits.smallest_normal)
        is_close = (actual.double() - expected).abs() <= bound
        wrong = torch.where(expected.to(dtype).isfinite(), ~is_close, actual.isfinite())
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            raise AssertionError(
                f"{self.case}: {int(wrong.sum())} of {wrong.numel()} elements are wrong; the "
                f"first, at {list(at)}, is {actual[at]:.8g} instead of {expected[at]:.8g} "
                f"+- {bound[at]:.2g}"
            )

    def _assert_roughly(self, actual: Tensor, expected: Tensor) -> None:
        """The second rounding of x hangs on the last bits of the first GEMM, so only norms tell."""
        errors = actual.double() - expected
        wrong = ~(errors.norm(dim=1) <= _FP8_TOKEN_ERROR * expected.norm(dim=1))
        if wrong.any() or not errors.norm() <= _FP8_LAYER_ERROR * expected.norm():
            raise AssertionError(
                f"{self.case}: the relative error is {errors.norm() / expected.norm():.2g}, and "
                f"{int(wrong.sum())} tokens are far off"
            )

    def _expert(self, expert: int, x: Tensor) -> tuple[Tensor, Tensor]:
        sums, magnitude = self.gate_up.layer.slice(expert).multiply(x)
        hidden, errors = self._rounded(*self._activate(sums, _summation(x) * magnitude))
        down = self.down.layer.slice(expert)
        # The magnitudes of a product are linear in those of x, so one call serves both.
        both = down.multiply(torch.cat([hidden, errors + _summation(hidden) * hidden.abs()]))
        bias = 0 if down.bias is None else down.bias.abs()
        errors = both[1][len(x) :] - bias * (1 - _summation(hidden))
        return self._rounded(both[0][: len(x)], errors)

    def _activate(self, sums: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
        name = self.case.activation
        if name in GATES:
            return GATES[name].apply(sums), GATES[name].error_bound(sums, errors)
        if name == "relu2":
            return sums.relu() ** 2, (sums + errors).relu() ** 2 - (sums - errors).relu() ** 2
        split = Gate(ACTIVATIONS[name].get("interleaved", False)).split
        (gate, up), (gate_error, up_error) = split(sums), split(errors)
        gelu = F.gelu(gate, approximate="tanh" if name == "geglu_tanh" else "none")
        gelu_error = _STEEPEST_GELU * gate_error + 2**-20 * gate.abs()
        return gelu * up, gelu_error * (up.abs() + up_error) + gelu.abs() * up_error

    def _rounded(self, values: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
        """In 16 bits, only a value near a tie can be rounded otherwise."""
        low, middle, high = ((values + side * errors).to(self.x.dtype) for side in (-1, 0, 1))
        return middle.double(), high.double() - low.double()


def _summation(x: Tensor) -> float:
    """A float32 sum's error over the sum of its terms' magnitudes, as in `Operands`."""
    return (math.sqrt(x.shape[-1]) + 16) * 2**-23
