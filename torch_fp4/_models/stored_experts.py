"""Gathers a checkpoint's packed experts into `nn.Experts`.

Each matrix is read straight into its place, so no second copy of a stack is held, and a rank that
has some of the experts reads no others.
"""

from dataclasses import dataclass, field

import torch
from torch.nn import Module

from torch_fp4._checkpoints.checkpoint import Checkpoint
from torch_fp4._checkpoints.experts import NUMBERED_PARTS, ONE_EXPERTS_LAYER, PARTS, STACKS
from torch_fp4._checkpoints.folder import CONFIG
from torch_fp4._checkpoints.layers import PackedLayer, PackedStack
from torch_fp4._checkpoints.stored import Stored
from torch_fp4.nn._experts import Experts, Projection, empty_like
from torch_fp4.nn._float_experts import FloatExperts
from torch_fp4.nn._packed import Device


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

    @property
    def tensors(self) -> list[Stored]:
        weights = (each for packed in self.packed.values() for each in packed.tensors)
        return [*weights, *self.biases.values()]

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
    def fill(self, experts: Experts, device: Device) -> None:
        experts.to_empty(device=device)
        held = experts._held()
        for name, (projection, (expert, rows)) in self._places(experts).items():
            bias = projection.operands().bias
            if isinstance(expert, slice):
                _copy_stack(self.stacks[name], held, projection)
                if bias is not None:
                    bias.copy_(self.biases[name].read()[held.start : held.stop])
            elif expert in held:
                where = (expert - held.start, rows)
                projection.store(where, self.layers[name].read())
                if bias is not None:
                    bias[where].copy_(self.biases[name].read())

    def _places(self, experts: Experts) -> dict[str, tuple[Projection, tuple[int | slice, slice]]]:
        """Each layer or stack that there must be, and the experts and rows that it fills."""
        if self.stacks:
            return {
                f"{self.stored_name}.{stack}": (getattr(experts, name), (slice(None),) * 2)
                for name, stack in STACKS.items()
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


def gather_experts(checkpoint: Checkpoint) -> list[StoredExperts]:
    """Only a model can tell whether numbered layers are experts, or just a list of layers."""
    found: dict[str, StoredExperts] = {}
    for name, layer in checkpoint.layers.items():
        if isinstance(layer, PackedStack):
            owner = name.rpartition(".")[0]
            found.setdefault(owner, StoredExperts(owner)).stacks[name] = layer
        elif isinstance(layer, PackedLayer) and (match := ONE_EXPERTS_LAYER.fullmatch(name)):
            owner = match["owner"]
            found.setdefault(owner, StoredExperts(owner)).layers[name] = layer
        else:
            continue
        if bias := checkpoint.plain.get(_bias_name(name, layer)):
            found[owner].biases[name] = bias
    return list(found.values())
