"""Puts a guard around another library's method."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from torch_fp4.nn._packed import PackedModule


def holds_packed(module: Module) -> bool:
    return any(isinstance(each, PackedModule) for each in module.modules())


def by_name(method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that follow `self`, all as keywords."""
    _, *names = inspect.signature(method).parameters
    return dict(zip(names, args, strict=False), **kwargs)


def wrap(owner: object, name: str, guard: Callable[..., Any]) -> None:
    """From now on the method calls `guard(method, *its_arguments)`. A second call does nothing."""
    held = inspect.getattr_static(owner, name, None)
    method: Any = getattr(held, "__func__", held)
    if method is None or getattr(method, "_fp4_guard", None) is guard:
        return

    @functools.wraps(method)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        return guard(method, *args, **kwargs)

    vars(guarded)["_fp4_guard"] = guard
    setattr(owner, name, guarded if held is method else type(held)(guarded))
