"""`ScaledLinear`: a packed layer from AWQ, which moved a factor of each column onto the input."""

from typing import Any

import torch
from torch import Tensor

from torch_fp4 import _checks
from torch_fp4.nn._linear import Linear


class ScaledLinear(Linear):
    """`Linear` of `x * pre_quant_scale`, rounded to the dtype of x, as ModelOpt calibrated it.

    Fusing, splitting and the recorded decoding step take a layer's tensors only if its type is
    exactly `Linear`, so none of them can leave the factor out.
    """

    pre_quant_scale: Tensor

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        ones = torch.ones(self.in_features, dtype=torch.float32, device=self.weight.device)
        self.register_buffer("pre_quant_scale", ones)

    def forward(self, input: Tensor) -> Tensor:
        _checks.check_float("input", input.dtype)
        if input.shape[-1:] != (self.in_features,):  # or the factor could broadcast it
            raise ValueError(f"input must be [..., {self.in_features}], got {list(input.shape)}")
        return super().forward((input * self.pre_quant_scale).to(input.dtype))
