"""Loads the native library, which registers the CPU and GPU kernels as it loads."""

import ctypes
import json
import os
from dataclasses import dataclass
from pathlib import Path

import torch

_OLDEST_TORCH = (2, 11)
_REBUILD = "run `pip install .` in the source folder, or `python tools/build.py` to build in place"


@dataclass(frozen=True)
class BuildInfo:
    """What the library was built with. A CPU-only build has no architectures and no toolkit."""

    architectures: tuple[str, ...]
    toolkit: str | None
    compiler: str

    @property
    def is_hip(self) -> bool:
        return any(name.startswith("gfx") for name in self.architectures)

    def __str__(self) -> str:
        if self.toolkit is None:
            return f"CPU only; {self.compiler}"
        platform = "ROCm" if self.is_hip else "CUDA"
        return f"{platform} {self.toolkit} for {', '.join(self.architectures)}; {self.compiler}"


def _load(path: Path) -> ctypes.CDLL:
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < _OLDEST_TORCH:
        raise ImportError(
            f"torch_fp4 needs torch 2.11 or later, found {torch.__version__}. "
            "Run `pip install --upgrade torch`."
        )
    if not path.is_file():
        raise ImportError(
            f"torch_fp4's native library {path} does not exist. To make it, {_REBUILD}. "
            "If torch_fp4 is installed already, a source folder is hiding it: start Python from "
            "another directory."
        )
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise ImportError(
            f"torch_fp4's native library does not load beside torch {torch.__version__}: {error}. "
            f"It may have been built for another system. To rebuild it here, {_REBUILD}."
        ) from error


def _default_path() -> Path:
    hip = Path(__file__).parent.with_name("_libtorch_fp4_hip.so")
    return hip if torch.version.hip and hip.exists() else hip.with_name("_libtorch_fp4.so")


library = _load(Path(os.environ.get("TORCH_FP4_LIBRARY") or _default_path()).absolute())


def build_info() -> BuildInfo:
    library.torch_fp4_build_info.restype = ctypes.c_char_p
    fields = json.loads(library.torch_fp4_build_info())
    return BuildInfo(tuple(fields["architectures"]), fields["toolkit"], fields["compiler"])
