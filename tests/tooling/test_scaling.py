"""Memory grows in proportion to each size. benchmarks/scaling.py measures the time as well."""

import pytest

from benchmarks import scaling
from torch_fp4._testing.memory import peak_bytes

# Torch rounds an allocation up, and a larger product may get a plan with scratch memory.
SLACK = {"cpu": 2**16, "cuda": 2**20}


@pytest.mark.parametrize(
    ("case", "axis"),
    [(case, axis) for _, case, axes in scaling.usual_cases(512, 64) for axis in axes],
    ids=str,
)
def test_ten_times_the_size_takes_at_most_ten_times_the_memory(device, case, axis):
    usual, large = (each.build(device) for each in (case, scaling.tenfold(case, axis)))
    assert large.w.numel() * large.x.numel() >= 10 * usual.w.numel() * usual.x.numel()
    limit = 10 * peak_bytes(usual.run, device) + SLACK[device]
    assert large.run().nbytes <= peak_bytes(large.run, device) <= limit
