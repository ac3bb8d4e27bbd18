"""Measures a row against its rivals. A contender's failure costs only its own cell."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from torch_fp4._bench import competing_plans, experts, rivals, timing, trials
from torch_fp4._bench.groups import Row
from torch_fp4._bench.plans import describe_plan
from torch_fp4._bench.report import BEST_PLAN, OURS, Result
from torch_fp4._native import cpu, planner
from torch_fp4._native.batch_invariance import batch_invariant

_Prepare = Callable[[Row, torch.device], list[timing.Trial]]

_DENSE: dict[str, _Prepare] = {
    "bf16": partial(trials.dense, torch.bfloat16),
    "float32": partial(trials.dense, torch.float32),
}
_RIVALS_BY_JOB: dict[str, dict[str, _Prepare]] = {
    "product": {"floor": trials.read_floor, **_DENSE},
    "host": _DENSE,
    "quantize": {"copy": trials.copy_floor},
    "dequantize": {"copy": trials.copy_floor},
}
_RIVALS_OF_LAYERS: dict[str, _Prepare] = {"floor": experts.read_floor, "bf16": experts.dense}
RIVALS = ("floor", "copy", "bf16", "float32", "humming")
GPU_ONLY_RIVALS = ("floor", "humming")


@contextlib.contextmanager
def _noting_failure(result: Result, *contenders: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a rival may raise anything
        reason = " ".join(str(error).split())
        result.errors |= dict.fromkeys(contenders, f"{type(error).__name__}: {reason}")


class Runner:
    def __init__(self, device: torch.device, rival_names: Sequence[str]) -> None:
        self._device = device
        self._rivals = rival_names
        self._humming = rivals.humming() if "humming" in rival_names else None
        self._rival_times_us: dict[tuple[object, ...], float] = {}

    def contenders(self, row: Row) -> list[str]:
        return [OURS, BEST_PLAN] if row.job == "plans" else list(self._trial_makers(row))

    def _trial_makers(self, row: Row) -> dict[str, _Prepare]:
        able = _RIVALS_BY_JOB[row.job]
        if self._humming and row.job == "product":
            able = able | {"humming": self._humming.trials}
        if row.layer:
            able = {name: prepare for name, prepare in _RIVALS_OF_LAYERS.items() if name in able}
        ours = experts.ours if row.layer else trials.ours
        return {OURS: ours} | {name: able[name] for name in able if name in self._rivals}

    def prepare(self, rows: Sequence[Row]) -> None:
        """Does ahead of time the work that is faster in bulk."""
        if self._humming:
            against_humming = [row for row in rows if "humming" in self.contenders(row)]
            self._humming.compile_kernels(against_humming, self._device)

    def measure(self, group: str, row: Row) -> Result:
        result = Result(group, row.variant, row.case.format, row.shape)
        if row.job == "plans":
            with _noting_failure(result, OURS, BEST_PLAN):
                competing_plans.measure(row, self._device, result)
        else:
            for name, prepare in self._trial_makers(row).items():
                with _noting_failure(result, name):
                    self._measure_contender(name, prepare, row, result)
        # The memory of dead graphs returns only here. A faulted device has been reported above.
        with contextlib.suppress(RuntimeError):
            torch.cuda.empty_cache()
        return result

    def _measure_contender(self, name: str, prepare: _Prepare, row: Row, result: Result) -> None:
        if name != OURS:
            result.times_us[name] = self._rival_time_us(name, prepare, row)
            return
        result.kernel = self._kernel(row)
        with batch_invariant(row.batch_invariant):
            result.times_us[name] = self._time_us(prepare, row)

    def _kernel(self, row: Row) -> str:
        if row.layer or row.job not in ("product", "host"):
            return ""
        if self._device.type == "cpu":
            return cpu.isa()
        return describe_plan(row.case, planner.current_card(), row.batch_invariant)

    def _rival_time_us(self, name: str, prepare: _Prepare, row: Row) -> float:
        """Rows that differ only in what a rival never sees share its measurement."""
        format = "" if name in _DENSE else row.case.format
        key = (name, row.job, row.shape, row.case.group_sizes, row.layer, row.between, format)
        if key not in self._rival_times_us:
            self._rival_times_us[key] = self._time_us(prepare, row)
        return self._rival_times_us[key]

    def _time_us(self, prepare: _Prepare, row: Row) -> float:
        on_gpu = timing.gpu_us_between_kernels if row.between else timing.gpu_us
        timer = on_gpu if self._device.type == "cuda" else timing.cpu_us
        return (timing.host_us if row.job == "host" else timer)(prepare(row, self._device))
