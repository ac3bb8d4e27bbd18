"""Layers that rotate blocks of their input or output at run time, as SpinQuant and QuIP do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_fp4 import _checks
from torch_fp4._checkpoints.transforms import SIDES, Transform
from torch_fp4.nn._exact_matmul import matmul
from torch_fp4.nn._fp8_linear import Fp8Linear
from torch_fp4.nn._linear import Linear


class Rotation(Module):
    """Multiplies each block of x by one matrix, in float32. Many layers may share the module."""

    weight: Tensor

    def __init__(self, transform: Transform, weight: Tensor) -> None:
        super().__init__()
        self.transform = transform
        self.register_buffer("weight", weight)

    def forward(self, x: Tensor) -> Tensor:
        _checks.check_float("input", x.dtype)
        # Under offloading, a layer's own tensors come to the device and these do not.
        matrix, size = self.weight.to(x.device), len(self.weight)
        if not x.dim() or x.shape[-1] % size:
            raise ValueError(f"input must end in whole blocks of {size}, got {list(x.shape)}")
        blocks: Tensor = x.float().unflatten(-1, (x.shape[-1] // size, size))
        if self.transform.is_hadamard:
            matrix = matrix.T if self.transform.is_inverse else matrix
            is_narrow = x.dtype == torch.bfloat16 and not self.transform.is_trained
            blocks = matmul(blocks, matrix, are_bfloat16_values=is_narrow) * size**-0.5
        else:
            blocks = matmul(blocks, matrix)
        return blocks.flatten(-2).to(x.dtype)

    def folded_into(self, weight: Tensor) -> Tensor:
        """The float32 [out, in] weight that computes alone what `weight` does with this."""
        return self._times(weight, self._block(weight.device))

    def taken_out_of(self, weight: Tensor) -> Tensor:
        """The inverse of `folded_into`."""
        block = self._block(weight.device)
        is_orthogonal = self.transform.is_hadamard and not self.transform.is_trained
        return self._times(weight, block.T if is_orthogonal else block.inverse())

    def _block(self, device: torch.device) -> Tensor:
        """What `forward` multiplies by, in all."""
        matrix = self.weight.to(device)
        if not self.transform.is_hadamard:
            return matrix
        return torch.mul(matrix.T if self.transform.is_inverse else matrix, len(matrix) ** -0.5)

    def _times(self, weight: Tensor, block: Tensor) -> Tensor:
        if self.transform.side == "output":
            columns = weight.T.float().unflatten(1, (-1, len(block)))
            return matmul(columns, block).flatten(1).T.contiguous()
        return matmul(weight.float().unflatten(1, (-1, len(block))), block.T).flatten(1)

    def extra_repr(self) -> str:
        return f"{self.transform.kind}, size={len(self.weight)}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def keeping_dtype(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        return super()._apply(keeping_dtype, recurse)


def rotations_of(layer: Module) -> list[Rotation]:
    return [each for each in layer.children() if isinstance(each, Rotation)]


class Rotating(Module):
    """A mixin, for a layer that may have an `input_rotation` and an `output_rotation`."""

    def forward(self, input: Tensor, *more: Tensor) -> Tensor:
        before, after = (self._modules.get(f"{side}_rotation") for side in SIDES)
        y: Tensor = super().forward(input if before is None else before(input), *more)
        return y if after is None else after(y)

    def add_rotation(self, rotation: Rotation) -> None:
        self.add_module(f"{rotation.transform.side}_rotation", rotation)


class RotatedLinear(Rotating, Linear):
    """A type of its own, so that what takes the tensors of a plain `Linear` passes over it."""


class RotatedFp8Linear(Rotating, Fp8Linear):
    pass
