"""Runs a model's stack of layers one layer at a time, on the arguments that the model gives it.

No architecture is known by name. A trial run shows whether a replay gives the model's own results,
in which order a layer calls its modules, and which of them add to the residual stream.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from torch_fp4._models.calibration.batches import Batch
from torch_fp4._models.calibration.borrowing import bring, replaced, running_on, stacks_of
from torch_fp4._models.calibration.fitting import inputs_of
from torch_fp4._models.selection import holds_float_experts, is_linear

_HIDDEN = "hidden_states"
# Sums whose order varies, as in some experts' code on a GPU, keep a replay from being exact.
_REPLAY_TOLERANCE = 1e-2
_COEFFICIENT_TOLERANCE = 0.05


class Stop(Exception):
    """Raised by a hook that has seen what it needs."""


class Call(NamedTuple):
    """A layer's arguments but for the hidden state, which comes first or by name."""

    args: tuple[Any, ...] | None  # None if the hidden state comes by name
    kwargs: dict[str, Any]

    def run(self, layer: Module, hidden: Tensor) -> Any:
        hidden = hidden.clone()  # a layer may add to it in place
        if self.args is None:
            return _hidden_in(layer(**{_HIDDEN: hidden}, **self.kwargs))
        return _hidden_in(layer(hidden, *self.args, **self.kwargs))


@dataclass
class Stream:
    """One batch on its way through the stack."""

    hidden: Tensor
    calls: list[Call]


class Plan(NamedTuple):
    """Modules of one layer, by their names in the model."""

    stages: list[list[str]]  # in the order of their calls; those of a stage share an input
    others: list[str]  # those that do not see each token once, such as a list of experts
    writers: list[str]  # those whose output is added straight to the residual stream


@dataclass(frozen=True)
class Stack:
    layers: list[Module]
    output_lengths: list[int | None]  # of the tuples that they return
    plans: list[Plan]

    @classmethod
    def find(
        cls,
        model: Module,
        chosen: Collection[str],
        batches: Sequence[Batch],
        device: torch.device | None,
    ) -> "Stack | None":
        """The list of layers that has most of the chosen modules, if it can be replayed.

        Other arguments, such as an image, may take another path through the model. So the first
        batch with each set of arguments is tried.
        """
        kinds: dict[frozenset[str], Batch] = {}
        for batch in batches:
            given = frozenset(key for key, each in batch.kwargs.items() if each is not None)
            kinds.setdefault(given, batch)
        stacks = [cls._tried(model, chosen, batch, device) for batch in kinds.values()]
        return stacks[0] if all(stacks) else None

    @classmethod
    def _tried(
        cls, model: Module, chosen: Collection[str], batch: Batch, device: torch.device | None
    ) -> "Stack | None":
        names = {module: name for name, module in model.named_modules()}
        layers = max(
            map(list, stacks_of(model)),
            key=lambda stack: sum(names[each] in chosen for one in stack for each in one.modules()),
            default=[],
        )
        outputs = _outputs(model, layers, batch, device)
        if not layers or [layer for layer, _, _ in outputs] != layers:
            return None
        stack = cls(layers, [length for _, _, length in outputs], [])
        try:
            stream = stack.record(model, [batch], device)[0]
            for (layer, expected, _), call in zip(outputs, stream.calls, strict=True):
                with contextlib.ExitStack() as undo:
                    bring(undo, layer.modules(), device)
                    actual, plan = _plan(layer, call, stream.hidden, names, chosen)
                errors = (actual.float() - expected).norm(dim=-1) / expected.float().norm(dim=-1)
                if errors.nan_to_num(0).mean() > _REPLAY_TOLERANCE:
                    return None
                stack.plans.append(plan)
                stream.hidden = expected
        except torch.OutOfMemoryError:
            raise
        except Exception:  # the model itself has run, so its layers need more than a replay gives
            return None
        return stack

    def record(
        self, model: Module, batches: Sequence[Batch], device: torch.device | None
    ) -> list[Stream]:
        """Runs the model up to its last layer, with layers that only note their arguments."""
        streams: list[Stream] = []

        def note(index: int, _: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            kwargs = dict(kwargs)
            hidden = args[0] if args else kwargs.pop(_HIDDEN)
            if index == 0:
                streams.append(Stream(hidden, []))
            streams[-1].calls.append(Call(args[1:] if args else None, kwargs))
            if index == len(self.layers) - 1:
                raise Stop

        with running_on(model, device, idle=self.layers), contextlib.ExitStack() as undo:
            for index, layer in enumerate(self.layers):
                passing = partial(_pass_on, self.output_lengths[index])
                undo.enter_context(replaced(vars(layer), "forward", passing))
                undo.enter_context(before(layer, partial(note, index)))
            for batch in batches:
                with contextlib.suppress(Stop):
                    batch.run(model)
        return streams


def before(module: Module, hook: Callable[..., None]) -> Any:
    return module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)


