"""The float weights that packed modules stand for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torch_fp4._quantized import Quantized
from torch_fp4.nn._bytes import plain
from torch_fp4.nn._experts import Projection
from torch_fp4.nn._fp8_linear import Fp8Linear
from torch_fp4.nn._fp8_projection import Fp8Projection
from torch_fp4.nn._linear import Linear
from torch_fp4.nn._rotation import RotatedFp8Linear, RotatedLinear, rotations_of
from torch_fp4.nn._scaled_linear import ScaledLinear

# By exact type, as a subclass may do more to its input than its parent knows.
_MATRICES: dict[type, Callable[[Any], Tensor]] = {
    Linear: lambda layer: layer._quantized().dequantize(),
    ScaledLinear: lambda layer: layer._quantized().dequantize().mul_(layer.pre_quant_scale),
    Fp8Linear: lambda layer: layer.fp8_weight().dequantize(),
    RotatedLinear: lambda layer: _rotated(layer, layer._quantized().dequantize()),
    RotatedFp8Linear: lambda layer: _rotated(layer, layer.fp8_weight().dequantize()),
}


def check_at_hand(action: str, name: str, module: Module) -> None:
    """Refuses a packed module whose whole weight this process cannot read and replace."""
    for part in module.modules():
        tensors = list(part.parameters(recurse=False))
        if any(hasattr(each, "device_mesh") for each in tensors):
            raise ValueError(f"{action} needs the whole of {name}, which is split across ranks")
        is_offloaded = getattr(getattr(part, "_hf_hook", None), "offload", False)
        if is_offloaded or any(each.is_meta for each in tensors):
            raise ValueError(
                f"{action} needs the weight of {name}, which is offloaded or on the meta device; "
                "load the model with no offloading"
            )


def check_known(action: str, name: str, layer: Module) -> None:
    if type(layer) not in _MATRICES:
        raise ValueError(f"{action} does not know what {name}, a {type(layer).__name__}, computes")


def matrix_of(layer: Module) -> Tensor:
    """float32 [out, in], with whatever the layer does to its input folded in."""
    check_known("dequantising", "the layer", layer)
    return _MATRICES[type(layer)](layer)


def bias_of(layer: Module) -> Tensor | None:
    """The bias that goes with `matrix_of`, or with `matrix_of_expert`."""
    bias, rotation = layer._parameters["bias"], layer._modules.get("output_rotation")
    return bias if bias is None or rotation is None else rotation(bias.float())


def check_bias_is_plain(action: str, layer: Module) -> None:
    """For code that takes `layer.bias` for the one that goes with `matrix_of`."""
    if bias_of(layer) is not layer.bias:
        raise ValueError(
            f"{action} cannot take a layer that rotates its output and has a bias; "
            "call dequantize_model first"
        )


def matrix_of_expert(projection: Any, expert: int) -> Tensor:
    """As `matrix_of`, for one expert of a projection."""
    if isinstance(projection, Fp8Projection):
        return _rotated(projection, projection.fp8_weight(expert).dequantize())
    matrix = stored_expert(projection, expert).dequantize()
    if hasattr(projection, "pre_quant_scale"):
        matrix *= projection.pre_quant_scale[expert]
    return _rotated(projection, matrix)


def _rotated(layer: Module, matrix: Tensor) -> Tensor:
    for rotation in rotations_of(layer):
        matrix = rotation.folded_into(matrix)
    return matrix


def stored_expert(projection: Projection, expert: int) -> Quantized:
    """One expert's matrix, as views of the stack."""
    codes, scale, global_scale, _ = projection.operands()
    global_scale = None if global_scale is None else global_scale[expert]
    return Quantized(plain(codes)[expert], plain(scale)[expert], global_scale, projection.format)


def float_linear(matrix: Tensor, bias: Tensor | None) -> torch.nn.Linear:
    """A layer that holds these very tensors, even while a loader sends new ones to `meta`."""
    out_features, in_features = matrix.shape
    layer = torch.nn.Linear(in_features, out_features, bias=False, device="meta")
    parameters: dict[str, Any] = layer._parameters
    parameters.update(weight=Parameter(matrix, requires_grad=False), bias=bias)
    return layer
