"""The route through torch's matmul, on an AMD GPU or on the wavefront model."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytest
import test_range
import torch
from test_hip_kernels import (
    DEVICE,
    ON_MODEL,
    before_a_guard_page,
    guarded_arguments,
    on_model,
    plan_of,
    run_forced,
)
from vocabulary import each_format, each_layout, run_into

from torch_fp4 import _native, batch_invariant
from torch_fp4._native import planner
from torch_fp4._testing.cases import GATES, Case

pytestmark = [] if ON_MODEL else [pytest.mark.cuda]

# It cuts 19 tokens by 38 rows into three chunks of three slabs, and the last of each is ragged.
SMALL_SLABS = "matmul rows=16 tokens=7"
TERMS: dict[str, Any] = {"w_global_scale": "row", "bias": "row"}


@contextmanager
def expect_matmuls(count: int) -> Iterator[None]:
    """Only the model counts them."""
    before = _native.library.torch_fp4_model_matmul_calls() if ON_MODEL else None
    yield
    assert before is None or _native.library.torch_fp4_model_matmul_calls() - before == count


def check(case: Case, matmuls: int, plan: str = SMALL_SLABS) -> None:
    operands = case.build(DEVICE)
    with expect_matmuls(matmuls):
        operands.assert_close(run_forced(plan, operands))


@each_layout
@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_slices_of_several_slabs_and_chunks(
    format: str, layout: str, out_dtype: torch.dtype
) -> None:
    k = 176 if format == "nvfp4" else 160
    check(Case(format, 19, 141, k, 2, w_scale_layout=layout, out_dtype=out_dtype, **TERMS), 54)


def test_shuffled_weight() -> None:
    case = Case("mxfp4", 19, 48, 192, 2, w_layout="aiter", w_scale_layout="aiter")
    check(case, 4, "matmul rows=24")


@each_format
@pytest.mark.parametrize(
    "options",
    [
        *({"gate": gate} for gate in GATES),
        {"gate": "halves", "norm": "gemma"},
        {"norm": "plain"},
        {"residual": "bfloat16"},
        {"residual": "float32"},
    ],
    ids=str,
)
def test_fused_ops(format: str, options: dict[str, Any]) -> None:
    check(Case(format, 19, 38, 96, **TERMS, **options), 9)


def test_a_weight_larger_than_a_slab() -> None:
    check(Case("nvfp4", 2, 2**16 + 6, 16, gate="halves", **TERMS), 2, "matmul")


def test_strided_x_and_out() -> None:
    operands = Case("nvfp4", 19, 38, 48, 2, **TERMS).build(DEVICE)
    x = torch.full((19, 2, 64), math.nan, dtype=torch.bfloat16, device=DEVICE)
    x = x.transpose(0, 1)[..., :48].copy_(operands.x)
    out = torch.full((38, 19, 2), math.nan, dtype=torch.bfloat16, device=DEVICE).permute(2, 1, 0)
    with planner.force(SMALL_SLABS), expect_matmuls(18):
        run_into(out, operands, x=x)
    operands.assert_close(out)


@each_format
def test_range_of_scales_and_x(format: str) -> None:
    on = {"device": DEVICE, "format": format, "m": 7}
    with planner.force("matmul"), expect_matmuls(8):
        test_range.test_every_weight_scale_is_exact(**on, kind={})
        test_range.test_every_code_is_exact_in_either_nibble(**on, kind={})
        test_range.test_small_block_beside_a_large_scale(**on, kind={})
        test_range.test_nan_weight_scale_reaches_its_column(**on, kind={}, block=-1)
        test_range.test_nan_in_x_reaches_its_row(**on, kind={})


def test_e8m0_outside_the_range() -> None:
    with planner.force("matmul"), expect_matmuls(2):
        test_range.test_e8m0_below_the_range_is_exact_or_zero(DEVICE, {}, 7)
        test_range.test_e8m0_above_the_range_is_exact_or_not_finite(DEVICE, {}, 7)


@on_model
@pytest.mark.parametrize(("format", "k"), [("nvfp4", 176), ("mxfp4", 160)])
def test_nothing_is_touched_past_a_tensors_end(format: str, k: int) -> None:
    operands = Case(format, 19, 35, k, out_dtype=torch.float32, **TERMS).build()
    out = before_a_guard_page(torch.empty(19, 35))
    with planner.force(SMALL_SLABS), expect_matmuls(9):
        run_into(out, operands, **guarded_arguments(operands))
    operands.assert_close(out)


@on_model
def test_calls_that_stay_on_our_kernels() -> None:
    operands = Case("mxfp4", 19, 38, 96, 2).build()
    broadcast = dataclasses.replace(operands, x=operands.x[:, :1].expand(2, 19, 96))
    with planner.force("matmul"), expect_matmuls(0):
        assert plan_of(operands.case).startswith("matmul")
        broadcast.assert_close(broadcast.run())
        with batch_invariant():
            operands.assert_close(operands.run())
        _native.library.torch_fp4_model_use_streams(2)
        try:
            operands.assert_close(operands.run())
        finally:
            _native.library.torch_fp4_model_use_streams(0)
