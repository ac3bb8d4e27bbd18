"""The wide bound on an element's error is for the FP8 tensor cores alone. It needs no GPU."""

from contextlib import nullcontext

import pytest

from torch_fp4 import batch_invariant
from torch_fp4._native import planner
from torch_fp4._testing import fp8_cores
from torch_fp4._testing.cases import Case


@pytest.mark.parametrize(
    ("card", "x", "setting", "is_wide"),
    [
        ("h100", "packed", lambda: planner.force("wgmma_fp8"), True),
        ("h100", "fp8", lambda: planner.force("wgmma_fp8"), True),
        ("h100", "packed", lambda: planner.force("wgmma"), False),
        ("h100", "packed", lambda: planner.force("mma"), False),
        ("h100", "packed", batch_invariant, False),
        ("h100", "bfloat16", lambda: planner.force("wgmma_fp8"), False),
        ("a100", "packed", nullcontext, False),
        ("b200", "packed", nullcontext, False),
        ("mi355x", "packed", nullcontext, False),
    ],
)
def test_one_element_off_by_half_a_percent(monkeypatch, card, x, setting, is_wide):
    monkeypatch.setattr(fp8_cores, "card_of", lambda device: planner.CARDS[card])
    operands = Case("mxfp4", 64, 256, 1024, x=x).build()
    result = operands.expected.to(operands.case.result_dtype)
    smallest = operands.expected.abs().argmin()  # where rounding the result hides nothing
    result.view(-1)[smallest] += operands.expected.square().mean().sqrt() / 200
    is_noticed = pytest.raises(AssertionError, match="1 of 16384 elements are wrong")
    with setting(), nullcontext() if is_wide else is_noticed:
        operands.assert_close(result)
