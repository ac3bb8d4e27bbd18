"""What the vLLM benchmarks share: the back ends, and random weights that are the same for each."""

import math
import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_fp4._bench.report import OURS
from torch_fp4._checkpoints.exporters import compressed_tensors
from torch_fp4._formats import FORMATS, NVFP4
from torch_fp4._testing import reference

FP4_BACKENDS = (OURS, "humming", "marlin")
# Two octaves of block scales in each format.
_SCALE_BYTES = {"nvfp4": (0x58, 0x68), "mxfp4": (119, 122)}
_NVFP4_RMS = 2.93 * 37.1  # of a random code times a random block scale


def load_plugin() -> None:
    """Before vLLM is imported. The plugin leaves a layer to vLLM if a back end is named."""
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", TORCH_FP4_VLLM="on")
    from torch_fp4.integrations.vllm import register

    register()


def kernel_options(backend: str) -> dict[str, str]:
    return {} if backend in (OURS, "bf16") else {"linear_backend": backend, "moe_backend": backend}


def nvfp4_settings() -> dict[str, Any]:
    """Weight-only and compressed-tensors', which vLLM lets every back end serve."""
    group = compressed_tensors.Group(NVFP4.name, quantize_x=False)
    return compressed_tensors.settings_of({group: ["Linear"]}, ["lm_head", "re:.*mlp.gate$"])


def compile_fewer_humming_kernels(tokens: Sequence[int], top_k: int = 1) -> None:
    """Humming compiles some twenty kernels for each shape. Keeps its choices for these tokens."""
    from humming.tune.base import DeviceHeuristics

    def chosen(cls: Any, /, meta: Any, **options: Any) -> list[list[Any]]:
        rows = sorted(count * (top_k if meta.num_experts else 1) for count in tokens)
        bounds = zip([0, *rows], [*rows[:-1], 1 << 30], rows, strict=False)
        return [[low, high, cls.get_config(meta, m, **options)] for low, high, m in bounds]

    DeviceHeuristics.get_configs = classmethod(chosen)


def generator_for(name: str, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(zlib.crc32(name.encode()))


@dataclass(frozen=True)
class Matrix:
    """Random codes and block scales, which depend on nothing but the name."""

    name: str
    n: int
    k: int
    format: str = NVFP4.name
    gain: float = 1.0  # of NVFP4: the size of a result over that of x

    @property
    def global_scale(self) -> float:
        """The same for fused projections, or vLLM's own back ends would be wrong."""
        return self.gain / (_NVFP4_RMS * math.sqrt(self.k)) if self.format == NVFP4.name else 1.0

    def draw(self, device: torch.device) -> tuple[Tensor, Tensor]:
        options: dict[str, Any] = {"dtype": torch.uint8, "device": device}
        options["generator"] = generator_for(self.name, device)
        blocks = self.k // FORMATS[self.format].block_size
        codes = torch.randint(256, (self.n, self.k // 2), **options)
        return codes, torch.randint(*_SCALE_BYTES[self.format], (self.n, blocks), **options)

    def values(self, device: torch.device) -> Tensor:
        """In float64, by the tests' reference."""
        return reference.dequantize(*self.draw(device), self.format).mul_(self.global_scale)

    def stored(self, device: torch.device) -> Iterator[tuple[str, Tensor]]:
        """As compressed-tensors stores NVFP4."""
        codes, scale = self.draw(device)
        yield f"{self.name}.weight_packed", codes
        yield f"{self.name}.weight_scale", scale.view(NVFP4.scale_dtype)
        divisor = torch.full([1], 1 / self.global_scale, dtype=torch.float32, device=device)
        yield f"{self.name}.weight_global_scale", divisor


def projections(name: str, hidden: int, width: int) -> list[Matrix]:
    """Of a gated MLP or an expert."""
    sizes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    return [Matrix(f"{name}{part}_proj", n, k) for part, (n, k) in sizes.items()]


def median_error(actual: Tensor, expected: Tensor) -> float:
    """Relative, over rows."""
    return float(((actual.double() - expected).norm(dim=-1) / expected.norm(dim=-1)).median())
