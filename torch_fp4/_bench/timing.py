"""Timers. Each checks a result, and returns the median time of one call in microseconds."""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

# Weights must come from memory, as they do in a model. A GPU's L2 may keep the scales while the
# codes pass through, so the scales alone must overflow it.
_ROTATION_BYTES = {"cpu": 2**28, "cuda": 2**30}
# Weights below 1 MiB would need more copies than this; their time is launch latency.
_MAX_COPIES = 1024
# Enough that the gap between two replays is lost in the calls.
_MIN_CALLS_PER_GRAPH = 32
# Longer calls reach the power limit, and slow down during the first second.
_POWER_LIMITED_US = 100
_LOAD_US = 1e6
_SAMPLING_US = 2e4
_CPU_SAMPLING_SECONDS = 0.3
_MIN_SAMPLES = 5
_BRIEF_SAMPLES = 3
_BRIEF_ROTATION_BYTES = 2**28
_BRIEF_MAX_COPIES = 256
_BRIEF_MIN_CALLS_PER_GRAPH = 16
# Each copy starts where an allocation of its own could.
_ALIGNMENT_BYTES = 512
# Few enough that the launch queue never fills and makes the host wait for the device.
_CALLS_PER_BURST = 100
_BURSTS = 25
# One token of a model's hidden state.
_BETWEEN_ELEMENTS = 4096

_is_brief = contextvars.ContextVar("is_brief", default=False)


@contextlib.contextmanager
def brief() -> Iterator[None]:
    """Within it, there are fewer copies and samples, and no wait for the power limit."""
    token = _is_brief.set(True)
    try:
        yield
    finally:
        _is_brief.reset(token)


@dataclasses.dataclass(frozen=True)
class Trial:
    """One way to do a job: the same call on each copy of the weights."""

    calls: Sequence[Callable[[], Any]]
    check: Callable[[Any], None] | None = None  # raises if a call's result is wrong

    def verify(self, result: Any) -> None:
        if self.check:
            self.check(result)


def rotation(*tensors: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
    """The tensors, and enough copies of them to overflow every cache."""
    wanted, most = _ROTATION_BYTES[tensors[0].device.type], _MAX_COPIES
    if _is_brief.get():
        wanted, most = _BRIEF_ROTATION_BYTES, _BRIEF_MAX_COPIES
    count = min(math.ceil(wanted / sum(t.nbytes for t in tensors)), most)
    return [tensors, *zip(*(_copies(t, count - 1) for t in tensors), strict=True)]


def _copies(tensor: torch.Tensor, count: int) -> tuple[torch.Tensor, ...]:
    """In one allocation: hundreds of them would take longer than the timing does."""
    pitch = (tensor.nbytes + -tensor.nbytes % _ALIGNMENT_BYTES) // tensor.itemsize
    dense_strides = torch.empty_like(tensor).stride()
    stack = tensor.new_empty_strided((count, *tensor.shape), (pitch, *dense_strides))
    return stack.copy_(tensor).unbind()


@functools.cache
def _capture_stream(device_index: int) -> torch.cuda.Stream:
    # One for all graphs, as cuBLAS keeps a workspace for each stream that it has seen.
    return torch.cuda.Stream(device_index)


class _Graph:
    """A CUDA graph of back-to-back calls: whole turns of a trial's rotation."""

    def __init__(self, trial: Trial, first_replays: int = 1) -> None:
        least = _BRIEF_MIN_CALLS_PER_GRAPH if _is_brief.get() else _MIN_CALLS_PER_GRAPH
        calls = [*trial.calls] * math.ceil(least / len(trial.calls))
        self._call_count = len(calls)
        self._graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
            calls[0]()  # rivals load kernels and make handles in their first call
            torch.cuda.synchronize()
            self._graph.capture_begin()
            try:
                for call in calls[:-1]:
                    call()
                result = calls[-1]()
            finally:
                self._graph.capture_end()
        self.first_us = self._median_us(first_replays)
        trial.verify(result)

    def steady_us(self) -> float:
        replay_us = self.first_us * self._call_count
        load = math.ceil(_LOAD_US / replay_us) if self.first_us > _POWER_LIMITED_US else 1
        return self._median_us(max(_MIN_SAMPLES, math.ceil(_SAMPLING_US / replay_us)), load)

    def _median_us(self, replays: int, untimed_replays: int = 1) -> float:
        # Behind an untimed replay the device is never idle, so no launch latency is measured.
        for _ in range(untimed_replays):
            self._graph.replay()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        events[0].record()
        for event in events[1:]:
            self._graph.replay()
            event.record()
        torch.cuda.synchronize()
        milliseconds = [start.elapsed_time(end) for start, end in itertools.pairwise(events)]
        return float(1e3 * statistics.median(milliseconds) / self._call_count)


def gpu_us(trials: Sequence[Trial]) -> float:
    """Device time of the best trial, by graph replay."""
    if _is_brief.get():
        return min(map(brief_gpu_us, trials))
    graphs = sorted(map(_Graph, trials), key=lambda graph: graph.first_us)
    if graphs[0].first_us > _POWER_LIMITED_US:
        del graphs[1:]  # each would cost a second of load, to differ by a launch's latency
    return min(graph.steady_us() for graph in graphs)


def brief_gpu_us(trial: Trial) -> float:
    """The same from a few replays, with no wait for the power limit: for comparing many plans."""
    return _Graph(trial, _BRIEF_SAMPLES).first_us


def gpu_us_between_kernels(trials: Sequence[Trial]) -> float:
    """The same with a small torch kernel before each call, less the time of that kernel alone."""
    kernel = torch.zeros(_BETWEEN_ELEMENTS, dtype=torch.bfloat16, device="cuda").neg_

    def after_kernel(call: Callable[[], Any]) -> Any:
        kernel()
        return call()

    preceded = [
        Trial([functools.partial(after_kernel, call) for call in trial.calls], trial.check)
        for trial in trials
    ]
    # In a short graph the gap between two replays would count as the kernel's time.
    return gpu_us(preceded) - gpu_us([Trial([kernel] * _MAX_COPIES)])


def cpu_us(trials: Sequence[Trial]) -> float:
    """Wall time of the best trial."""

    def median_us(trial: Trial) -> float:
        trial.verify(trial.calls[-1]())
        seconds: list[float] = []
        calls = itertools.cycle(trial.calls)
        deadline = time.perf_counter() + (0 if _is_brief.get() else _CPU_SAMPLING_SECONDS)
        while len(seconds) < _MIN_SAMPLES or time.perf_counter() < deadline:
            call = next(calls)
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
        return 1e6 * statistics.median(seconds)

    return min(map(median_us, trials))


def host_us(trials: Sequence[Trial]) -> float:
    """The time for which the best trial's eager call holds the host, without waiting for it."""

    def burst_us(call: Callable[[], Any]) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_CALLS_PER_BURST):
            call()
        return 1e6 * (time.perf_counter() - start) / _CALLS_PER_BURST

    def median_us(trial: Trial) -> float:
        trial.verify(trial.calls[0]())
        with torch.inference_mode():
            return statistics.median(burst_us(trial.calls[0]) for _ in range(_BURSTS))

    return min(map(median_us, trials))
