"""Large MXFP4 products on gfx950, through AMD's aiter. The weight is in its shuffle already."""

import functools
import importlib
import importlib.util
import inspect
from pathlib import Path
from types import ModuleType

from torch_fp4._dispatch.routes.product import Product
from torch_fp4._formats import AITER

_OUT_ROW_MULTIPLE = 32  # its kernels write whole tiles


def is_installed() -> bool:
    """Imports nothing: that takes seconds, and an unrelated package has the same name."""
    spec = importlib.util.find_spec("aiter")
    folders = spec.submodule_search_locations if spec else None
    return any(Path(folder, "ops", "gemm_op_a4w4.py").is_file() for folder in folders or ())


@functools.cache
def _takes_out(module: ModuleType) -> bool:
    """Older versions fill a tensor, and newer ones return it."""
    # A decorator hides the function's signature, but its fake kernel has the same one.
    function = getattr(module, "gemm_a4w4_fake", module.gemm_a4w4)
    return "out" in inspect.signature(function).parameters


def multiply(product: Product) -> None:
    """Raises ImportError if aiter cannot be used at all. Each try at that may take minutes."""
    try:
        module = importlib.import_module("aiter.ops.gemm_op_a4w4")
    except (Exception, SystemExit) as error:  # importing it runs ROCm's tools
        raise ImportError(f"aiter does not load: {error!r}") from error
    try:
        _multiply(module, product)
    except SystemExit as error:  # it builds a kernel at its first use, and exits if that fails
        raise ImportError(f"aiter does not build: {error}") from error


def _multiply(module: ModuleType, product: Product) -> None:
    operands = product.operands(AITER)
    _, m, n = product.shape
    out = product.out if product.w.dim() == 3 else product.out.unsqueeze(0)

    def multiply_slice(index: int) -> None:
        arguments = [operand[index] for operand in operands]
        if _takes_out(module):
            result = out.new_empty(m + -m % _OUT_ROW_MULTIPLE, n)
            module.gemm_a4w4(*arguments, result, bpreshuffle=True)
        else:
            result = module.gemm_a4w4(*arguments, dtype=out.dtype, bpreshuffle=True)
        out[index].copy_(result[:m].view(out.shape[1:]))

    product.for_each_slice(multiply_slice)
