"""x, w and out of more than 2^31 elements, made by repeating a small random product.

No period is a power of two, so an index that wraps around reads or writes the wrong values.
Each test goes through its cases in turn, as side by side they would not fit in memory.
"""

import dataclasses

import pytest
import torch
from vocabulary import assert_all, unit

from torch_fp4._testing.cases import Case

fp4 = torch.ops.fp4
ROWS_OF_X, ROWS_OF_W = ("x", "x_scale"), ("w", "w_scale", "w_global_scale", "bias")
GROUPS = (100, 0, 31)


@pytest.fixture(autouse=True)
def _room(device, request):
    if device == "cpu" and not request.config.getoption("large"):
        pytest.skip("it takes minutes and 12 GiB on the CPU, which --large allows")
    if device == "cuda" and torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("it needs 24 GiB of free GPU memory")
    yield
    torch.cuda.empty_cache()


def check_repeated(case, device, names, large):
    """Repeats the named arguments until `large`, one of them or "out", has 2^31 items and more."""
    operands = dataclasses.replace(case, w_global_scale="row", bias="row").build(device)
    arguments, expected = operands.arguments(), operands.expected
    times = 2**31 // (arguments | {"out": expected})[large].numel() + 2
    for name in names:
        if (tensor := arguments.get(name)) is not None:
            arguments[name] = tensor.repeat(times, *[1] * (tensor.dim() - 1))
    if case.group_sizes:
        starts = case.m * torch.arange(times, dtype=torch.int32, device=device)
        arguments["offsets"] = (starts[:, None] + operands.offsets).flatten()
    periods = operands.op(**arguments).chunk(times, dim=0 if "x" in names else -1)
    repeated = {"m": case.m * times} if "x" in names else {"n": case.n * times}
    for index in (0, times // 2, -2, -1):
        operands.assert_close(periods[index], part_of=dataclasses.replace(case, **repeated))
    del arguments, periods
    torch.cuda.empty_cache()


def test_x(device):
    for options in ({}, {"quantize_x": True}, {"x": "packed"}, {"gate": "halves"}):
        check_repeated(Case("mxfp4", 131, 6, 4128, **options), device, ROWS_OF_X, "x")
    experts = Case("nvfp4", 1031, 6, 4128, group_sizes=(1000, 0, 31))
    check_repeated(experts, device, ROWS_OF_X + ROWS_OF_W, "x")


def test_w(device):
    """Its items are bytes, so it has 2^32 elements."""
    for m in (1, 7, 40):
        check_repeated(Case("nvfp4", m, 262, 4128), device, ROWS_OF_W, "w")
    for options in ({"quantize_x": True}, {"gate": "interleaved"}):
        check_repeated(Case("mxfp4", 40, 262, 4128, **options), device, ROWS_OF_W, "w")
    for options in ({"slices": 3}, {"group_sizes": (0, 0, 1)}):
        check_repeated(Case("mxfp4", 1, 1030, 4128, **options), device, ROWS_OF_X + ROWS_OF_W, "w")


def test_out(device):
    for options in ({}, {"quantize_x": True}, {"gate": "halves"}):
        check_repeated(Case("mxfp4", 131, 4102, 32, **options), device, ROWS_OF_X, "out")
    for options in ({"slices": 3}, {"group_sizes": GROUPS}):
        check_repeated(
            Case("nvfp4", 131, 4102, 32, **options), device, ROWS_OF_X + ROWS_OF_W, "out"
        )


def test_only_the_last_row_of_x_is_set(device):
    """ROCm/aiter 452"""
    m, k = 2**17 + 1, 2**14
    x = torch.zeros(m, k, dtype=torch.bfloat16, device=device)
    x[-1] = 1
    y = unit(Case("mxfp4", 1, 16, k), device).run(x=x)
    assert_all(y[-1], k)
    assert_all(y[:-1], 0)
    assert torch.equal(fp4.dequantize(*fp4.quantize(x, "mxfp4"), dtype=x.dtype), x)
