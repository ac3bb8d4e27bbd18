"""The products with a norm or a residual, composed from the other products."""

from typing import Any

import torch

from torch_fp4._checks.product import ProductArguments
from torch_fp4.ops import library

_fp4 = torch.ops.fp4


def _check(op: Any, tensors: tuple[Any, ...], options: dict[str, Any]) -> torch.dtype:
    names = [argument.name for argument in op.default._schema.arguments]
    named = dict(zip(names, tensors, strict=False)) | options
    out_dtype = named.pop("out_dtype", None)
    product = ProductArguments(op.__name__, **named)
    product.check()
    return product.result_dtype(out_dtype)


def _normed(x: Any, weight: Any, options: dict[str, Any]) -> Any:
    gain = options.pop("norm_shift", 0.0) + weight.float()
    mean = x.float().contiguous().square().mean(-1, keepdim=True)
    return (x * (torch.rsqrt(mean + options.pop("eps", 1e-6)) + 0 * mean) * gain).to(x.dtype)


def _norm_gemm(*tensors: Any, **options: Any) -> Any:
    _check(_fp4.norm_gemm, tensors, options)
    x, w, w_scale, weight, scale, bias = (*tensors, None, None)[:6]
    return _fp4.gemm(_normed(x, weight, options), w, w_scale, None, scale, None, bias, **options)


def _norm_swiglu(*tensors: Any, **options: Any) -> Any:
    _check(_fp4.norm_swiglu, tensors, options)
    x, w, w_scale, weight, *rest = tensors
    return _fp4.swiglu(_normed(x, weight, options), w, w_scale, *rest, **options)


def _gemm_add(*tensors: Any, **options: Any) -> Any:
    dtype = _check(_fp4.gemm_add, tensors, options)
    x, w, w_scale, residual, scale, bias = (*tensors, None, None)[:6]
    options["out_dtype"] = torch.float32
    return _fp4.gemm(x, w, w_scale, None, scale, None, bias, **options).add_(residual).to(dtype)


for _kernel in (_norm_gemm, _norm_swiglu, _gemm_add):
    library.impl(_kernel.__name__[1:], _kernel, "CPU")
    library.impl(_kernel.__name__[1:], _kernel, "CUDA")
