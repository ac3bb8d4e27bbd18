"""Finds the adapter that times Humming. It follows Humming's internals, so no wheel ships it."""

import functools
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

_FOLDER_IN_A_CHECKOUT = Path(__file__).resolve().parents[2] / "benchmarks" / "rivals"


@functools.cache
def humming() -> ModuleType | None:
    """The adapter, with `trials` and `compile_kernels`, if both it and Humming are there."""
    folders = [str(_FOLDER_IN_A_CHECKOUT), *sys.path]
    spec = importlib.machinery.PathFinder.find_spec("torch_fp4_humming", folders)
    if spec is None or spec.loader is None or importlib.util.find_spec("humming") is None:
        return None
    adapter = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(adapter)
    return adapter
