"""`Fp8Linear`: a checkpoint's FP8 layer, kept at one byte a weight.

NVIDIA GPUs have kernels for it. Elsewhere, and in the backward pass, a call expands a slab of rows
at a time to float32 for torch's matmul.
"""

from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torch_fp4 import _checks, ops
from torch_fp4._checkpoints import fp8
from torch_fp4._formats import MXFP4
from torch_fp4.nn._call import call_op, may_differentiate
from torch_fp4.nn._exact_matmul import exact_dtype
from torch_fp4.nn._packed import Device, PackedModule, frozen

_SLAB_VALUES = 2**23

ops.library.define(
    "_multiply_fp8(Tensor x, Tensor weight, Tensor? row_scale, Tensor? tile_scale, "
    "Tensor? block_scale, Tensor? bias) -> Tensor?"
)


class Fp8Linear(PackedModule, torch.nn.Linear):
    """`y = x @ w.T + bias`, summed in float32 and rounded once to the dtype of x.

    `weight` holds E4M3 as frozen uint8. The buffer `weight_scale` multiplies, and is shaped as a
    saved checkpoint has it.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        format: str,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        # The constructor of the base class would allocate a float weight.
        Module.__init__(self)
        self.in_features, self.out_features, self.format = in_features, out_features, format

        def empty(*shape: int, dtype: torch.dtype | None) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=device)

        self.weight = frozen(empty(out_features, in_features, dtype=torch.uint8))
        scale_shape = fp8.scale_shape(format, out_features, in_features)
        scale_dtype = torch.uint8 if format == fp8.MXFP8 else torch.float32
        self.register_buffer("weight_scale", empty(*scale_shape, dtype=scale_dtype))
        self.register_parameter(
            "bias", Parameter(empty(out_features, dtype=dtype)) if bias else None
        )
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.weight.zero_()
        self.weight_scale.fill_(MXFP4.unit_scale if self.format == fp8.MXFP8 else 1)
        if self.bias is not None:
            self.bias.zero_()

    def forward(self, input: Tensor) -> Tensor:
        _checks.check_float("input", input.dtype)
        if input.shape[-1:] != (self.in_features,):
            raise ValueError(f"input must be [..., {self.in_features}], got {list(input.shape)}")
        if (device := input.device.type) != "meta" and torch.is_autocast_enabled(device):
            input = input.to(torch.get_autocast_dtype(device))
        return linear(input, self.weight, self.weight_scale, self.format, self.bias)

    def fp8_weight(self) -> fp8.Fp8Weight:
        return fp8.Fp8Weight(self.weight.view(torch.uint8), self.weight_scale, self.format)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format!r}"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name in fp8.SCALE_NAMES[1:]:
            if prefix + name in state_dict:
                raise ValueError(f"{prefix}{name} is a checkpoint's; load it with from_pretrained")
        is_mx = self.format == fp8.MXFP8
        typed = torch.float8_e4m3fn, torch.float8_e8m0fnu if is_mx else torch.float32
        for name, dtype in zip(("weight", "weight_scale"), typed, strict=True):
            if isinstance(given := state_dict.get(prefix + name), Tensor):
                # torch would convert the values, where the bytes are meant.
                if given.dtype not in (dtype, held := getattr(self, name).dtype):
                    raise ValueError(
                        f"{prefix}{name} must be {_checks.dtype_name(dtype)}, "
                        f"got {_checks.dtype_name(given.dtype)}"
                    )
                state_dict[prefix + name] = torch.atleast_1d(given).view(held)
                if name == "weight" and not given.is_meta:
                    # The kernels would read a NaN as a number.
                    fp8.check_codes(prefix + name, given.view(torch.uint8))
        Module._load_from_state_dict(self, state_dict, prefix, *rest)


def linear(x: Tensor, codes: Tensor, scale: Tensor, format: str, bias: Tensor | None) -> Tensor:
    """`x @ w.T + bias` in the dtype of x, for the parts of an `Fp8Weight`."""
    operands = x, codes, scale, format, True, bias
    if torch.compiler.is_compiling() or may_differentiate():
        return cast(Tensor, _Product.apply(*operands))
    return call_op(torch.ops._fp8.product.default, operands, {})


# An op, so that a compiler neither unrolls the slabs nor keeps them for the backward pass.
@torch.library.custom_op("_fp8::product", mutates_args=())
def _product(
    x: Tensor,
    codes: Tensor,
    scale: Tensor,
    format: str,
    transposed: bool,
    bias: Tensor | None = None,
) -> Tensor:
    """`x @ w.T + bias` or `x @ w + bias`, in the dtype of x."""
    weight = fp8.Fp8Weight(codes, scale, format)
    if transposed and x.is_cuda and (y := _product_by_kernel(x, weight, bias)) is not None:
        return y
    y = _product_by_slabs(x, weight, transposed)
    return (y if bias is None else y.add_(bias)).to(x.dtype)


def _product_by_kernel(x: Tensor, weight: fp8.Fp8Weight, bias: Tensor | None) -> Tensor | None:
    codes, scale, format = weight
    y: Tensor | None = torch.ops.fp4._multiply_fp8.default(
        x,
        codes.view(torch.uint8),
        scale.view(-1) if format in (fp8.PER_TENSOR, fp8.PER_CHANNEL) else None,
        scale if format == fp8.PER_BLOCK else None,
        scale if format == fp8.MXFP8 else None,
        bias,
    )
    return y


def _product_by_slabs(x: Tensor, weight: fp8.Fp8Weight, transposed: bool) -> Tensor:
    (n, k), block_rows = weight.codes.shape, fp8.BLOCK[0]
    step = max(_SLAB_VALUES // max(k, 1) // block_rows, 1) * block_rows
    dtype = exact_dtype(x)
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1]).to(dtype)
    y = rows.new_zeros(len(rows), n if transposed else k)
    for start in range(0, n, step):
        stop = start + step
        slab = weight.dequantize(start, stop).to(dtype)
        # Autocast leaves in-place products alone.
        if transposed:
            y[:, start:stop].addmm_(rows, slab.T)
        else:
            y.addmm_(rows[:, start:stop], slab)
    return y.float().view(*x.shape[:-1], y.shape[1])


@_product.register_fake
def _(x: Tensor, codes: Tensor, scale: Tensor, format: str, transposed: bool, *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], codes.shape[0 if transposed else 1])


class _Product(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        x: Tensor, codes: Tensor, scale: Tensor, format: str, transposed: bool, bias: Tensor | None
    ) -> Any:
        return torch.ops._fp8.product.default(x, codes, scale, format, transposed, bias)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, codes, scale, ctx.format, ctx.transposed, bias = inputs
        ctx.bias_dtype = None if bias is None else bias.dtype
        ctx.save_for_backward(codes, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        grad_x = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_x = _Product.apply(grad, *ctx.saved_tensors, ctx.format, not ctx.transposed, None)
        if ctx.bias_dtype is not None:
            rows = grad.reshape(grad.shape[:-1].numel(), grad.shape[-1])
            grad_bias = rows.sum(0, dtype=torch.float32).to(ctx.bias_dtype)
        return grad_x, None, None, None, None, grad_bias
