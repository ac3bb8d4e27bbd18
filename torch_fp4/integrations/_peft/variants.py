"""DoRA, OLoRA and PiSSA, the variants of LoRA that read the base layer's weight."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import dora
from peft.tuners.lora.layer import LoraLayer, LoraVariant
from torch import Tensor
from torch.nn import Module, Parameter

from torch_fp4._models.expansion import check_at_hand, check_bias_is_plain, float_linear, matrix_of
from torch_fp4._private_names.peft import BufferDict
from torch_fp4.integrations._guards.wrapping import wrap
from torch_fp4.nn._packed import PackedModule

STARTS = {"olora": "OLoRA", "pissa": "PiSSA"}


def install() -> None:
    wrap(dora, "dequantize_module_weight", _weight_for_dora)
    wrap(dora.DoraLinearLayer, "forward", _dora)
    for start in STARTS:
        wrap(LoraLayer, f"{start}_init", _start_from_weight)


@contextmanager
def float_base(layer: Any) -> Iterator[torch.nn.Linear]:
    """For a while, a float32 copy stands where an adapter has its packed layer."""
    while hasattr(layer.base_layer, "base_layer"):
        layer = layer.base_layer
    packed = layer.base_layer
    check_bias_is_plain("the adapter", packed)
    bias = None if packed.bias is None else Parameter(packed.bias.to(torch.float32, copy=True))
    layer._modules["base_layer"] = float_linear(matrix_of(packed), bias)
    try:
        yield layer.base_layer
    finally:
        layer._modules["base_layer"] = packed


def _weight_for_dora(usual: Callable[..., Tensor], module: Module) -> Tensor:
    if not isinstance(module, PackedModule):
        return usual(module)
    check_at_hand("DoRA", "a packed layer", module)
    check_bias_is_plain("DoRA", module)
    return matrix_of(module)


def _dora(forward: Callable[..., Tensor], layer: Any, x: Tensor, **options: Any) -> Tensor:
    """Under dropout PEFT multiplies by the float weight, which autograd would then keep."""
    if isinstance(options["base_layer"], PackedModule) and options.get("base_result") is None:
        options["base_result"] = options["base_layer"](x)
    return forward(layer, x, **options)


def _start_from_weight(start: Callable[..., None], layer: Any, adapter: str, *args: Any) -> None:
    if not isinstance(layer.get_base_layer(), PackedModule):
        return start(layer, adapter, *args)
    check_at_hand("starting an adapter from the weight", "a packed layer", layer.get_base_layer())
    with float_base(layer):
        start(layer, adapter, *args)
    if not hasattr(layer, "start_A"):
        layer.start_A, layer.start_B = BufferDict(persistent=False), BufferDict(persistent=False)
        # PEFT then moves them with their adapter, and deletes them with it.
        layer.other_param_names += ("start_A", "start_B", "lora_variant")
    layer.start_A[adapter] = layer.lora_A[adapter].weight.detach().clone()
    layer.start_B[adapter] = layer.lora_B[adapter].weight.detach().clone()
    layer.lora_variant[adapter] = MinusItsStart()


class MinusItsStart(LoraVariant):
    """OLoRA and PiSSA start as a part of the weight, which they subtract from the base layer.

    A packed layer would have to round what is left. So it stays as it is, and the adapter takes
    its own starting product off its result.
    """

    def supports_lora_conversion(self) -> bool:
        return False

    @staticmethod
    def init(module: Any, adapter_name: str, **_: Any) -> None:
        pass

    @staticmethod
    def forward(module: Any, active_adapter: str, x: Tensor, result: Tensor, **_: Any) -> Tensor:
        name = active_adapter
        now: Tensor = module.lora_B[name](module.lora_A[name](module.lora_dropout[name](x)))
        start_a, start_b = (each[name].to(x) for each in (module.start_A, module.start_B))
        return result + (now - F.linear(F.linear(x, start_a), start_b)) * float(
            module.scaling[name]
        )

    @staticmethod
    def merge_safe(module: Any, active_adapter: str, orig_weight: Tensor) -> Tensor:
        return orig_weight + _update(module, active_adapter).to(orig_weight)

    @staticmethod
    def merge_unsafe(module: Any, active_adapter: str, orig_weight: Tensor) -> None:
        orig_weight.data += _update(module, active_adapter).to(orig_weight)

    @staticmethod
    def unmerge(module: Any, active_adapter: str, orig_weight: Tensor) -> Tensor:
        return orig_weight.data - _update(module, active_adapter).to(orig_weight)


@torch.no_grad()
def _update(module: Any, name: str) -> Tensor:
    now = module.lora_B[name].weight.float() @ module.lora_A[name].weight.float()
    start = module.start_B[name].float() @ module.start_A[name].float()
    update: Tensor = (now - start) * module.scaling[name]
    return update.T if module.fan_in_fan_out else update
