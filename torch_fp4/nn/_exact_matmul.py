"""Float32 products that neither autocast nor torch's TF32 flags can narrow."""

from typing import Any, cast

import torch
from torch import Tensor

from torch_fp4._private_names.torch import DisableAutocast
from torch_fp4.nn._call import may_differentiate


def exact_dtype(x: Tensor) -> torch.dtype:
    """torch's flags may let a float32 product round its operands, and leave a float64 one alone."""
    backend: Any = torch.backends.mkldnn if x.is_cpu else torch.backends.cuda
    return torch.float32 if backend.matmul.fp32_precision in ("none", "ieee") else torch.float64


def matmul(x: Tensor, matrix: Tensor, are_bfloat16_values: bool = False) -> Tensor:
    """`x @ matrix` for float32 tensors, of which `matrix` is a constant.

    No flag rounds values that bfloat16 holds, so those never need the slower float64.
    """
    if torch.compiler.is_compiling() or may_differentiate():
        return cast(Tensor, _Product.apply(x, matrix, are_bfloat16_values))
    return _multiply(x, matrix, are_bfloat16_values)  # eager decoding would wait for the op


def _multiply(x: Tensor, matrix: Tensor, are_bfloat16_values: bool) -> Tensor:
    dtype = torch.float32 if are_bfloat16_values else exact_dtype(x)
    with DisableAutocast():
        return (x.to(dtype) @ matrix.to(dtype)).float().contiguous()


# An op, as a compiler cannot read the flags.
_product = torch.library.custom_op("_exact::matmul", _multiply, mutates_args=())


@_product.register_fake
def _(x: Tensor, matrix: Tensor, are_bfloat16_values: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], matrix.shape[1])


class _Product(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, matrix: Tensor, are_bfloat16_values: bool) -> Any:
        return torch.ops._exact.matmul.default(x, matrix, are_bfloat16_values)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return matmul(grad, ctx.saved_tensors[0].T), None, None
