"""Where the plugin serves (TORCH_FP4_VLLM, vLLM's version, the card), and in what precision."""

import logging
import os
import re
from typing import Any

import torch

from torch_fp4 import _checks, _native
from torch_fp4._formats import PRECISIONS

# Below "vllm", so that it has vLLM's handler and level.
logger = logging.getLogger("vllm.torch_fp4")

# vLLM promises nothing about the classes that we extend. .ci/vllm tests these two releases.
OLDEST_VLLM, NEWEST_VLLM = (0, 26), (0, 36)
_MEASURED_CARDS = re.compile(r"\b(H100|H200)")
_MODES = ("auto", "on", "off")
_PRECISION = "torch_fp4_precision"


def mode() -> str:
    return os.environ.get("TORCH_FP4_VLLM") or "auto"


def precision(config: Any) -> str:
    """vLLM sends `additional_config` to every worker, and keys its compilation cache on it."""
    given = getattr(config, "additional_config", None)
    chosen: str = given.get(_PRECISION, "exact") if isinstance(given, dict) else "exact"
    _checks.check_choice(f"{_PRECISION} in additional_config", chosen, PRECISIONS)
    return chosen


def why_not_register() -> str | None:
    if mode() not in _MODES:
        return f"TORCH_FP4_VLLM must be one of {', '.join(_MODES)}, got {mode()!r}"
    import vllm

    release = tuple(map(int, re.findall(r"\d+", vllm.__version__)[:2]))
    if not OLDEST_VLLM <= release <= NEWEST_VLLM:
        oldest, newest = (".".join(map(str, each)) for each in (OLDEST_VLLM, NEWEST_VLLM))
        return f"it knows vLLM {oldest} to {newest}, and this is {vllm.__version__}"
    return None


def why_not_card(dtype: torch.dtype) -> str | None:
    """For a worker to ask: the process that starts it may have no card."""
    from vllm.platforms import current_platform as platform

    is_gpu = platform.is_cuda_alike()
    if not is_gpu and not platform.is_cpu():
        return f"it has no kernels for the platform {platform.device_name!r}"
    card = platform.get_device_name() if is_gpu else "the CPU"
    if mode() == "auto" and not (_MEASURED_CARDS.search(card) and dtype == torch.bfloat16):
        where = f"on {card} in {str(dtype).removeprefix('torch.')}"
        return f"it has not been measured faster {where}; TORCH_FP4_VLLM=on uses it anyway"
    if is_gpu and not _is_built_for(platform):
        return f"its library ({_native.build_info()}) has no kernels for {card}"
    return None


def _is_built_for(platform: Any) -> bool:
    build = _native.build_info()
    if platform.is_rocm() or build.is_hip:
        return bool(platform.is_rocm() and build.is_hip)
    major = platform.get_device_capability().major
    built = {int(re.sub(r"\D", "", name)) // 10 for name in build.architectures}
    # The build for sm_80 holds PTX, which serves every later card.
    return major in built or (major > 8 and 8 in built)


def unforeseen(error: Exception) -> str:
    return f"this vLLM is not as it expects ({type(error).__name__}: {error})"
