"""Whether products may take a vendor's route: the setting of TORCH_FP4_ROUTES."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from torch_fp4 import _native

_MODES = ("auto", "always", "off")
_mode = os.environ.get("TORCH_FP4_ROUTES") or "auto"
if _mode not in _MODES:
    raise ValueError(f"TORCH_FP4_ROUTES must be auto, always or off, got {_mode!r}")


def current() -> str:
    return _mode


@contextmanager
def force(name: str) -> Iterator[None]:
    """Acts as TORCH_FP4_ROUTES would, in every thread, within the block."""
    global _mode
    previous, _mode = _mode, name
    _native.library.torch_fp4_forget_routes()
    try:
        yield
    finally:
        _mode = previous
        _native.library.torch_fp4_forget_routes()
