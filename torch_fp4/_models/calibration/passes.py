"""The two ways to take a model's modules through the calibration data."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_fp4._models.calibration.batches import Batch
from torch_fp4._models.calibration.borrowing import bring, running_on, substitute
from torch_fp4._models.calibration.fitting import ExpertsFit, LinearFit, Target, fit_for, inputs_of
from torch_fp4._models.calibration.replay import Plan, Stack, Stop, Stream, before
from torch_fp4._models.calibration.statistics import Tokens

# Modules that are fitted independently share a pass over the data, up to so many float32 sums.
_ELEMENTS_PER_PASS = 2**30
_TOKENS_KEPT_BY_EXPERTS = 2**16
_LARGEST_IMPORTANCE = 2  # as a multiple of the median


@dataclass
class _Trace:
    """What a run of a layer shows of one of its modules. Tensors have a row for each token."""

    inputs: list[Tensor] = field(default_factory=list)
    residual: Tensor | None = None  # the stream that its output is about to join
    joined: Tensor | None = None  # the same, after the sum
    output: Tensor | None = None  # of the whole layer


@dataclass
class Calibrator:
    model: Module
    targets: dict[str, Target]
    aliases: dict[str, list[str]]
    batches: list[Batch]
    device: torch.device | None
    advance: Callable[[int], object]
    reached: set[str] = field(default_factory=set)

    def fit_independently(self, names: Sequence[str]) -> None:
        """Each module on its input in the float model, which is run whole."""
        runs = [partial(batch.run, self.model) for batch in self.batches]
        self._fit_on_float_inputs(names, runs, partial(running_on, self.model, self.device))

    def fit_in_order(self, stack: Stack, done: Sequence[str]) -> None:
        """Each module on its input in the model so far quantised, towards the float result.

        Two streams go through the stack, the float model's and the quantised one's. `done` names
        the modules outside it.
        """
        floats = stack.record(self.model, self.batches, self.device)
        with self._packed(done):
            packed = stack.record(self.model, self.batches, self.device)
        for layer, plan in zip(stack.layers, stack.plans, strict=True):
            with contextlib.ExitStack() as undo:
                bring(undo, layer.modules(), self.device)
                self._fit_layer(undo, layer, plan, floats, packed)
            for stream in (*floats, *packed):
                del stream.calls[0]

    def _fit_layer(
        self,
        undo: contextlib.ExitStack,
        layer: Module,
        plan: Plan,
        floats: list[Stream],
        packed: list[Stream],
    ) -> None:
        done: list[str] = []

        def mark_done(names: list[str]) -> None:
            done.extend(names)
            for name in names:
                bring(undo, self.targets[name].packed.modules(), self.device)

        runs = [partial(_run, layer, stream) for stream in floats]
        self._fit_on_float_inputs(plan.others, runs, contextlib.nullcontext)
        mark_done(plan.others)
        for stage in plan.stages:
            fit = fit_for([self.targets[name] for name in stage])
            trace = partial(self._trace, layer, stage[0], plan.writers)
            # The float stream's last run goes on to the end, which saves running the layer again.
            is_last = stage is plan.stages[-1]
            for batch, float_stream, stream in zip(self.batches, floats, packed, strict=True):
                wanted = trace(float_stream, "layer" if is_last else "sum")
                with self._packed(done):
                    got = trace(stream, "input")
                if got.inputs:
                    fit.add(_compare(wanted, got, batch), got.inputs[1:], batch)
                if wanted.output is not None:
                    float_stream.hidden = wanted.output
            self._finish(fit, stage)
            mark_done(stage)

        for stream in () if plan.stages else floats:
            stream.hidden = _run(layer, stream)
        with self._packed(done):
            for stream in packed:
                stream.hidden = _run(layer, stream)

    def _trace(
        self, layer: Module, name: str, writers: list[str], stream: Stream, until: str
    ) -> _Trace:
        """Runs the layer until the module's "input", until its "sum", or to the "layer"'s end."""
        trace, is_writer = _Trace(), name in writers
        residual = _rows(stream.hidden)

        def note_input(_: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            trace.inputs = [_rows(each).clone() for each in inputs_of(args, kwargs)]
            if until == "input" or (until == "sum" and not is_writer):
                trace.residual = residual if is_writer else None
                raise Stop

        def note_sum(writer: str, _: Module, __: Any, output: Tensor) -> None:
            nonlocal residual
            if output.numel() == residual.numel():
                earlier, residual = residual, residual.to(output.device).float() + _rows(output)
                if writer == name:
                    trace.residual, trace.joined = earlier, residual
                    if until == "sum":
                        raise Stop

        with contextlib.ExitStack() as undo, contextlib.suppress(Stop):
            undo.enter_context(before(self.model.get_submodule(name), note_input))
            for writer in writers if is_writer else ():
                module = self.model.get_submodule(writer)
                undo.enter_context(module.register_forward_hook(partial(note_sum, writer)))
            trace.output = _run(layer, stream)
        return trace

    def _fit_on_float_inputs(
        self,
        names: Sequence[str],
        runs: Sequence[Callable[[], object]],
        ready: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`runs` has one for each batch, and they work within `ready`."""

        def note(
            fit: LinearFit | ExpertsFit, batch: Batch, _: Module, args: Any, kwargs: Any
        ) -> None:
            x, *routing = (_rows(each).clone() for each in inputs_of(args, kwargs))
            fit.add(Tokens(x), routing, batch)

        for together in _sharing_a_pass(self.targets[name] for name in names):
            fits = {target: fit_for([target]) for target in together}
            with ready():
                for batch, run in zip(self.batches, runs, strict=True):
                    with contextlib.ExitStack() as undo:
                        for target, fit in fits.items():
                            undo.enter_context(before(target.original, partial(note, fit, batch)))
                        run()
            for target in together:
                self._finish(fits.pop(target), [target.name])

    def _finish(self, fit: LinearFit | ExpertsFit, names: list[str]) -> None:
        if fit.finish():
            self.reached.update(names)
        self.advance(len(names))

    @contextlib.contextmanager
    def _packed(self, names: Iterable[str]) -> Iterator[None]:
        twins = {alias: self.targets[name].packed for name in names for alias in self.aliases[name]}
        with contextlib.ExitStack() as undo:
            substitute(undo, self.model, twins)
            yield


