"""Changes to a model that last for a `with` block, so that any failure leaves it as it was."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from torch_fp4._private_names.torch import DisableAutocast
from torch_fp4.nn._bytes import plain

# Of a GPU's free memory. The rest is for activations and the key-value cache.
_SHARE_FOR_WEIGHTS = 0.6


@contextlib.contextmanager
def evaluating(model: Module) -> Iterator[None]:
    """With no dropout, gradients or autocast, and no fused path that would pass a layer by."""
    modes = {module: module.training for module in model.modules()}
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        model.eval()
        with torch.no_grad(), DisableAutocast():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)
        for module, mode in modes.items():
            module.training = mode


@contextlib.contextmanager
def replaced(holder: dict[str, Any], key: str, value: Any) -> Iterator[None]:
    earlier = {key: holder[key]} if key in holder else {}
    try:
        holder[key] = value
        yield
    finally:
        holder.update(earlier)
        if not earlier:
            holder.pop(key, None)


def substitute(undo: contextlib.ExitStack, model: Module, modules: Mapping[str, Module]) -> None:
    for name, module in modules.items():
        undo.callback(model.set_submodule, name, model.get_submodule(name))
        model.set_submodule(name, module)


def bring(
    undo: contextlib.ExitStack, modules: Iterable[Module], device: torch.device | None
) -> None:
    """Gives these very modules copies of their tensors on the device. None leaves them."""
    copies: dict[Tensor, Tensor] = {}
    for module in modules if device else ():
        for holder in (module._parameters, module._buffers):
            for name, tensor in list(holder.items()):
                if tensor is not None and tensor.device != device:
                    if tensor not in copies:
                        copies[tensor] = plain(tensor).detach().to(device)
                    undo.enter_context(replaced(holder, name, copies[tensor]))


def stacks_of(module: Module) -> Iterator[ModuleList]:
    """The outermost lists of layers."""
    for child in module.children():
        yield from [child] if isinstance(child, ModuleList) else stacks_of(child)


@contextlib.contextmanager
def running_on(
    model: Module, device: torch.device | None, idle: Collection[Module] = ()
) -> Iterator[None]:
    """Lets the whole model run on the device. Layers that do not fit go there for each call.

    `idle` layers will not run, and stay where they are.
    """
    with contextlib.ExitStack() as undo:
        if device:
            layers = [layer for stack in stacks_of(model) for layer in stack]
            within = {module for layer in layers for module in layer.modules()}
            bring(undo, (each for each in model.modules() if each not in within), device)
            room = _room_on(device)
            for layer in (each for each in layers if each not in idle):
                room -= sum(each.nbytes for each in layer.parameters() if each.device != device)
                if room >= 0:
                    bring(undo, layer.modules(), device)
                else:
                    visit = partial(_visit, layer, layer.forward, device)
                    undo.enter_context(replaced(vars(layer), "forward", visit))
        yield


def _visit(
    layer: Module, forward: Callable[..., Any], device: torch.device, /, *args: Any, **kwargs: Any
) -> Any:
    with contextlib.ExitStack() as undo:
        bring(undo, layer.modules(), device)
        return forward(*args, **kwargs)


def _room_on(device: torch.device) -> float:
    if device.type != "cuda":
        return torch.inf
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return _SHARE_FOR_WEIGHTS * (torch.cuda.mem_get_info(device)[0] + cached)
