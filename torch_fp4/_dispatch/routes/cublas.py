"""Where the cuBLAS that torch has loaded gives wrong results with no error, by its release notes.

Versions are the library's own: cuBLAS 13.3 came with CUDA 13.2. An unknown one has every fault.
"""

import ctypes
import functools
import os

import torch

Version = tuple[int, int, int]


@functools.cache
def version() -> Version | None:
    major = (torch.version.cuda or "").partition(".")[0]
    try:
        library = ctypes.CDLL(f"libcublasLt.so.{major}", mode=os.RTLD_NOLOAD)
    except OSError:
        return None
    number = library.cublasLtGetVersion()
    return number // 10000, number // 100 % 100, number % 100


def _is_b300_or_later(capability: int) -> bool:
    return 103 <= capability < 110


def multiplies_nvfp4(capability: int) -> bool:
    """CUB-10573 names no shapes that are safe."""
    if not _is_b300_or_later(capability):
        return True
    found = version()
    return found is not None and not (
        (13, 5, 1) <= found < (13, 6, 2) or (13, 7, 0) <= found < (13, 8, 0)
    )


def needs_n_in_64s(capability: int) -> bool:
    """CUB-9577. The notes speak of m, which is our N: cuBLAS is column-major."""
    return _is_b300_or_later(capability) and (version() or (0, 0, 0)) < (13, 3, 0)


def calls_may_overlap(capability: int) -> bool:
    """5807900: a call could go wrong beside another kernel that uses tensor memory."""
    if not 100 <= capability < 120:
        return True
    found = version() or (0, 0, 0)
    first_mended = {(12, 8): (12, 8, 5), (12, 9): (12, 9, 2), (13, 1): (13, 1, 1)}
    return found >= first_mended.get(found[:2], (13, 2, 2))
