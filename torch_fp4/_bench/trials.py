"""The calls to time: torch_fp4's, torch's own, and the floors that memory sets."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_fp4 import _native
from torch_fp4._bench.groups import Row
from torch_fp4._bench.timing import Trial, rotation
from torch_fp4._testing import reference
from torch_fp4._testing.cases import FLOAT_KINDS, Case

_VECTOR_BYTES = 16


def ours(row: Row, device: torch.device) -> list[Trial]:
    build = {"quantize": _quantize, "dequantize": _dequantize}.get(row.job, _product)
    return [build(row, device)]


def _product(row: Row, device: torch.device) -> Trial:
    operands = row.case.build(device)
    arguments = operands.arguments()
    if row.streams:
        arguments["streams"] = row.streams
    x, w, w_scale = (arguments.pop(name) for name in ("x", "w", "w_scale"))
    # Passing a default costs host time, and callers leave them out.
    options = {
        name: value
        for name, value in arguments.items()
        if isinstance(value, Tensor) or value not in (None, False, "row", "exact")
    }
    calls = [partial(operands.op, x, *weight, **options) for weight in rotation(w, w_scale)]
    return Trial(calls, operands.assert_close)


def _keeping_result(call: Callable[[], Any]) -> Callable[[], Any]:
    """Makes results rotate too: a freed result's memory would be reused while still in cache."""
    kept = [None]

    def call_and_keep() -> Any:
        kept[0] = call()
        return kept[0]

    return call_and_keep


def _quantize(row: Row, device: torch.device) -> Trial:
    case = row.case
    format, layout = case.format, case.w_scale_layout
    x = Case(format, case.n, 1, case.k, x=case.x).build(device).x
    global_scale = reference.nvfp4_global_scale(x) if case.w_global_scale else None
    op = partial(
        torch.ops.fp4.quantize, format=format, global_scale=global_scale, scale_layout=layout
    )
    return Trial(
        [_keeping_result(partial(op, *copy)) for copy in rotation(x)],
        lambda result: reference.assert_quantized(result, x, format, global_scale, None, layout),
    )


def _dequantize(row: Row, device: torch.device) -> Trial:
    case, dtype = row.case, FLOAT_KINDS[row.case.x]
    operands = case.build(device)
    op = partial(
        torch.ops.fp4.dequantize,
        global_scale=operands.w_global_scale,
        format=case.format,
        scale_layout=case.w_scale_layout,
        dtype=dtype,
    )

    def check(result: Tensor) -> None:
        exact = reference.dequantize(
            operands.w, operands.w_scale, case.format, operands.w_global_scale
        )
        torch.testing.assert_close(result, exact.to(dtype), rtol=torch.finfo(dtype).eps, atol=0)

    copies = rotation(operands.w, operands.arguments()["w_scale"])
    return Trial([_keeping_result(partial(op, *copy)) for copy in copies], check)


def dense(dtype: torch.dtype, row: Row, device: torch.device) -> list[Trial]:
    """The same product with an unquantised weight, and no gate."""
    case, draw = row.case, partial(torch.randn, dtype=dtype, device=device)
    batch = () if case.slices == 1 else case.w_rows[:-1]
    weights = rotation(draw(*batch, case.n, case.k))
    if case.group_sizes and len(set(case.group_sizes)) > 1:
        x = draw(case.m, case.k)
        offsets = torch.tensor(case.group_sizes, device=device).cumsum(0, dtype=torch.int32)
        return [Trial([partial(torch._grouped_mm, x, w.mT, offsets) for (w,) in weights])]
    x = draw(*batch, case.group_sizes[0] if case.group_sizes else case.m, case.k)
    if batch:
        return [Trial([partial(torch.bmm, x, w.mT) for (w,) in weights])]
    return [Trial([partial(torch.nn.functional.linear, x, w) for (w,) in weights])]


def assert_roughly(result: Tensor, expected: Tensor, max_relative_error: float) -> None:
    """For another library's result. It catches a wrong call, and does not judge accuracy."""
    error = float((result - expected).norm() / expected.norm())
    if not error <= max_relative_error:
        raise AssertionError(f"wrong result: the relative error is {error:.2g}")


def weight_bytes(case: Case) -> int:
    slices = sum(map(bool, case.group_sizes)) if case.group_sizes else case.slices or 1
    weights = slices * case.n * case.k
    return weights // 2 + weights // reference.BLOCK_SIZE[case.format]


def _random_bytes(count: int, device: torch.device) -> Tensor:
    return torch.randint(256, (count + -count % _VECTOR_BYTES,), dtype=torch.uint8, device=device)


def read_floor(row: Row, device: torch.device) -> list[Trial]:
    """A kernel that only reads as many bytes as the codes and scales hold."""
    return read_bytes(weight_bytes(row.case), device)


def read_bytes(count: int, device: torch.device) -> list[Trial]:
    kernel = _native.library.torch_fp4_read_floor
    kernel.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int, ctypes.c_int, ctypes.c_void_p]
    kernel.restype = ctypes.c_int

    def read(data: Tensor, blocks: int, overlap: bool) -> None:
        stream = torch.cuda.current_stream().cuda_stream
        if status := kernel(data.data_ptr(), data.nbytes, blocks, overlap, stream):
            raise RuntimeError(f"the read kernel did not launch: CUDA error {status}")

    card = torch.cuda.get_device_properties(device)
    buffers = rotation(_random_bytes(count, device))
    return [
        Trial(
            [
                partial(read, data, per_sm * card.multi_processor_count, overlap)
                for (data,) in buffers
            ]
        )
        for per_sm in (2, 4)
        for overlap in ((False, True) if card.major >= 9 else (False,))
    ]


def copy_floor(row: Row, device: torch.device) -> list[Trial]:
    """A copy whose reads and writes add up to those of a conversion."""
    case = row.case
    moved_bytes = weight_bytes(case) + case.n * case.k * FLOAT_KINDS[case.x].itemsize
    sources = [
        data.view(torch.int32) for (data,) in rotation(_random_bytes(moved_bytes // 2, device))
    ]
    pairs = [(source, torch.empty_like(source)) for source in sources]
    # The driver's copy and an element-wise kernel: which is faster depends on the device.
    return [
        Trial([partial(target.copy_, source) for source, target in pairs]),
        Trial([partial(torch.bitwise_not, source, out=target) for source, target in pairs]),
    ]
