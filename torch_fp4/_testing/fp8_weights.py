"""Random FP8 weights with their values in float64."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_fp4._testing import reference

FORMATS = ("fp8_tensor", "fp8_channel", "fp8_block", "mxfp8")


class Weight(NamedTuple):
    codes: Tensor
    scale: Tensor
    values: Tensor

    def assert_close(self, y: Tensor, x: Tensor, bias: Tensor | None = None) -> None:
        """Each element, within the bound of the FP4 products."""
        x, shift = x.double(), x.new_zeros(()) if bias is None else bias.double()
        expected, terms = x @ self.values.T + shift, x.abs() @ self.values.abs().T + shift.abs()
        limits = torch.finfo(y.dtype)
        bound = (math.sqrt(x.shape[-1]) + 16) * 2**-23 * terms
        bound += (expected.abs() + bound + limits.tiny) * limits.eps / 2
        assert y.shape == expected.shape, f"expected {list(expected.shape)}, got {list(y.shape)}"
        wrong = ~((y - expected).abs() <= bound)
        assert not wrong.any(), f"{int(wrong.sum())} wrong, first at {wrong.nonzero()[0].tolist()}"


def draw(format: str, n: int, k: int, device: str = "cpu") -> Weight:
    """Every finite code is as likely, and the scales span a factor of 16."""
    magnitudes = torch.randint(0x7F, (n, k), dtype=torch.uint8, device=device)
    signs = torch.randint_like(magnitudes, 2)
    blocks = {"fp8_tensor": (n, k), "fp8_channel": (1, k), "fp8_block": (128, 128)}
    rows, columns = blocks.get(format, (1, 32))
    exponents = torch.empty(-(-n // rows), -(-k // columns), device=device).uniform_(-13, -9)
    scale = (exponents + 127).byte() if format == "mxfp8" else exponents.exp2()
    factors = reference.decode_scales(scale, "mxfp4") if format == "mxfp8" else scale.double()
    factors = factors.repeat_interleave(rows, 0)[:n].repeat_interleave(columns, 1)[:, :k]
    values = reference.decode_scales(magnitudes, "nvfp4") * (1 - 2 * signs.double()) * factors
    return Weight(magnitudes | signs << 7, scale[0] if format == "fp8_tensor" else scale, values)
