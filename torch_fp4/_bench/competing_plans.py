"""Times the plans that compete for a product, which is what the cost model is fitted to."""

import torch

from torch_fp4._bench import timing, trials
from torch_fp4._bench.groups import Row
from torch_fp4._bench.plans import query_of
from torch_fp4._bench.report import BEST_PLAN, OURS, Result
from torch_fp4._native import planner

# Timing every plan would take ten times as long, mostly for those that cannot win.
_MOST_PLANS = 10
_MOST_SLOWDOWN = 2.0


def competitors(product: planner.Query) -> list[str]:
    """By their estimates, from the lowest."""
    ranked = sorted(zip(planner.estimates_us(product), planner.shortlist(product), strict=True))
    close = [plan for us, plan in ranked if us <= _MOST_SLOWDOWN * ranked[0][0]]
    return list(dict.fromkeys([planner.chosen(product), *close]))[:_MOST_PLANS]


def measure(row: Row, device: torch.device, result: Result) -> None:
    product = query_of(row.case, planner.current_card())
    (trial,) = trials.ours(row, device)
    times = {}
    for plan in competitors(product):
        with planner.force(plan):
            times[plan] = round(timing.brief_gpu_us(trial), 2)
    result.kernel, result.query, result.plan_times_us = (
        planner.chosen(product),
        product.numbers(),
        times,
    )
    result.times_us = {OURS: times[result.kernel], BEST_PLAN: min(times.values())}
