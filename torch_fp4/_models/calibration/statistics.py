"""What a matrix's inputs say about how to round it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# As shares of the Hessian's mean diagonal. With fewer than five tokens for each input the second
# takes over, and draws the Hessian towards the identity, which gives the data-free rule.
_DAMPING = 0.1
_DAMPING_AT_ONE_TOKEN_PER_INPUT = 0.5
# Multiples of the damping that a regression tries. Wide inputs, deep in a model, need the larger.
_RIDGES = (1, 5, 20)


class Tokens(NamedTuple):
    """A row for each token. All but `x` are optional."""

    x: Tensor  # the input in the model that is quantised so far
    float_x: Tensor | None = None  # the same in the float model
    drift: Tensor | None = None  # float minus quantised, in the residual that the output joins
    importance: Tensor | None = None  # [tokens, 1]; multiplies the token's error

    def rows(self, which: Tensor | slice) -> "Tokens":
        return Tokens._make(None if each is None else each[which] for each in self)


class _Sums:
    def __init__(self, weight: Tensor) -> None:
        self.count = 0
        self.hessian = weight.new_zeros(weight.shape[1], weight.shape[1])  # Xᵀ X
        self.pull = torch.zeros_like(weight)  # Rᵀ X, where R is what the output lacks

    def add(self, weight: Tensor, tokens: Tokens) -> None:
        assert tokens.float_x is not None
        x, lack, drift = tokens.x.float(), tokens.float_x.float() - tokens.x, tokens.drift
        weighted = x if tokens.importance is None else x * tokens.importance.square()
        self.count += len(x)
        self.hessian.addmm_(x.T, weighted)
        if drift is None:
            self.pull += torch.linalg.multi_dot([weight, lack.T, weighted])
        else:
            self.pull.addmm_(torch.addmm(drift, lack, weight.T).T, weighted)


class Correlations:
    """The Hessian alone, for a matrix that is rounded towards its own values."""

    def __init__(self, name: str, width: int, device: torch.device) -> None:
        self._name, self._count = name, 0
        self._hessian = torch.zeros(width, width, dtype=torch.float32, device=device)

    def add(self, tokens: Tokens) -> None:
        x = tokens.x.float() if tokens.importance is None else tokens.x * tokens.importance
        self._count += len(x)
        self._hessian.addmm_(x.T, x)

    def problem(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The values to round, and the Hessian to round them under."""
        _check_finite(self._name, self._hessian)
        return weight, _damped(self._hessian, self._count)


class Regression:
    """Also moves the weights, to undo what rounding the earlier layers did to their input.

    The whole least-squares step would overfit. So steps are fitted on three quarters of the tokens,
    and the last quarter decides their ridge and what share of them to take. `heights` splits the
    rows into matrices, each with a share of its own.
    """

    def __init__(self, name: str, weight: Tensor, heights: Sequence[int]) -> None:
        self._name, self._weight, self._heights = name, weight, list(heights)
        self._fitted, self._held_out = _Sums(weight), _Sums(weight)

    def add(self, tokens: Tokens) -> None:
        split = len(tokens.x) - len(tokens.x) // 4
        self._fitted.add(self._weight, tokens.rows(slice(split)))
        self._held_out.add(self._weight, tokens.rows(slice(split, None)))

    def problem(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The values to round, and the Hessian to round them under. This uses up the sums."""
        sums, held_out = self._fitted, self._held_out
        del self._fitted, self._held_out
        _check_finite(self._name, sums.hessian, sums.pull, held_out.hessian, held_out.pull)
        trials = [self._trial(sums, held_out, ridge) for ridge in _RIDGES]
        _, ridge, shares = max(trials, key=lambda trial: trial[0])
        count, hessian = sums.count + held_out.count, sums.hessian.add_(held_out.hessian)
        pull = sums.pull.add_(held_out.pull)
        del sums, held_out
        step = _solve(pull, _damped(hessian, count, ridge))
        return weight.addcmul(shares[:, None], step), _damped(hessian, count)

    def _trial(self, fitted: _Sums, held_out: _Sums, ridge: float) -> tuple[float, float, Tensor]:
        """By how much the held-out loss falls, the ridge, and each row's share of the step."""
        step = _solve(fitted.pull, _damped(fitted.hessian, fitted.count, ridge))
        slopes = (step * held_out.pull).sum(1)
        curvatures = (step @ held_out.hessian).mul_(step).sum(1)
        parts = zip(slopes.split(self._heights), curvatures.split(self._heights), strict=True)
        best = torch.cat([(slope.sum() / bend.sum()).expand_as(slope) for slope, bend in parts])
        shares = best.nan_to_num(0, 0, 0).clamp(0, 1)
        return float((shares * (2 * slopes - shares * curvatures)).sum()), ridge, shares


def _check_finite(name: str, *sums: Tensor) -> None:
    if not all(each.sum(1).isfinite().all() for each in sums):
        raise ValueError(
            f"the input of {name} has NaN or Inf on the calibration data; "
            "if the model overflows in float16, load it in bfloat16 or float32"
        )


def _damped(hessian: Tensor, count: int, ridge: float = 1) -> Tensor:
    share = max(_DAMPING, _DAMPING_AT_ONE_TOKEN_PER_INPUT * len(hessian) / max(count, 1))
    mean, damped = hessian.diagonal().mean(), hessian.clone()
    damped.diagonal().add_(torch.where(mean > 0, ridge * share * mean, 1))
    return damped


def _solve(rows: Tensor, hessian: Tensor) -> Tensor:
    return torch.cholesky_solve(rows.T, torch.linalg.cholesky(hessian)).T
