"""A tensor of which only the header has been read."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

FLOAT_DTYPES = ("BF16", "F16", "F32", "F64")
CODE_DTYPES = ("U8", "F4")
SCALE_DTYPES = {"nvfp4": ("F8_E4M3", "U8"), "mxfp4": ("U8", "F8_E8M0")}
_SPELLINGS = {
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.uint8: "U8",
}
TORCH_DTYPES = {spelling: dtype for dtype, spelling in _SPELLINGS.items()}


@dataclass(frozen=True)
class Stored:
    name: str
    path: Path
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    read: Callable[[], Tensor]

    @classmethod
    def of(cls, name: str, path: Path, tensor: Tensor) -> "Stored":
        """A tensor that is yet to be written."""
        dtype = _SPELLINGS.get(tensor.dtype, str(tensor.dtype))
        return cls(name, path, dtype, tuple(tensor.shape), lambda: tensor)

    @property
    def owner(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def own_name(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def header(self) -> str:
        return f"{self.dtype} {list(self.shape)}"

    def __str__(self) -> str:
        return f"{self.name} in {self.path}"


def take_scale(tensors: dict[str, Stored], name: str, codes: Stored) -> Stored:
    if name not in tensors:
        raise ValueError(f"{codes} is packed, but its scale {name} is missing")
    return tensors.pop(name)


def check_one_float(stored: Stored) -> None:
    if stored.dtype not in FLOAT_DTYPES or any(size != 1 for size in stored.shape):
        raise ValueError(f"{stored} must be one float, got {stored.header}")
