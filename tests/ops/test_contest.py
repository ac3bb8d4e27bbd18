"""The two contest problems at their own shapes, with richer data than the contests use."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torch_fp4 import contest
from torch_fp4._testing import reference
from torch_fp4._testing.cases import Case

# Rows, K and L.
GEMV_SHAPES = [
    (128, 256, 1),
    (128, 1536, 1),
    (128, 3072, 1),
    (256, 7168, 1),
    (2432, 4608, 2),
    (384, 7168, 2),
    (512, 512, 2),
    (512, 4096, 2),
    (512, 1536, 2),
    (7168, 16384, 1),
    (4096, 7168, 8),
    (7168, 2048, 4),
]
# M, N and K.
MM_SHAPES = [
    (8, 2112, 7168),
    (16, 3072, 1536),
    (64, 3072, 1536),
    (256, 2880, 512),
    (4, 2880, 512),
    (16, 2112, 7168),
    (32, 4096, 512),
    (32, 2880, 512),
    (64, 7168, 2048),
    (256, 3072, 1536),
]


def gemv_problem(n, k, slices, device):
    case = Case("nvfp4", 1, n, k, slices, x="packed", op="gemv", out_dtype=torch.float16)
    operands = case.build(device)

    def padded(row):
        """Only the first of b's 128 rows counts."""
        rows = row.new_full((slices, 128, row.shape[-1]), 0x7F)
        rows[:, 0] = row
        return rows

    def six_dims(scale):
        tiles = reference.swizzle_scales(scale, "blocked").view(slices, -1, k // 64, 32, 4, 4)
        return tiles.view(torch.float8_e4m3fn).permute(3, 4, 1, 5, 2, 0)

    codes, scales = (operands.w, padded(operands.x)), (operands.w_scale, padded(operands.x_scale))
    return operands, (
        *(each.view(torch.float4_e2m1fn_x2).permute(1, 2, 0) for each in codes),
        *(each.view(torch.float8_e4m3fn).permute(1, 2, 0) for each in scales),
        *(six_dims(each) for each in scales),
        torch.full((slices, n, 1), math.nan, dtype=torch.float16, device=device).permute(1, 2, 0),
    )


def mm_problem(m, n, k, device):
    operands = Case("mxfp4", m, n, k, quantize_x=True).build(device)
    return operands, (
        operands.x,
        torch.empty(n, k, dtype=torch.bfloat16, device=device),
        operands.w.view(torch.float4_e2m1fn_x2),
        reference.swizzle_codes(operands.w, "aiter").view(torch.float4_e2m1fn_x2),
        reference.swizzle_scales(operands.w_scale, "aiter", 0xFF).view(torch.float8_e8m0fnu),
    )


class Recorder(TorchDispatchMode):
    """Notes every op that does more than make a view."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view:
            self.calls.append((op, args, kwargs))
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("shape", GEMV_SHAPES, ids=str)
def test_nvfp4_gemv(device, shape):
    operands, data = gemv_problem(*shape, device)
    c = contest.nvfp4_gemv(data)
    assert c is data[-1]
    operands.assert_close(c[:, 0].t())


@pytest.mark.parametrize("shape", MM_SHAPES, ids=str)
def test_mxfp4_mm(device, shape):
    operands, data = mm_problem(*shape, device)
    operands.assert_close(contest.mxfp4_mm(data))


def test_nvfp4_gemv_is_one_op_on_the_callers_memory():
    _, data = gemv_problem(128, 256, 2, "cpu")
    with Recorder() as recorder:
        contest.nvfp4_gemv(data)
    ((op, args, _),) = recorder.calls
    assert op is torch.ops.fp4.gemv.out
    assert [arg.data_ptr() for arg in args] == [data[i].data_ptr() for i in (1, 0, 4, 5)]
    assert args[1].is_contiguous()


@pytest.mark.parametrize(("hip", "weight"), [(None, 2), ("7.0", 3)])
def test_mxfp4_mm_is_one_op_and_takes_the_shuffle_only_on_amd(monkeypatch, hip, weight):
    monkeypatch.setattr(torch.version, "hip", hip)
    operands, data = mm_problem(4, 32, 128, "cpu")
    with Recorder() as recorder:
        result = contest.mxfp4_mm(data)
    ((op, args, _),) = recorder.calls
    assert op is torch.ops.fp4.gemm.default
    assert args[1].data_ptr() == data[weight].data_ptr()
    operands.assert_close(result)
