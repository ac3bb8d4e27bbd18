"""Which route or plan a case gets on a card. It needs no GPU."""

import math

import torch

from torch_fp4._dispatch import routes
from torch_fp4._native import planner
from torch_fp4._testing.cases import Case


def query_of(case: Case, card: planner.Card, invariant: bool = False) -> planner.Query:
    return planner.query(
        case.format,
        case.m,
        case.n,
        case.k,
        slices=math.prod(case.w_rows[:-1]),
        x=case.x,
        quantize_x=case.quantize_x,
        w_layout=case.w_layout,
        scale_layout=case.w_scale_layout,
        grouped=case.group_sizes is not None,
        batch_invariant=invariant,
        precision=case.precision,
        card=card,
    )


def route_of(case: Case, capability: int) -> str | None:
    if not (case.quantize_x or case.x == "packed"):
        return None
    has_epilogue = case.w_global_scale or case.x_global_scale or case.bias
    bare = case.result_dtype == torch.bfloat16 and not has_epilogue
    sizes = case.m, case.n, case.k
    return routes.choose(
        capability, case.format, *sizes, w_layout=case.w_layout, bare_bfloat16=bare
    )


def describe_plan(case: Case, card: planner.Card, invariant: bool = False) -> str:
    if not invariant and (route := route_of(case, card.hardware_capability)):
        return f"{route} route"
    return planner.chosen(query_of(case, card, invariant))


def serves(plan: str, case: Case, card: planner.Card) -> bool:
    """Whether the case gets this plan when it is forced. It keeps its usual one otherwise."""
    with planner.force(plan):
        return set(plan.split()) <= set(describe_plan(case, card).split())
