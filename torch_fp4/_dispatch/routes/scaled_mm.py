"""W4A4 on Blackwell's FP4 tensor cores, through torch's scaled matrix product."""

import torch
from torch import Tensor

from torch_fp4._dispatch.routes.product import Product, is_dense
from torch_fp4._formats import BLOCKED, NVFP4


def has_mxfp4() -> bool:
    """cuBLAS multiplies NVFP4 only. For MXFP4 torch must have been built with MSLK."""
    return "-DUSE_MSLK" in torch.__config__.show()


def _nvfp4(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, out: Tensor) -> None:
    torch._scaled_mm(x, w.t(), x_scale, w_scale, out_dtype=out.dtype, out=out)


def _mxfp4(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, out: Tensor) -> None:
    # This is what F.scaled_mm calls, which has no `out`. Only it reaches MSLK's kernel.
    recipe = [torch.nn.functional.ScalingType.BlockWise1x32.value]
    swizzle = [torch.nn.functional.SwizzleType.SWIZZLE_32_4_4.value]
    scales = [x_scale], recipe, swizzle, [w_scale], recipe, swizzle
    torch._scaled_mm_v2(x, w.t(), *scales, None, out.dtype, out=out)


def multiply(product: Product) -> None:
    out, shape = product.out, product.shape
    factors = _factors(product)
    has_epilogue = bool(factors) or product.bias is not None
    result = out.view(shape) if is_dense(out) else out.new_empty(shape)
    # Torch has no factor for each row, and its bias has 16 bits. So the sums come as float32.
    sums = out.new_empty(shape, dtype=torch.float32) if has_epilogue else result

    tensors = (*product.operands(BLOCKED), sums)
    kernel = _nvfp4 if product.format is NVFP4 else _mxfp4
    product.for_each_slice(lambda index: kernel(*(tensor[index] for tensor in tensors)))

    if has_epilogue:
        _finish(sums, factors, product.bias, result)
    if not is_dense(out):
        out.copy_(result.view(out.shape))


def _factors(product: Product) -> list[Tensor]:
    """The global scales, shaped to multiply `[L, M, N]`; as one if that is no larger."""
    w = product.per_row(product.w_global_scale, product.w)
    x = product.per_row(product.x_global_scale, product.x)
    factors = [scale.unsqueeze(dim) for scale, dim in ((w, 1), (x, 2)) if scale is not None]
    if len(factors) == 2 and any(factor.numel() == 1 for factor in factors):
        return [factors[0] * factors[1]]
    return factors


def _finish(sums: Tensor, factors: list[Tensor], bias: Tensor | None, result: Tensor) -> None:
    """Works in float32, and rounds only as it writes `result`."""
    if len(factors) == 2:
        sums *= factors[0]
    if bias is None:
        torch.mul(sums, factors[-1], out=result)
    elif factors:
        torch.addcmul(bias.float().unsqueeze(-2), sums, factors[-1], out=result)
    else:
        torch.add(sums, bias.float().unsqueeze(-2), out=result)
