"""LoRA on packed experts, through PEFT's own `ParamWrapper`, so that its files are the usual ones.

That wrapper adds the update to a float parameter for the length of each call. On packed experts it
is shown an empty parameter of the right shape, and swaps in an `AdaptedProjection` instead.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import align_module_device
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor
from torch.nn import Module, Parameter

from torch_fp4.integrations._guards.wrapping import wrap
from torch_fp4.nn._adapted_projection import AdaptedProjection, LowRank
from torch_fp4.nn._experts import EveryTokenExperts, Experts
from torch_fp4.nn._float_experts import _names
from torch_fp4.nn._packed import PackedModule

# PEFT refuses these on experts, float or packed.
_NOT_ON_EXPERTS = ("lora_dropout", "lora_bias", "use_dora", "fan_in_fan_out")


def install() -> None:
    wrap(ParamWrapper, "get_param", _get_parameter)
    wrap(ParamWrapper, "_activate_lora", _activate)


def is_on_packed_experts(layer: Any) -> bool:
    return isinstance(layer, ParamWrapper) and isinstance(layer.get_base_layer(), Experts)


def projection_name(wrapper: Any) -> str:
    return "down" if wrapper.parameter_name == "down_proj" else "gate_up"


def updates_of(wrapper: Any, adapters: Collection[str]) -> list[LowRank]:
    experts, updates = wrapper.get_base_layer(), []
    for name in (each for each in adapters if each in wrapper.lora_A):
        right = _weight(wrapper.lora_A[name]).unflatten(0, (experts.num_experts, -1))
        left = _weight(wrapper.lora_B[name]).unflatten(1, (-1, experts.num_experts))
        left = left.permute(2, 0, 1)
        if _is_seen_transposed(experts):
            left, right = right.mT, left.mT
        updates.append(LowRank(left, right, wrapper.scaling[name]))
    return updates


def _weight(factor: torch.nn.Linear) -> Tensor:
    """It is never called, so offloading would not bring it in."""
    with align_module_device(factor):
        return factor.weight


def _is_seen_transposed(experts: Experts) -> bool:
    """Llama 4 stores [experts, in, out], as gpt-oss does, but does not tell PEFT so."""
    return isinstance(experts, EveryTokenExperts)


def _stand_in(experts: Experts, projection: str) -> Tensor:
    """The shape and device of the float parameter, in no memory."""
    wide, hidden = experts.intermediate_size, experts.hidden_size
    shape = (hidden, wide) if projection == "down" else ((1 + experts._is_gated) * wide, hidden)
    device = next(experts.get_submodule(projection).parameters()).device
    stack = torch.zeros((), dtype=torch.float32, device=device).expand(experts.num_experts, *shape)
    return stack.mT if _is_seen_transposed(experts) else stack


def _get_parameter(get: Callable[..., Tensor], wrapper: Any) -> Tensor:
    if not is_on_packed_experts(wrapper):
        return get(wrapper)
    return _stand_in(wrapper.get_base_layer(), projection_name(wrapper))


def _activate(activate: Callable[..., Any], wrapper: Any, adapters: list[str]) -> Any:
    return (_adapted if is_on_packed_experts(wrapper) else activate)(wrapper, adapters)


@contextmanager
def _adapted(wrapper: Any, adapters: list[str]) -> Iterator[None]:
    experts, name = wrapper.get_base_layer(), projection_name(wrapper)
    children, projection = experts._modules, experts._modules[name]
    if updates := updates_of(wrapper, adapters):
        if experts._share is not None:
            raise ValueError(
                "an adapter cannot run on experts that are split across ranks; "
                "merge it before they are split"
            )
        children[name] = AdaptedProjection(projection, updates)
    try:
        yield
    finally:
        children[name] = projection


def _experts(model: Module) -> list[Experts]:
    return [each for each in model.modules() if isinstance(each, Experts)]


@contextmanager
def seen_as_float(model: Module, config: Any, adapter: str) -> Iterator[None]:
    """PEFT finds experts by their float parameters, and passes over those that have none.

    Format version 1 stored adapters that name the experts and hold nothing of them. So a stored
    adapter starts at zero there, and skips them if it has a setting that they could not take.
    """
    is_stored = bool(config.inference_mode)
    is_skipped = is_stored and any(getattr(config, each, None) for each in _NOT_ON_EXPERTS)
    for experts in () if is_skipped else _experts(model):
        for projection, name in _names(experts._is_gated).items():
            experts._parameters[name] = Parameter(_stand_in(experts, projection), False)
    try:
        yield
    finally:
        for experts in _experts(model):  # `layer_replication` may have made more
            for name in _names(experts._is_gated).values():
                experts._parameters.pop(name, None)
    for wrapper in filter(is_on_packed_experts, model.modules()) if is_stored else ():
        _start_at_zero(wrapper, adapter)


@torch.no_grad()
def _start_at_zero(wrapper: Any, adapter: str) -> None:
    if adapter in wrapper.lora_A:
        for factor in (wrapper.lora_A[adapter], wrapper.lora_B[adapter]):
            if factor.weight.is_meta:
                factor.to_empty(device=wrapper.get_param().device).reset_parameters()
        wrapper.lora_B[adapter].weight.zero_()


def check_targets(model: Module, target_parameters: Collection[str], start: str | None) -> None:
    """`start` names an initialisation that reads the weight, which PEFT has for no experts."""
    targets = tuple(f".{each}" for each in target_parameters)
    for name, module in model.named_modules():
        for key, reason in _unfit_parameters(module, start):
            if f".{name.replace('.base_layer', '')}.{key}".endswith(targets):
                raise ValueError(f"the adapter's target_parameters name {name}.{key}, but {reason}")


def _unfit_parameters(module: Module, start: str | None) -> Iterator[tuple[str, str]]:
    """Those that PEFT would pass over, or would take for float matrices."""
    for key in module._parameters if isinstance(module, PackedModule) else ():
        yield key, "that is packed; name a layer in target_modules, or the experts' projections"
    if isinstance(module, Experts):
        for key in _names(module._is_gated).values():
            yield f"{key}_bias", "the biases of packed experts take no adapter"
            if module._share is not None:
                yield key, "those experts are split across ranks"
            if start:
                yield key, f"{start} cannot start from packed experts"
