"""How a product's time and memory grow when one of its sizes grows tenfold.

    python -m benchmarks.scaling [--device cpu]

Memory is the peak that the call allocates, its result included. On the CPU, time is that of one
thread on the processor, which other programs disturb little.
"""

import argparse
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from torch_fp4._bench import timing
from torch_fp4._testing.cases import Case
from torch_fp4._testing.memory import peak_bytes

_PREFILL_ROWS = {"cuda": 2048, "cpu": 64}
_GPU_ROUNDS = 4


def usual_cases(size: int, prefill_rows: int) -> Iterator[tuple[str, Case, str]]:
    """A name, a product and the sizes that are to grow."""
    yield "one token", Case("nvfp4", 1, size, size), "NK"
    yield "decoding", Case("nvfp4", 16, size, size), "MNK"
    yield "prefill", Case("nvfp4", prefill_rows, size, size), "MNK"
    yield "W4A4", Case("mxfp4", prefill_rows, size, size, quantize_x=True), "MNK"
    yield "gated", Case("nvfp4", 16, size, size, gate="halves"), "MNK"
    yield "batched", Case("nvfp4", 1, size, size, slices=4, x="packed", op="gemv"), "L"
    yield "experts", Case("mxfp4", 32, size // 2, size, group_sizes=(4,) * 8), "MNKE"


def tenfold(case: Case, axis: str) -> Case:
    """More experts come with rows of their own, and more rows are shared among the experts."""
    field = {"M": "m", "N": "n", "K": "k", "L": "slices", "E": "m"}[axis]
    groups = case.group_sizes
    if groups and field == "m":
        groups = groups * 10 if axis == "E" else tuple(10 * rows for rows in groups)
    return dataclasses.replace(case, group_sizes=groups, **{field: 10 * getattr(case, field)})


def _cpu_us(calls: Sequence[Callable[[], object]]) -> float:
    start = time.process_time()
    for call in calls:
        call()
    return 1e6 * (time.process_time() - start)


def _gpu_us(calls: Sequence[Callable[[], object]]) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # keeps the device busy while the timed replay is launched
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(1e3 * start.elapsed_time(end))


def measure(case: Case, device: str) -> tuple[float, int]:
    """Microseconds and bytes for one call, with its weight out of every cache."""
    operands = case.build(device)
    arguments = operands.arguments()
    copies = timing.rotation(operands.w, operands.w_scale)
    calls = [partial(operands.op, **arguments | {"w": w, "w_scale": s}) for w, s in copies]
    memory = peak_bytes(calls[0], device)
    if device == "cuda":
        return _gpu_us(_GPU_ROUNDS * calls) / (_GPU_ROUNDS * len(calls)), memory
    return _cpu_us(calls) / len(calls), memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=_PREFILL_ROWS, default=default)
    device = parser.parse_args().device
    torch.set_num_threads(1)
    print(f"{'':10}{'M x N x K (x L or E)':>22}{'us':>10}{'MB':>8}   time, memory at 10 x")
    for name, case, axes in usual_cases(4096, _PREFILL_ROWS[device]):
        us, memory = measure(case, device)
        grown = {axis: measure(tenfold(case, axis), device) for axis in axes}
        cells = (f"{axis} {t / us:4.1f} {b / memory:4.1f}" for axis, (t, b) in grown.items())
        print(f"{name:10}{case.shape:>22}{us:10.1f}{memory / 1e6:8.2f}   {'   '.join(cells)}")


if __name__ == "__main__":
    main()
