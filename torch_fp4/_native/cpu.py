"""Reports and forces the instruction set of the CPU kernels. Not a stable interface."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from torch_fp4 import _native
from torch_fp4._native.switch import Switch


def _call_for_text(symbol: str) -> str:
    function = _native.library[symbol]
    function.restype = ctypes.c_char_p
    text: bytes = function()
    return text.decode()


_switch = Switch("", lambda name: _native.library.torch_fp4_force_cpu_isa(name.encode()))


def isa() -> str:
    """The instruction set that CPU calls use now."""
    return _call_for_text("torch_fp4_cpu_isa")


def isas() -> list[str]:
    """The instruction sets that this machine can run, slowest first."""
    return _call_for_text("torch_fp4_cpu_isas").split(",")


@contextmanager
def force_isa(name: str) -> Iterator[None]:
    """Runs the CPU calls of every thread on the named instruction set, within the block."""
    if name not in isas():
        raise ValueError(f"name: expected one of {isas()} on this machine, got {name!r}")
    with _switch.hold(name):
        yield
