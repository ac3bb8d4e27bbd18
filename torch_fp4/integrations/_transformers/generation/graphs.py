"""Records a step as a CUDA graph.

A graph lasts for part of one call, so it cannot outlive the weights, adapters or settings that it
was recorded with. All that stays is each device's memory pool for a step's activations.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

Step = Callable[[], Tensor]
Record = Callable[[Step], Step]


class _Recorder:
    def __init__(self, device: torch.device) -> None:
        # Graphs that share a pool must not run side by side, nor may a thread sample while
        # another records.
        self.lock = threading.RLock()
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool_holder: torch.cuda.CUDAGraph | None = None

    def record(self, step: Step) -> Step:
        with contextlib.suppress(torch.OutOfMemoryError):
            return self._record(step)
        # During a capture, the allocator cannot give back the memory that the prefill left cached.
        torch.cuda.empty_cache()
        return self._record(step)

    def _record(self, step: Step) -> Step:
        if self._pool_holder is None:
            # A pool lives as long as one of its graphs. The first graph also makes state for the
            # random generator, which later ones could not write if inference mode owned it.
            with torch.inference_mode(False):
                self._pool_holder, _ = self._capture(lambda: torch.zeros(1, device=self._device))
        graph, result = self._capture(step, self._pool_holder.pool())

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def _capture(self, step: Step, pool: Any = None) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        """`torch.cuda.graph` would wait for the prefill, and empty the allocator's cache."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                return graph, step()
            finally:
                graph.capture_end()


_recorders: dict[torch.device, _Recorder] = {}


@contextlib.contextmanager
def turn_on(device: torch.device) -> Iterator[Record]:
    """Waits for other threads' calls on this device, and gives the means to record."""
    if device.type != "cuda":
        yield lambda step: step
        return
    recorder = _recorders.get(device) or _recorders.setdefault(device, _Recorder(device))
    with recorder.lock:
        try:
            yield recorder.record
        finally:
            torch.cuda.current_stream(device).synchronize()  # the next caller's may be another
