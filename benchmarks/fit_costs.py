"""Reports the NVIDIA planner's regret on measured plans, and fits its cost model to them.

    python -m torch_fp4 bench --group plans --json benchmarks/results/plans/CARD.json
    python -m benchmarks.fit_costs

A product's regret is the time of the plan with the lowest estimate, over that of the fastest plan
that was timed. This needs no GPU.
"""

import argparse
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from torch_fp4._bench.report import Report
from torch_fp4._native import planner

ROOT = Path(__file__).resolve().parent.parent
HEADER = ROOT / "torch_fp4" / "csrc" / "cuda" / "plan" / "costs.h"
TIMINGS = sorted((ROOT / "benchmarks" / "results" / "plans").glob("*.json"))
_CONSTANT = re.compile(r"double (\w+) = ([\d.e+-]+);")

# An error that all of a product's plans share changes no choice, so it counts for this much only.
_SHARED_ERROR_WEIGHT = 0.3
# Holds a constant that the timings say little about near its present value.
_CHANGE_WEIGHT = 0.1
_USUAL_ERROR = 0.05  # larger ones count linearly
_FOLDS = 4

Floats = NDArray[np.float64]
Free = list[int] | slice  # the constants that a fit may change
_ALL = slice(None)


@dataclass(frozen=True)
class Contest:
    """One product, with those of its timed plans that the planner still offers."""

    product: planner.Query
    places: list[int]  # in the shortlist
    times_us: Floats

    @classmethod
    def of(cls, product: planner.Query, times_us: dict[str, float]) -> "Contest":
        plans = planner.shortlist(product)
        places = [place for place, plan in enumerate(plans) if plan in times_us]
        return cls(product, places, np.array([times_us[plans[place]] for place in places]))

    def estimates_us(self, costs: Floats) -> Floats:
        return np.array(planner.estimates_us(self.product, costs.tolist()))[self.places]

    def regret(self, costs: Floats) -> float:
        return float(self.times_us[self.estimates_us(costs).argmin()] / self.times_us.min())

    def errors(self, costs: Floats) -> Floats:
        errors: Floats = np.log(self.estimates_us(costs) / self.times_us)
        errors -= (1 - _SHARED_ERROR_WEIGHT) * errors.mean()
        return errors


def read_contests(paths: Sequence[Path]) -> list[Contest]:
    results = [result for path in paths for result in Report.from_json(path.read_text()).results]
    timed = [result for result in results if result.plan_times_us]
    contests = [Contest.of(planner.Query(**each.query), each.plan_times_us) for each in timed]
    return [contest for contest in contests if contest.places]


def read_costs(header: str) -> Floats:
    return np.array([float(value) for _, value in _CONSTANT.findall(header)])


def with_costs(header: str, costs: Floats) -> str:
    values = iter(costs)
    return _CONSTANT.sub(lambda match: f"double {match[1]} = {next(values):.4g};", header)


def places_of(header: str, prefixes: Sequence[str]) -> list[int]:
    names = [name for name, _ in _CONSTANT.findall(header)]
    return [place for place, name in enumerate(names) if name.startswith(tuple(prefixes))]


def fit(contests: Sequence[Contest], costs: Floats, free: Free = _ALL) -> Floats:
    def changed(log_changes: Floats) -> Floats:
        result = costs.copy()
        result[free] *= np.exp(log_changes)
        return result

    def residuals(log_changes: Floats) -> Floats:
        trial = changed(log_changes)
        errors = [contest.errors(trial) for contest in contests]
        return np.concatenate([*errors, _CHANGE_WEIGHT * log_changes])

    start = np.zeros_like(costs[free])
    solution = least_squares(residuals, start, loss="soft_l1", f_scale=_USUAL_ERROR, ftol=1e-3)
    return changed(solution.x)


def held_out_regrets(contests: Sequence[Contest], costs: Floats, free: Free = _ALL) -> list[float]:
    """Each product's regret under constants that were fitted without it."""
    regrets = []
    for fold in range(_FOLDS):
        fitted = fit([each for i, each in enumerate(contests) if i % _FOLDS != fold], costs, free)
        regrets += [contest.regret(fitted) for contest in contests[fold::_FOLDS]]
    return regrets


def _summary(regrets: Sequence[float]) -> str:
    mean, tail = statistics.geometric_mean(regrets), np.quantile(regrets, 0.9)
    return f"geometric mean {mean:.3f}, 90th percentile {tail:.3f}, worst {max(regrets):.3f}"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("timings", nargs="*", type=Path, default=TIMINGS, help="from bench --json")
    parser.add_argument("--write", action="store_true", help=f"put the fit in {HEADER.name}")
    parser.add_argument(
        "--only",
        nargs="+",
        default=[""],
        metavar="PREFIX",
        help="fit only the constants whose names start so",
    )
    arguments = parser.parse_args(argv)
    try:
        contests = read_contests(arguments.timings)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read the timings: {error}")
    if len(contests) < _FOLDS:
        parser.error(f"needs {_FOLDS} or more rows of bench --group plans, got {len(contests)}")
    header = HEADER.read_text()
    costs, free = read_costs(header), places_of(header, arguments.only)
    if not free:
        parser.error(f"--only: {HEADER.name} has no constant whose name starts so")
    print(f"{len(contests)} products, {sum(len(each.places) for each in contests)} plans")
    print(f"Regret as it is: {_summary([contest.regret(costs) for contest in contests])}")
    held_out = held_out_regrets(contests, costs, free)
    print(f"Regret after a fit, on products left out of it: {_summary(held_out)}")
    if arguments.write:
        HEADER.write_text(with_costs(header, fit(contests, costs, free)))


if __name__ == "__main__":
    main()