def _hidden_in(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) else output


def _pass_on(length: int | None, /, *args: Any, **kwargs: Any) -> Any:
    hidden = args[0] if args else kwargs[_HIDDEN]
    return hidden if length is None else (hidden, *[None] * (length - 1))


def _outputs(
    model: Module, layers: list[Module], batch: Batch, device: torch.device | None
) -> list[tuple[Module, Tensor, int | None]]:
    """Each call of a layer in a run of the whole model, its hidden state and its tuple's length."""
    outputs = []

    def note(layer: Module, _: Any, output: Any) -> None:
        if isinstance(hidden := _hidden_in(output), Tensor):
            outputs.append((layer, hidden.clone(), None if hidden is output else len(output)))

    with running_on(model, device), contextlib.ExitStack() as undo:
        for layer in dict.fromkeys(layers):
            undo.enter_context(layer.register_forward_hook(note))
        batch.run(model)
    return outputs


def _plan(
    layer: Module, call: Call, hidden: Tensor, names: dict[Module, str], chosen: Collection[str]
) -> tuple[Tensor, Plan]:
    """Also returns the layer's output."""
    inputs: dict[Module, list[Tensor]] = {}
    outputs: dict[str, Tensor] = {}

    def note(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        inputs.setdefault(module, []).append(inputs_of(args, kwargs)[0])
        is_like_hidden = isinstance(output, Tensor) and output.numel() == hidden.numel()
        if is_like_hidden and output.shape[-1] == hidden.shape[-1]:
            outputs[names[module]] = output.clone()

    with contextlib.ExitStack() as undo:
        for module in layer.modules():
            if is_linear(module) or holds_float_experts(names[module], module):
                undo.enter_context(module.register_forward_hook(note, with_kwargs=True))
        result = call.run(layer, hidden)

    writers = _writers(hidden, result, outputs)
    tokens = math.prod(hidden.shape[:-1][:2])
    stages: dict[object, list[str]] = {}
    for module, (x, *again) in inputs.items():
        name, sees_each_token = names[module], math.prod(x.shape[:-1]) == tokens
        if name in chosen and not again and (sees_each_token or not is_linear(module)):
            may_share = is_linear(module) and name not in writers
            stages.setdefault(id(x) if may_share else name, []).append(name)
    staged = {name for stage in stages.values() for name in stage}
    own = [names[module] for module in layer.modules() if names[module] in chosen]
    return result, Plan(
        list(stages.values()), [each for each in own if each not in staged], writers
    )


def _writers(hidden: Tensor, result: Tensor, outputs: dict[str, Tensor]) -> list[str]:
    """Those whose coefficient is 1 when the layer's change is regressed on the outputs."""
    if not outputs or result.shape != hidden.shape:
        return []
    result = result.float()
    sizes = result.norm(dim=-1, keepdim=True)  # or a few outlying tokens would decide
    terms = [*outputs.values(), result - hidden.to(result.device)]
    rows = torch.stack([(each.reshape_as(result) / sizes).flatten() for each in terms]).double()
    products = (rows[:-1] @ rows.T).nan_to_num(0, 0, 0).cpu()
    coefficients = torch.linalg.pinv(products[:, :-1]) @ products[:, -1]
    is_one = (coefficients - 1).abs() < _COEFFICIENT_TOLERANCE
    return [name for name, is_writer in zip(outputs, is_one.tolist(), strict=True) if is_writer]
