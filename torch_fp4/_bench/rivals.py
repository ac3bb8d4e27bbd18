"""Finds the adapters that time other libraries. They use internals, so no wheel ships them."""

import functools
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

_FOLDER_IN_A_CHECKOUT = Path(__file__).resolve().parents[2] / "benchmarks" / "rivals"


@functools.cache
def humming() -> ModuleType | None:
    """The adapter, with `trials`, `fp8_trials` and `compile_kernels`."""
    return _adapter("torch_fp4_humming", "humming")


@functools.cache
def marlin() -> ModuleType | None:
    """The adapter, with `trials`."""
    return _adapter("torch_fp4_marlin", "vllm")


def _adapter(name: str, library: str) -> ModuleType | None:
    """None unless both the adapter and its library are there."""
    folders = [str(_FOLDER_IN_A_CHECKOUT), *sys.path]
    spec = importlib.machinery.PathFinder.find_spec(name, folders)
    if spec is None or spec.loader is None or importlib.util.find_spec(library) is None:
        return None
    adapter = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(adapter)
    return adapter
