"""Whether products may take a vendor's route: the setting of TORCH_FP4_ROUTES."""

import os
from contextlib import AbstractContextManager

from torch_fp4 import _native
from torch_fp4._native.switch import Switch

_MODES = ("auto", "always", "off")
_default = os.environ.get("TORCH_FP4_ROUTES") or "auto"
if _default not in _MODES:
    raise ValueError(f"TORCH_FP4_ROUTES must be auto, always or off, got {_default!r}")


def _apply(mode: str) -> None:
    _native.library.torch_fp4_enable_routes(mode != "off")
    _native.library.torch_fp4_forget_routes()


_apply(_default)
_switch = Switch(_default, _apply)


def current() -> str:
    return _switch.value


def force(name: str) -> AbstractContextManager[None]:
    """Acts as TORCH_FP4_ROUTES would, in every thread, within the block."""
    return _switch.hold(name)
