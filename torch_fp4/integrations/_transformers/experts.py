"""Gathers a checkpoint's packed experts into `nn.Experts`.

They bypass transformers' loader, which would hold a second copy while it stacked them. They are
read last, straight into place, so a rank that holds some of them reads no others.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch.nn import Module
from transformers import PreTrainedModel

from torch_fp4._checkpoints.folder import CONFIG
from torch_fp4._checkpoints.layers import Contents, PackedLayer
from torch_fp4._checkpoints.shards import Stored
from torch_fp4._checkpoints.stacks import PackedStack
from torch_fp4._models.selection import holds_float_experts
from torch_fp4._quantized import Quantized
from torch_fp4.integrations._transformers.renaming import NUMBERED_PARTS, PARTS, Renaming
from torch_fp4.nn._experts import Experts, Projection, empty_like
from torch_fp4.nn._float_experts import FloatExperts

_ONE_EXPERTS_LAYER = re.compile(r"(?P<owner>.+)\.\d+\.\w+")


@dataclass
class StoredExperts:
    """The tensors of one experts module: a layer for each matrix of each expert, or stacks."""

    stored_name: str
    layers: dict[str, PackedLayer] = field(default_factory=dict)
    stacks: dict[str, PackedStack] = field(default_factory=dict)
    biases: dict[str, Stored] = field(default_factory=dict)  # by the name of the layer or stack

    @property
    def packed(self) -> dict[str, PackedLayer | PackedStack]:
        return {**self.stacks, **self.layers}

    @property
    def first(self) -> PackedLayer | PackedStack:
        return next(iter(self.packed.values()))

    def empty_module(self, original: Module) -> Experts:
        """The module on the meta device. Refuses tensors that do not fill it exactly."""
        try:
            experts = empty_like(FloatExperts.of(original), self.first.format.name, "meta")
        except ValueError as error:
            raise ValueError(f"{self.first.codes} cannot stay packed: {error}") from None
        unused = self.packed
        for name, (projection, where) in self._places(experts).items():
            if name not in unused:
                raise ValueError(f"{self.first.codes} is packed, but {name} is missing or is not")
            *rows, row_bytes = projection.weight[where].shape
            self._check(name, unused.pop(name), (*rows, 2 * row_bytes), projection)
        for packed in unused.values():
            raise ValueError(f"{packed.codes} has no place in the experts that {CONFIG} describes")
        return experts.eval()

    @torch.no_grad()
    def fill(self, experts: Experts, device: torch.device) -> None:
        experts.to_empty(device=device)
        held = experts._held()
        for name, (projection, (expert, rows)) in self._places(experts).items():
            bias = projection.operands().bias
            if isinstance(expert, slice):
                _copy_stack(self.stacks[name], held, projection)
                if bias is not None:
                    bias.copy_(self.biases[name].read()[held.start : held.stop])
            elif expert in held:
                where, state = (expert - held.start, rows), self.layers[name].read()
                tensors = state["weight"], state["weight_scale"], state.get("weight_global_scale")
                projection.store(where, Quantized(*tensors, experts.format))
                if bias is not None:
                    bias[where].copy_(self.biases[name].read())

    def _places(self, experts: Experts) -> dict[str, tuple[Projection, tuple[int | slice, slice]]]:
        """Each layer or stack that there must be, and the experts and rows that it fills."""
        if self.stacks:
            return {
                f"{self.stored_name}.{name}_proj": (getattr(experts, name), (slice(None),) * 2)
                for name in ("gate_up", "down")
            }
        is_numbered = next(iter(self.layers)).endswith(tuple(NUMBERED_PARTS.values()))
        names = NUMBERED_PARTS if is_numbered else PARTS
        return {
            f"{self.stored_name}.{expert}.{names[part]}": (projection, (expert, rows))
            for part, (projection, rows) in experts._parts().items()
            for expert in range(experts.num_experts)
        }

    def _check(
        self, name: str, packed: PackedLayer | PackedStack, shape: tuple[int, ...], to: Projection
    ) -> None:
        if packed.format.name != to.format:
            raise ValueError(
                f"{packed.codes} is {packed.format.name} and {self.first.codes.name} is "
                f"{to.format}, but a layer's experts must have one format"
            )
        if packed.shape != shape:
            raise ValueError(
                f"{packed.codes} holds a weight of shape {list(packed.shape)}, "
                f"where {CONFIG} implies {list(shape)}"
            )
        bias = self.biases.get(name)
        if bias is None and to.bias is not None:
            raise ValueError(f"{packed.codes} lacks its bias {_bias_name(name, packed)}")
        if bias is not None and to.bias is None:
            raise ValueError(f"{bias} has no place in the experts that {CONFIG} describes")
        if bias is not None and bias.shape != shape[:-1]:
            raise ValueError(
                f"{bias} has shape {list(bias.shape)}, where {CONFIG} implies {list(shape[:-1])}"
            )


def _copy_stack(stack: PackedStack, held: range, to: Projection) -> None:
    """A function, so that no view keeps this stack in memory while the next one is read."""
    for index, weight in enumerate(stack.read(held)):
        to.store((index,), weight)


def _bias_name(name: str, packed: PackedLayer | PackedStack) -> str:
    return f"{name}_bias" if isinstance(packed, PackedStack) else f"{name}.bias"


def take_experts(
    model: PreTrainedModel,
    contents: Contents,
    stacks: Mapping[str, PackedStack],
    renaming: Renaming,
) -> dict[str, StoredExperts]:
    """Moves the experts' tensors out of `contents`, and returns them by their module's name."""
    stored: dict[str, StoredExperts] = {}
    for name, stack in stacks.items():
        owner = name.rpartition(".")[0]
        stored.setdefault(owner, StoredExperts(owner)).stacks[name] = stack
    for name, layer in contents.packed.items():
        if match := _ONE_EXPERTS_LAYER.fullmatch(name):
            stored.setdefault(match["owner"], StoredExperts(match["owner"])).layers[name] = layer

    floats = {name for name, module in model.named_modules() if holds_float_experts(name, module)}
    taken: dict[str, StoredExperts] = {}
    for owner, experts in stored.items():
        module_name = renaming.owner_in_model(f"{owner}.down_proj")
        if module_name not in floats and not experts.stacks:
            continue  # a list of ordinary layers
        if module_name not in floats or module_name in taken:
            raise ValueError(
                f"{experts.first.codes} has no place in the {type(model).__name__} that {CONFIG} "
                "describes"
            )
        if any(name.startswith(f"{module_name}.") for name in _tied_weights(model)):
            raise ValueError(f"{experts.first.codes} is packed, but {CONFIG} ties it to another")
        for name, packed in experts.packed.items():
            contents.packed.pop(name, None)
            if bias := contents.plain.pop(_bias_name(name, packed), None):
                experts.biases[name] = bias
        taken[module_name] = experts
    return taken


def _tied_weights(model: PreTrainedModel) -> list[str]:
    return [*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()]
