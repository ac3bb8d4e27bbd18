"""Gathers a checkpoint's packed experts into `nn.Experts`, or else into `UnfusedExperts`.

Each matrix is read straight into its place, so no second copy of a stack is held, and a rank that
has some of the experts reads no others.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module

from torch_fp4._checkpoints.checkpoint import Checkpoint
from torch_fp4._checkpoints.experts import NUMBERED_PARTS, ONE_EXPERTS_LAYER, PARTS, STACKS
from torch_fp4._checkpoints.folder import CONFIG
from torch_fp4._checkpoints.fp8 import Fp8Layer, Fp8Stack
from torch_fp4._checkpoints.layers import PackedLayer, PackedStack
from torch_fp4._checkpoints.stored import Stored
from torch_fp4._formats import FORMATS
from torch_fp4.nn._experts import Experts, Projection, empty_like
from torch_fp4.nn._float_experts import FloatExperts
from torch_fp4.nn._packed import Device
from torch_fp4.nn._unfused_experts import EveryTokenUnfusedExperts, UnfusedExperts, parts_of

_Stack = PackedStack | Fp8Stack
_Weight = PackedLayer | Fp8Layer | _Stack


@dataclass
class StoredExperts:
    """The tensors of one experts module: a layer for each matrix of each expert, or stacks."""

    stored_name: str
    layers: dict[str, PackedLayer | Fp8Layer] = field(default_factory=dict)
    stacks: dict[str, _Stack] = field(default_factory=dict)
    biases: dict[str, Stored] = field(default_factory=dict)  # by the name of the layer or stack

    @property
    def packed(self) -> dict[str, _Weight]:
        return {**self.stacks, **self.layers}

    @property
    def first(self) -> _Weight:
        return next(iter(self.packed.values()))

    @property
    def tensors(self) -> list[Stored]:
        weights = (each for packed in self.packed.values() for each in packed.tensors)
        return [*weights, *self.biases.values()]

    def empty_module(self, original: Module, is_rotated: bool = False) -> Experts:
        """The module on the meta device. Refuses tensors that do not fill it exactly."""
        try:
            experts = self._empty_like(FloatExperts.of(original), is_rotated)
        except ValueError as error:
            raise ValueError(f"{self.first.codes} cannot stay packed: {error}") from None
        unused = self.packed
        for name, (projection, where) in self._places(experts).items():
            if name not in unused:
                raise ValueError(f"{self.first.codes} is packed, but {name} is missing or is not")
            *rows, row_bytes = projection.weight[where].shape
            columns = 2 * row_bytes if isinstance(projection, Projection) else row_bytes
            self._check(name, unused.pop(name), (*rows, columns), projection)
        for packed in unused.values():
            raise ValueError(f"{packed.codes} has no place in the experts that {CONFIG} describes")
        return experts.eval()

    @torch.no_grad()
    def fill(self, experts: Experts, device: Device) -> None:
        experts.to_empty(device=device)
        held = experts._held()
        for name, (projection, (expert, rows)) in self._places(experts).items():
            bias = projection.operands().bias if type(projection) is Projection else projection.bias
            if isinstance(expert, slice):
                _copy_stack(self.stacks[name], held, projection)
                if bias is not None:
                    bias.copy_(self.biases[name].read()[held.start : held.stop])
            elif expert in held:
                where = (expert - held.start, rows)
                _copy_layer(self.layers[name], projection, where)
                if bias is not None:
                    bias[where].copy_(self.biases[name].read())

    def names_by_part(self, experts: Experts) -> dict[str, list[str]]:
        """For "gate", "up" and "down", the layer that each expert must have."""
        count = experts.num_experts
        return {
            part: [self._name(each, part) for each in range(count)] for part in experts._parts()
        }

    def _name(self, expert: int, part: str) -> str:
        is_numbered = next(iter(self.layers)).endswith(tuple(NUMBERED_PARTS.values()))
        return f"{self.stored_name}.{expert}.{(NUMBERED_PARTS if is_numbered else PARTS)[part]}"

    def _empty_like(self, source: FloatExperts, is_rotated: bool) -> Experts:
        """The first expert says how each of the matrices is stored."""
        if self.stacks:
            firsts = {part: f"{self.stored_name}.{stack}" for part, stack in STACKS.items()}
        else:
            firsts = {part: self._name(0, part) for part in parts_of(source.form.is_gated)}
        packed = self.packed
        formats = {part: packed.get(name, self.first).scheme for part, name in firsts.items()}
        scaled = {name for name, each in self.layers.items() if _pre_quant_scale(each)}
        is_one_fp4 = len(set(formats.values())) == 1 and formats["down"] in FORMATS
        if is_one_fp4 and not scaled and not is_rotated:
            return empty_like(source, formats["down"], "meta")
        kind = EveryTokenUnfusedExperts if source.form.takes_every_token else UnfusedExperts
        experts = kind(source, formats)
        for part, names in self.names_by_part(experts).items() if scaled else ():
            if scaled.intersection(names):
                width = experts.intermediate_size if part == "down" else experts.hidden_size
                factors = torch.empty(len(names), width, dtype=torch.float32, device="meta")
                experts._parts()[part][0].register_buffer("pre_quant_scale", factors)
        return experts

    def _places(self, experts: Experts) -> dict[str, tuple[Any, tuple[int | slice, slice]]]:
        """Each layer or stack that there must be, and the experts and rows that it fills."""
        if self.stacks:
            return {
                f"{self.stored_name}.{stack}": (getattr(experts, name), (slice(None),) * 2)
                for name, stack in STACKS.items()
            }
        return {
            self._name(expert, part): (projection, (expert, rows))
            for part, (projection, rows) in experts._parts().items()
            for expert in range(experts.num_experts)
        }

    def _check(self, name: str, packed: _Weight, shape: tuple[int, ...], to: Projection) -> None:
        if packed.scheme != to.format:
            raise ValueError(
                f"{packed.codes} is {packed.scheme} and the first expert has {to.format}, "
                "but a layer's experts must have one format"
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


def _pre_quant_scale(layer: PackedLayer | Fp8Layer) -> Stored | None:
    return layer.pre_quant_scale if isinstance(layer, PackedLayer) else None


def _copy_layer(layer: PackedLayer | Fp8Layer, to: Any, where: tuple[int, slice]) -> None:
    to.store(where, layer.read())
    # An expert that calibration never reached has none.
    if isinstance(layer, PackedLayer) and hasattr(to, "pre_quant_scale"):
        factors = layer.read_pre_quant_scale()
        to.pre_quant_scale[where[0]] = 1 if factors is None else factors


def _copy_stack(stack: _Stack, held: range, to: Any) -> None:
    """A function, so that no view keeps this stack in memory while the next one is read."""
    for index, weight in enumerate(stack.read(held)):
        to.store((index,), weight)


def _bias_name(name: str, packed: _Weight) -> str:
    return f"{name}_bias" if isinstance(packed, _Stack) else f"{name}.bias"


def gather_experts(checkpoint: Checkpoint) -> list[StoredExperts]:
    """Only a model can tell whether numbered layers are experts, or just a list of layers."""
    found: dict[str, StoredExperts] = {}
    for name, layer in checkpoint.layers.items():
        if isinstance(layer, _Stack):
            owner = name.rpartition(".")[0]
            found.setdefault(owner, StoredExperts(owner)).stacks[name] = layer
        elif isinstance(layer, PackedLayer | Fp8Layer) and (
            match := ONE_EXPERTS_LAYER.fullmatch(name)
        ):
            owner = match["owner"]
            found.setdefault(owner, StoredExperts(owner)).layers[name] = layer
        else:
            continue
        if bias := checkpoint.plain.get(_bias_name(name, layer)):
            found[owner].biases[name] = bias
    return list(found.values())
