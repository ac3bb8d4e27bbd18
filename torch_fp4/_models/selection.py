"""Decides which layers of a model can be quantised, and why the others cannot."""

import fnmatch
import itertools
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch.nn import Module

from torch_fp4 import _checks
from torch_fp4._formats import FLOAT_DTYPES, Format
from torch_fp4._models.names import outside_adapter
from torch_fp4._models.weight_reads import first_dtypes_read, weights_read
from torch_fp4.nn._experts import Experts
from torch_fp4.nn._float_experts import FloatExperts
from torch_fp4.nn._linear import float_weight, is_conv1d
from torch_fp4.nn._packed import PackedModule

TIED = "its weight is tied to another module's"
_HEAD_NAMES = {"lm_head", "embed_out", "output_layer", "classifier", "score", "qa_outputs"}
# Deeper in a model these also name the last projection of a block.
_TOP_LEVEL_HEAD_NAMES = {"head", "output"}
_ROUTER_NAMES = {"router", "shared_expert_gate"}
# PEFT's two copies of a module that it trains whole.
_TRAINED_COPY_NAMES = {"modules_to_save", "original_module"}


@dataclass
class Selection:
    """Names, not modules, so that each float weight is freed as soon as it is replaced."""

    # A layer's first name, and every name under which the model holds it.
    chosen: dict[str, list[str]] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)


def is_linear(module: Module) -> bool:
    return isinstance(module, torch.nn.Linear) or is_conv1d(module)


def has_own_forward(layer: Module) -> bool:
    """Whether a linear layer may compute more than its product. Falcon's only respells it."""
    plain = is_conv1d(layer) or type(layer).__name__ == "FalconLinear"
    return not plain and type(layer).forward is not torch.nn.Linear.forward


def has_hooks(layer: Module) -> bool:
    # accelerate hooks a layer by setting `forward` on the instance.
    hooks = (layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks)
    return any(hooks) or "forward" in vars(layer)


def holds_float_experts(name: str, module: Module) -> bool:
    if isinstance(module, PackedModule):
        return False
    dims = {parameter.dim() for parameter in module.parameters(recurse=False)}
    kind = type(module).__name__
    # DBRX stacks its experts in the rows of a matrix.
    return (3 in dims and "expert" in f"{name} {kind}".lower()) or (2 in dims and "Expert" in kind)


def why_weight_is_read(model: Module, name: str) -> str | None:
    """Why the model's own code would misread this linear layer if it were packed."""
    layer = model.get_submodule(name)
    for owner, path in _owners(model, name):
        kind: type = type(owner)
        if any(fnmatch.fnmatchcase(path, pattern) for pattern in weights_read(kind)):
            return f"{kind.__name__} reads its weight directly"
        for pattern in first_dtypes_read(kind):
            for inner, rest in ((layer, ""), *_owners(owner, path[1:])):
                is_named = fnmatch.fnmatchcase(path.removesuffix(rest), pattern)
                if is_named and next(inner.parameters(), None) is layer.weight:
                    return f"{kind.__name__} reads the dtype of its weight"
        if "trl" in sys.modules and layer is _output_embeddings(owner):
            return "TRL's trainers read its weight directly"
    return None


def _owners(model: Module, name: str) -> Iterator[tuple[Module, str]]:
    """The modules above this one, the nearest first, each with the ".path" that leads down."""
    parts = name.split(".")
    for depth in reversed(range(len(parts))):
        yield model.get_submodule(".".join(parts[:depth])), "." + ".".join(parts[depth:])


