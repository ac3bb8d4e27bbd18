"""`fuse_projections`: one product for q/k/v and one for gate/up, with no change to a model's code.

The model still calls each projection. The first computes the whole product, and the others
collect their columns if they are called with the same tensor, unchanged. Otherwise each
multiplies by its own rows.
"""

from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torch_fp4._models.gated_mlp import gate_in_product, is_silu_mlp
from torch_fp4._models.input_stamp import stamp_of
from torch_fp4._models.selection import has_hooks
from torch_fp4._private_names.torch import DisableTorchFunctionSubclass
from torch_fp4._quantized import Quantized
from torch_fp4.nn._linear import Linear, assemble

_Model = TypeVar("_Model", bound=Module)
_FUSED_NAMES = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}


class _SharedProduct:
    """Not a module, so that the fused layer stands once in the model and in its state dict."""

    def __init__(self, layer: Linear, parts: int) -> None:
        self.layer = layer
        self.parts = parts
        # For each part that has yet to collect its columns: x, its stamp, and the whole product.
        self.waiting: dict[int, tuple[Tensor, object, Tensor]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"waiting": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, waiting={})


class FusedPart(Module):
    """Stands where a projection stood, and gives its columns of the fused product."""

    def __init__(self, product: _SharedProduct, index: int, start: int, original: Linear) -> None:
        super().__init__()
        self._product = product
        self._index = index
        self._start = start
        self._has_bias = original.bias is not None
        self.in_features = original.in_features
        self.out_features = original.out_features

    @property
    def fused(self) -> Linear:
        return self._product.layer

    @property
    def weight(self) -> Tensor:
        """For model code that asks a projection for its device."""
        return self.fused.weight.narrow(0, self._start, self.out_features)

    @property
    def precision(self) -> str:
        """That of the fused layer, so setting it changes the other parts too."""
        return self.fused.precision

    @precision.setter
    def precision(self, precision: str) -> None:
        self.fused.precision = precision

    def unfused(self) -> Linear:
        """The original layer, as views of the fused one."""
        fused, bias = self.fused, None
        if self._has_bias:
            bias = Parameter(fused.bias.narrow(0, self._start, self.out_features), False)
        rows = _row_range(fused._quantized(), self._start, self.out_features)
        return assemble(rows, bias, fused.input_global_scale, fused.quantize_x, fused.precision)

    def forward(self, input: Tensor) -> Tensor:
        product, stamp = self._product, stamp_of(input)
        if self._index == 0 and stamp is not None:
            whole: Tensor = product.layer(input)
            product.waiting = dict.fromkeys(range(1, product.parts), (input, stamp, whole))
            return self._columns(whole)
        waiting = product.waiting.pop(self._index, None)
        # Cross-attention, for one, gives k and v another input than q.
        if waiting and waiting[0] is input and waiting[1] == stamp:
            return self._columns(waiting[2])
        return self._alone(input)

    def _columns(self, whole: Tensor) -> Tensor:
        return whole.narrow(-1, self._start, self.out_features)

    def _alone(self, input: Tensor) -> Tensor:
        layer = self.fused
        # A hook may be what brings the weight in, and torch.fx's proxies have no shapes.
        if has_hooks(layer) or not isinstance(input, Tensor):
            return self._columns(layer(input))

        def rows(tensor: Any) -> Any:
            if tensor is None or not tensor.dim():
                return tensor
            return tensor.narrow(0, self._start, self.out_features)

        with DisableTorchFunctionSubclass():
            own = [rows(each) for each in layer._tensors()]
        return layer._product(input, *own)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if key := next((key for key in state_dict if key.startswith(prefix)), None):
            raise ValueError(
                f"{key} belongs to a layer that has been fused; load the state before "
                "fuse_projections or prepare_for_generation"
            )
        self._product.waiting = {}
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        return f"columns {self._start} to {self._start + self.out_features} of the fused product"


def fuse_projections(model: _Model) -> _Model:
    """Compute q/k/v in one product and gate/up in another, in place, and return the model.

    This is for inference. Packed sibling layers named `q_proj`, `k_proj` and `v_proj` move into a
    new `qkv_proj`, and `gate_proj` and `up_proj` into `gate_up_proj`. Each row keeps its global
    scale, so no weight changes. Siblings that differ in format, in precision or in how they treat x
    stay apart. A plain SiLU MLP then applies its gate within that product.
    """
    for fused_name, names in list(_sibling_groups(model)):
        layers = [layer for name in names if type(layer := model.get_submodule(name)) is Linear]
        if len(layers) < len(names) or not _can_fuse(layers):
            continue
        product, start = _SharedProduct(_stack(layers), len(layers)), 0
        model.set_submodule(fused_name, product.layer)
        for index, (name, layer) in enumerate(zip(names, layers, strict=True)):
            model.set_submodule(name, FusedPart(product, index, start, layer).train(layer.training))
            start += layer.out_features
        owner_name, _, own_name = fused_name.rpartition(".")
        owner, has_halves = model.get_submodule(owner_name), start == 2 * layers[0].out_features
        if own_name == "gate_up_proj" and has_halves and is_silu_mlp(owner):
            gate_in_product(owner)
    return model


def _sibling_groups(model: Module) -> Iterator[tuple[str, list[str]]]:
    """Each group of projections that take the same input: its name when fused, and its members."""
    for parent_name, parent in model.named_modules():
        prefix = f"{parent_name}." if parent_name else ""
        children = dict(parent.named_children())
        for fused_name, names in _FUSED_NAMES.items():
            if all(name in children for name in names) and not hasattr(parent, fused_name):
                yield prefix + fused_name, [prefix + name for name in names]


def _row_range(weight: Quantized, start: int, count: int) -> Quantized:
    def rows(tensor: Tensor) -> Tensor:
        return tensor.narrow(0, start, count) if tensor.dim() else tensor

    global_scale = None if weight.global_scale is None else rows(weight.global_scale)
    return Quantized(rows(weight.codes), rows(weight.scale), global_scale, weight.format)


def _can_fuse(layers: list[Linear]) -> bool:
    def treatment_of_x(layer: Linear) -> tuple[object, ...]:
        scale = layer.input_global_scale
        used_scale = float(scale) if scale is not None and layer.quantize_x else None
        rounding = layer.quantize_x, used_scale, layer.precision
        return layer.format, layer.in_features, layer.weight.device, *rounding

    return len(set(map(treatment_of_x, layers))) == 1 and not any(map(has_hooks, layers))


@torch.no_grad()
def _stack(layers: list[Linear]) -> Linear:
    first = layers[0]
    global_scales = [
        scale.expand(layer.out_features)
        for layer in layers
        if (scale := layer.weight_global_scale) is not None
    ]
    weight = Quantized(
        torch.cat([layer.weight for layer in layers]),
        torch.cat([layer.weight_scale for layer in layers]),
        torch.cat(global_scales) if global_scales else None,
        first.format,
    )
    bias = None
    if present := [layer.bias for layer in layers if layer.bias is not None]:
        biases: list[Tensor] = [
            present[0].new_zeros(layer.out_features) if layer.bias is None else layer.bias
            for layer in layers
        ]
        bias = Parameter(torch.cat(biases), requires_grad=False)
    input_global_scale = first.input_global_scale if first.quantize_x else None
    fused = assemble(weight, bias, input_global_scale, first.quantize_x, first.precision)
    return fused.train(first.training)
