"""Calls follow the caller's CUDA context, and leave it current."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from vocabulary import each_m, run_into

from torch_fp4._testing.cases import Case

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(bool(torch.version.hip), reason="HIP has one context for each device"),
]


@pytest.mark.parametrize("surroundings", ["green_context", "green_stream", "created_context"])
def test_another_context(fresh_python, surroundings):
    fresh_python(f"""
        import sys
        sys.path.append("tests/support")
        import context_checks

        context_checks.check(context_checks.{surroundings})
    """)


@each_m
@pytest.mark.parametrize("streams", [0, 2])
def test_a_thread_with_no_context(m, streams):
    """Writing into `out` gives torch no cause to make one current."""
    operands = Case("nvfp4", m, 136, 1024, slices=2).build("cuda")
    out = torch.zeros(2, m, 136, dtype=torch.bfloat16, device="cuda")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(run_into, out, operands, streams=streams).result()
    operands.assert_close(out)
