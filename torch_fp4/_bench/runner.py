"""Measures a row against its rivals. A contender's failure costs only its own cell."""

import contextlib
import dataclasses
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
# These rivals are torch_fp4 itself, on a row that differs in one respect.
_OWN_RIVALS: dict[str, Callable[[Row], Row]] = {
    "bf16_x": Row.with_bfloat16_x,
    "exact": Row.exact,
    "usual": partial(dataclasses.replace, batch_invariant=False),
}
RIVALS = ("floor", "copy", *_DENSE, *_OWN_RIVALS, "humming", "humming_fp8", "marlin")
GPU_ONLY_RIVALS = ("floor", "humming", "humming_fp8", "marlin")
_MOST_CACHED_SHARE_OF_MEMORY = 0.25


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
        self._humming = rivals.humming() if {"humming", "humming_fp8"} & {*rival_names} else None
        self._marlin = rivals.marlin() if "marlin" in rival_names else None
        self._own_times_us: dict[Row, float] = {}
        self._rival_times_us: dict[tuple[object, ...], float] = {}

    def contenders(self, row: Row) -> list[str]:
        return [OURS, BEST_PLAN] if row.job == "plans" else [OURS, *self._rival_timers(row)]

    def _rival_timers(self, row: Row) -> dict[str, Callable[[], float]]:
        timers: dict[str, Callable[[], float]] = {
            name: partial(self._rival_time_us, name, prepare, row)
            for name, prepare in self._trial_makers(row).items()
        }
        for name, vary in _OWN_RIVALS.items():
            if row.job == "product" and vary(row) != row:
                timers[name] = partial(self._own_time_us, vary(row))
        return {name: timers[name] for name in self._rivals if name in timers}

    def _trial_makers(self, row: Row) -> dict[str, _Prepare]:
        able, case = dict(_RIVALS_BY_JOB[row.job]), row.case
        if row.layer:
            return {name: prepare for name, prepare in _RIVALS_OF_LAYERS.items() if name in able}
        if self._humming and row.job == "product":
            able["humming"] = self._humming.trials
            if case.format == "mxfp4" and (case.has_narrow_x or case.precision == "fp8"):
                able["humming_fp8"] = self._humming.fp8_trials
        is_one_matrix = case.group_sizes is None and case.slices in (None, 1)
        if self._marlin and row.job == "product" and is_one_matrix:
            able["marlin"] = self._marlin.trials
        return able

    def prepare(self, rows: Sequence[Row]) -> None:
        """Does ahead of time the work that is faster in bulk."""
        if self._humming:
            bf16_rows, fp8_rows = (
                [row for row in rows if name in self.contenders(row)]
                for name in ("humming", "humming_fp8")
            )
            self._humming.compile_kernels(bf16_rows, fp8_rows, self._device)

    def measure(self, group: str, row: Row) -> Result:
        result = Result(group, row.variant, row.case.format, row.shape)
        if row.job == "plans":
            with _noting_failure(result, OURS, BEST_PLAN):
                competing_plans.measure(row, self._device, result)
        else:
            with _noting_failure(result, OURS):
                result.kernel = self._kernel(row)
                result.times_us[OURS] = self._own_time_us(row)
            for name, timer in self._rival_timers(row).items():
                with _noting_failure(result, name):
                    result.times_us[name] = timer()
        if self._device.type == "cuda":
            with contextlib.suppress(RuntimeError):  # a faulted device has been reported above
                self._limit_cached_memory()
        return result

    def _limit_cached_memory(self) -> None:
        """Only this frees dead graphs' memory. After every row it would outlast a brief timing."""
        total = torch.cuda.get_device_properties(self._device).total_memory
        if torch.cuda.memory_reserved(self._device) > _MOST_CACHED_SHARE_OF_MEMORY * total:
            torch.cuda.empty_cache()

    def _own_time_us(self, row: Row) -> float:
        if row not in self._own_times_us:
            prepare = experts.ours if row.layer else trials.ours
            with batch_invariant(row.batch_invariant):
                self._own_times_us[row] = self._time_us(prepare, row)
        return self._own_times_us[row]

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