def _run(layer: Module, stream: Stream) -> Any:
    return stream.calls[0].run(layer, stream.hidden)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _compare(wanted: _Trace, got: _Trace, batch: Batch) -> Tokens:
    x = got.inputs[0]
    if not wanted.inputs or wanted.inputs[0].shape != x.shape:  # the two were routed differently
        return Tokens(x, x)
    if wanted.joined is None or wanted.residual is None or got.residual is None:
        return Tokens(x, wanted.inputs[0])
    # What reads the stream normalises it first, so an error matters less where the stream is large.
    importance = wanted.joined.square().mean(1, keepdim=True).rsqrt()
    median = batch.real_rows(importance).median()  # type: ignore[union-attr]
    importance = importance.minimum(_LARGEST_IMPORTANCE * median).nan_to_num(0, 0)
    drift = (wanted.residual.float() - got.residual).to(x.device)
    is_aligned = len(drift) == len(x)
    return Tokens(x, wanted.inputs[0], *((drift, importance) if is_aligned else ()))


def _sharing_a_pass(targets: Iterable[Target]) -> list[list[Target]]:
    passes: list[list[Target]] = []
    room = 0
    for target in targets:
        width = getattr(target.packed, "in_features", None)
        size = (
            width**2 if width is not None else target.packed.hidden_size * _TOKENS_KEPT_BY_EXPERTS
        )
        if size > room or not passes:
            passes.append([])
            room = _ELEMENTS_PER_PASS
        passes[-1].append(target)
        room -= size
    return passes
