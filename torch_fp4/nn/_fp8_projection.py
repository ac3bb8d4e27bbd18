"""`Fp8Projection`: one matrix of every expert in FP8, kept at one byte a weight.

It has no kernel of its own. The rows are cut into bands that each lie within one expert, and each
band's expert is picked on the device and expanded for `torch.bmm`. So the host never waits, and
a few tokens read only their own experts.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from torch_fp4._checkpoints import fp8
from torch_fp4._dispatch.gradients.groups import cut_into_bands
from torch_fp4._private_names.torch import DisableAutocast
from torch_fp4.nn._exact_matmul import exact_dtype
from torch_fp4.nn._fp8_linear import Fp8Linear
from torch_fp4.nn._packed import PackedModule, frozen

_SLAB_VALUES = 2**24


class Fp8Projection(PackedModule):
    """The state of an `Fp8Linear`, with a first dimension for the experts, on the meta device."""

    bias: Tensor | None

    def __init__(
        self, shape: tuple[int, int, int], bias: bool, format: str, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self.format = format
        scale_shape = shape[0], *fp8.scale_shape(format, *shape[1:])
        scale_dtype = torch.uint8 if format == fp8.MXFP8 else torch.float32
        with torch.device("meta"):
            self.weight = frozen(torch.empty(shape, dtype=torch.uint8))
            self.register_buffer("weight_scale", torch.empty(scale_shape, dtype=scale_dtype))
            biases = Parameter(torch.empty(shape[:2], dtype=dtype))
        self.register_parameter("bias", biases if bias else None)

    reset_parameters = Fp8Linear.reset_parameters
    _load_from_state_dict = Fp8Linear._load_from_state_dict

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        """As `grouped_gemm`: summed in float32, and rounded once to the dtype of x."""
        y: Tensor = _Product.apply(
            x.float(), self.weight, self.weight_scale, offsets, self.format, True
        )
        if self.bias is not None:
            y = y + for_each_row(self.bias, offsets, len(x))
        return y.to(x.dtype)

    @torch.no_grad()
    def store(self, where: tuple[int | slice, ...], weight: fp8.Fp8Weight) -> None:
        """`where` begins with the expert, whose whole matrix this is."""
        place = self.fp8_weight(where[0])
        place.codes.copy_(weight.codes)
        place.scale.copy_(weight.scale)

    def fp8_weight(self, expert: int | slice = slice(None)) -> fp8.Fp8Weight:
        codes = self.weight.view(torch.uint8)
        return fp8.Fp8Weight(codes[expert], self.weight_scale[expert], self.format)


def for_each_row(values: Tensor, offsets: Tensor, rows: int) -> Tensor:
    """From [experts, width] to [rows, width]. Rows past the last offset get zeros."""
    row = torch.arange(rows, dtype=offsets.dtype, device=offsets.device)
    return F.pad(values, (0, 0, 0, 1))[torch.searchsorted(offsets, row, right=True)]


# An op, so that a compiler neither unrolls the slabs nor keeps them for the backward pass.
@torch.library.custom_op("_fp8::grouped_product", mutates_args=())
def _product(
    x: Tensor, codes: Tensor, scale: Tensor, offsets: Tensor, format: str, transposed: bool
) -> Tensor:
    """Each expert's rows of `x @ w.T` or `x @ w`, in float32."""
    experts, n, k = codes.shape
    # Bands are padded with a spare last row.
    y = x.new_zeros(len(x) + 1, n if transposed else k)
    if not (len(x) and experts):
        return y[:-1]
    dtype = exact_dtype(x)
    padded, bands = F.pad(x, (0, 0, 0, 1)).to(dtype), cut_into_bands(offsets, len(x))
    step = max(_SLAB_VALUES // max(n * k, 1), 1)
    with DisableAutocast():
        for groups, rows in zip(bands.groups.split(step), bands.rows.split(step), strict=True):
            slab = fp8.Fp8Weight(codes[groups], scale[groups], format).dequantize().to(dtype)
            y[rows] = torch.bmm(padded[rows], slab.mT if transposed else slab).float()
    return y[:-1]


@_product.register_fake
def _(
    x: Tensor, codes: Tensor, scale: Tensor, offsets: Tensor, format: str, transposed: bool
) -> Tensor:
    return x.new_empty(x.shape[0], codes.shape[1 if transposed else 2])


class _Product(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        x: Tensor, codes: Tensor, scale: Tensor, offsets: Tensor, format: str, transposed: bool
    ) -> Any:
        return torch.ops._fp8.grouped_product.default(x, codes, scale, offsets, format, transposed)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, *operands, ctx.format, ctx.transposed = inputs
        ctx.save_for_backward(*operands)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        grad_x = _Product.apply(grad, *ctx.saved_tensors, ctx.format, not ctx.transposed)
        return grad_x, *(None,) * 5