def select(model: Module, format: Format, skip: Sequence[str]) -> Selection:
    names_of: dict[Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names_of.setdefault(module, []).append(name)
    all_names = list(itertools.chain(*names_of.values()))
    for pattern in skip:
        if not any(_matches(name, pattern) for name in all_names):
            raise ValueError(f"skip must name modules of the model, but {pattern!r} matches none")

    selection, reasons = Selection(), _Reasons(model, format, skip)
    for module, names in names_of.items():
        is_experts = isinstance(module, Experts) or holds_float_experts(names[0], module)
        if not is_linear(module) and not is_experts:
            continue
        if reason := next((each for name in names for each in reasons.of(module, name)), None):
            selection.reasons[names[0]] = reason
        else:
            selection.chosen[names[0]] = names
    return selection


class _Reasons:
    """Why a module stays as it is. Only the first is read, so each assumes none before it."""

    def __init__(self, model: Module, format: Format, skip: Sequence[str]) -> None:
        self._model, self._format, self._skip = model, format, skip
        self._heads = set(map(_output_embeddings, model.modules()))
        self._holders = Counter(
            id(each) for module in model.modules() for each in module.parameters(recurse=False)
        )

    def of(self, module: Module, name: str) -> Iterator[str]:
        if isinstance(module, PackedModule | Experts):
            yield "already packed"
        if any(_matches(name, pattern) for pattern in self._skip):
            yield "named in skip"
        yield from self._of_linear(module, name) if is_linear(module) else self._of_experts(module)
        if _is_kept_in_float32(self._model, name):
            yield "the model lists it in _keep_in_fp32_modules"

    def _of_linear(self, layer: Module, name: str) -> Iterator[str]:
        place = outside_adapter(name)
        parent_name, _, own_name = place.rpartition(".")
        parent, outer = map(self._model.get_submodule, (parent_name, place))
        if _is_router(parent, layer, place):
            yield "a router"
        if outer in self._heads or own_name in _HEAD_NAMES or place in _TOP_LEVEL_HEAD_NAMES:
            yield "the output head"
        if "lora_" in name or not _TRAINED_COPY_NAMES.isdisjoint(name.split(".")):
            yield "part of an adapter"
        if has_own_forward(layer):
            yield f"{type(layer).__name__} has its own forward"
        yield from self._hooks_and_ties(layer, [layer.weight])
        for each in dict.fromkeys((name, place)):
            if reason := why_weight_is_read(self._model, each):
                yield reason
        yield from _weight_reasons(float_weight(layer), self._format)

    def _of_experts(self, module: Module) -> Iterator[str]:
        yield from self._hooks_and_ties(module, module.parameters())
        try:
            weights = FloatExperts.of(module).weights
        except ValueError as error:
            yield str(error)
        else:
            for weight in weights.values():
                yield from _weight_reasons(weight, self._format)

    def _hooks_and_ties(self, module: Module, weights: Iterable[object]) -> Iterator[str]:
        if has_hooks(module):
            yield "it has hooks"
        if any(self._holders[id(weight)] > 1 for weight in weights):
            yield TIED


def _weight_reasons(weight: torch.Tensor, format: Format) -> Iterator[str]:
    if weight.dtype not in FLOAT_DTYPES:
        yield f"its weight is {_checks.dtype_name(weight.dtype)}"
    if weight.shape[-1] % format.block_size:
        yield f"in_features is not a multiple of {format.block_size}"


def _matches(name: str, pattern: str) -> bool:
    """Whether the pattern matches a run of whole components of the dotted name."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _output_embeddings(module: Module) -> Module | None:
    get = getattr(type(module), "get_output_embeddings", None)
    return get(module) if get else None


def _is_kept_in_float32(model: Module, name: str) -> bool:
    """transformers and diffusers list the modules, or the weights, that need the precision."""
    return any(
        _matches(f"{path[1:]}.weight", pattern)
        for owner, path in _owners(model, name)
        for listing in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
        for pattern in getattr(owner, listing, None) or ()
    )


def _is_router(parent: Module, layer: Module, name: str) -> bool:
    components = name.split(".")
    if components[-1] != "gate":
        return not _ROUTER_NAMES.isdisjoint(components)
    # The gate of a gated MLP has a twin, the up projection.
    children = (getattr(child, "base_layer", child) for child in parent.children())
    siblings = (child for child in children if child is not layer and is_linear(child))
    return all(sibling.weight.shape != layer.weight.shape for sibling in siblings)
