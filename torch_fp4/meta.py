"""Kernels for fake and meta tensors: the refusals and result shapes of csrc/binding."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_fp4 import _checks
from torch_fp4._checks.experts import ExpertsArguments
from torch_fp4._checks.product import ProductArguments
from torch_fp4.ops import FUSED_PRODUCTS, library


def _product(*args: Any, out_dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    product = ProductArguments(*args, **options)
    product.check()
    return product.x.new_empty(product.result_shape, dtype=product.result_dtype(out_dtype))


def _weight_only_product(op: str, *tensors: Any, **options: Any) -> Tensor:
    """These schemas order their tensors unlike gemm's."""
    arguments = getattr(torch.ops.fp4, op).default._schema.arguments
    named = {argument.name: tensor for argument, tensor in zip(arguments, tensors, strict=False)}
    return _product(op, **named, **options)


def _product_out(*args: Any, out: Tensor, **options: Any) -> None:
    product = ProductArguments(*args, **options)
    product.check()
    product.check_out(out)


def _experts(*args: Any, **options: Any) -> Tensor:
    layer = ExpertsArguments(*args, **options)
    layer.check()
    return layer.x.new_empty(layer.x.shape, dtype=layer.result_dtype)


def _slice_dims(tensor: Tensor) -> int:
    return max(tensor.dim() - 2, 0)


def _quantize(
    x: Tensor,
    format: str,
    global_scale: Tensor | None = None,
    *,
    rule: str | None = None,
    scale_layout: str = "row",
) -> tuple[Tensor, Tensor]:
    _checks.check_same_device("x", x, {"global_scale": global_scale})
    _checks.check_float("x", x.dtype)
    _checks.check_not_scalar("x", x)
    target = _checks.parse_format(format)
    if rule is not None:
        _checks.check_choice("rule", rule, target.rules, f" for {format}")
    layout = _checks.parse_scale_layout("scale_layout", scale_layout)
    _checks.check_layout_serves("scale", layout, target)
    *rows, k = x.shape
    _checks.check_whole_blocks("x", k, target)
    _checks.check_global_scale("global_scale", global_scale, rows)

    shape = _checks.scale_shape(rows, _slice_dims(x), k // target.block_size, layout)
    return x.new_empty([*rows, k // 2], dtype=torch.uint8), x.new_empty(shape, dtype=torch.uint8)


def _dequantize(
    codes: Tensor,
    scale: Tensor,
    global_scale: Tensor | None = None,
    *,
    format: str | None = None,
    scale_layout: str = "row",
    dtype: torch.dtype | None = None,
) -> Tensor:
    _checks.check_same_device("codes", codes, {"scale": scale, "global_scale": global_scale})
    _checks.check_codes("codes", codes)
    _checks.check_not_scalar("codes", codes)
    layout = _checks.parse_scale_layout("scale_layout", scale_layout)
    scales = _checks.Scales("scale", scale, layout, codes, _slice_dims(codes))
    _checks.check_scales(format, "codes", [scales])
    *rows, row_bytes = codes.shape
    _checks.check_global_scale("global_scale", global_scale, rows)
    dtype = dtype or torch.float32
    _checks.check_float("dtype", dtype)
    return codes.new_empty([*rows, 2 * row_bytes], dtype=dtype)


for _op in ("gemm", "gemv"):
    torch.library.register_fake(f"fp4::{_op}", partial(_product, _op), lib=library)
    torch.library.register_fake(f"fp4::{_op}.out", partial(_product_out, _op), lib=library)
for _op in ("grouped_gemm", "swiglu", "grouped_swiglu", *FUSED_PRODUCTS):
    torch.library.register_fake(f"fp4::{_op}", partial(_weight_only_product, _op), lib=library)
torch.library.register_fake("fp4::experts", _experts, lib=library)
torch.library.register_fake("fp4::quantize", _quantize, lib=library)
torch.library.register_fake("fp4::dequantize", _dequantize, lib=library)
