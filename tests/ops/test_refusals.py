"""One table of bad calls: the native, fake and meta kernels must refuse each in the same words.

After changing a message, record it with `EXPECTTEST_ACCEPT=1 pytest tests/ops/test_refusals.py -k cpu`.
"""

import math
import sys
from functools import partial

import pytest
import torch
from expecttest import Expect
from torch._subclasses import FakeTensorMode

import torch_fp4  # noqa: F401

fp4 = torch.ops.fp4
E4M3, E8M0, FNUZ = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float8_e4m3fnuz


def u8(*shape):
    return torch.empty(shape, dtype=torch.uint8)


def f32(*shape):
    return torch.empty(shape)


def gemm(op=fp4.gemm, **changes):
    """NVFP4 with M = 3, N = 8 and K = 64, but for the changes."""
    return op(**{"x": f32(3, 64), "w": u8(8, 32), "w_scale": u8(8, 4)} | changes)


def packed(**changes):
    return gemm(**{"x": u8(3, 32), "x_scale": u8(3, 4)} | changes)


def batched(op=fp4.gemm, **changes):
    return gemm(op, **{"x": f32(2, 3, 64), "w": u8(2, 8, 32), "w_scale": u8(2, 8, 4)} | changes)


def grouped(op=fp4.grouped_gemm, **changes):
    return batched(op, **{"x": f32(3, 64), "offsets": u8(2).int()} | changes)


def normed(op=fp4.norm_gemm, **changes):
    return gemm(op, **{"norm_weight": f32(64)} | changes)


def into(out, **changes):
    return gemm(fp4.gemm.out, out=out, **changes)


def into_part_of(name, tensor, part):
    return into(part(tensor), **{name: tensor})


REFUSALS = {
    "x_dtype": (
        lambda: gemm(x=f32(3, 64).double()),
        Expect(
            """x must be bfloat16, float16, float32, float8_e4m3fn, uint8 or float4_e2m1fn_x2, got float64"""
        ),
    ),
    "x_integer": (
        lambda: gemm(x=f32(3, 64).int()),
        Expect(
            """x must be bfloat16, float16, float32, float8_e4m3fn, uint8 or float4_e2m1fn_x2, got int32"""
        ),
    ),
    "x_e5m2": (
        lambda: gemm(x=u8(3, 64).view(torch.float8_e5m2)),
        Expect(
            """x must be bfloat16, float16, float32, float8_e4m3fn, uint8 or float4_e2m1fn_x2, got float8_e5m2"""
        ),
    ),
    "x_scalar": (
        lambda: gemm(x=f32()),
        Expect("""x must have shape [..., K] to match w of shape [8, 32], got shape []"""),
    ),
    "x_columns": (
        lambda: gemm(x=f32(3, 32)),
        Expect("""x must have 64 columns to match w of shape [8, 32], got shape [3, 32]"""),
    ),
    "x_packed_columns": (
        lambda: packed(x=u8(3, 64)),
        Expect("""x must have 32 columns to match w of shape [8, 32], got shape [3, 64]"""),
    ),
    "x_not_batched": (
        lambda: batched(x=f32(3, 64)),
        Expect("""x must have shape [L, M, K] to match w of shape [2, 8, 32], got shape [3, 64]"""),
    ),
    "x_slices": (
        lambda: batched(x=f32(1, 3, 64)),
        Expect(
            """x must have shape [L, M, K] to match w of shape [2, 8, 32], got shape [1, 3, 64]"""
        ),
    ),
    "gemv_matrix": (
        lambda: gemm(fp4.gemv),
        Expect("""x must have shape [K] to match w of shape [8, 32], got shape [3, 64]"""),
    ),
    "gemv_batched_matrices": (
        lambda: batched(fp4.gemv),
        Expect("""x must have shape [L, K] to match w of shape [2, 8, 32], got shape [2, 3, 64]"""),
    ),
    "gemv_slices": (
        lambda: batched(fp4.gemv, x=f32(3, 64)),
        Expect("""x must have shape [L, K] to match w of shape [2, 8, 32], got shape [3, 64]"""),
    ),
    "w_dtype": (
        lambda: gemm(w=f32(8, 32)),
        Expect("""w must be uint8 or float4_e2m1fn_x2, got float32"""),
    ),
    "w_vector": (
        lambda: gemm(w=u8(32)),
        Expect("""w must have shape [N, K/2] or [L, N, K/2], got shape [32]"""),
    ),
    "w_4_dimensions": (
        lambda: gemm(w=u8(1, 1, 8, 32)),
        Expect("""w must have shape [N, K/2] or [L, N, K/2], got shape [1, 1, 8, 32]"""),
    ),
    "w_part_of_a_block": (
        lambda: gemm(x=f32(3, 24), w=u8(8, 12)),
        Expect("""w must have K a multiple of 16 for nvfp4, got K = 24"""),
    ),
    "w_half_an_mxfp4_block": (
        lambda: gemm(x=f32(3, 48), w=u8(8, 24), format="mxfp4"),
        Expect("""w must have K a multiple of 32 for mxfp4, got K = 48"""),
    ),
    "w_layout": (
        lambda: gemm(w_layout="blocked"),
        Expect("""w_layout must be 'row' or 'aiter', got 'blocked'"""),
    ),
    "w_cannot_be_shuffled": (
        lambda: gemm(w_layout="aiter"),
        Expect(
            """w must have N a multiple of 16 and K of 64 in the 'aiter' layout, got N = 8 and K = 64"""
        ),
    ),
    "x_scale_missing": (
        lambda: packed(x_scale=None),
        Expect("""x_scale must be given with packed x, got None with uint8 x"""),
    ),
    "x_scale_with_float_x": (
        lambda: gemm(x_scale=u8(3, 4)),
        Expect("""x_scale must be None unless x is packed, got a tensor with float32 x"""),
    ),
    "x_scale_shape": (
        lambda: packed(x_scale=u8(3, 2)),
        Expect("""x_scale must have shape [3, 4] for nvfp4, got shape [3, 2]"""),
    ),
    "x_scale_of_the_other_format": (
        lambda: packed(w_scale=u8(8, 4).view(E4M3), x_scale=u8(3, 4).view(E8M0)),
        Expect("""x_scale must be float8_e4m3fn or uint8 for nvfp4, got float8_e8m0fnu"""),
    ),
    "x_scale_layout": (
        lambda: packed(x_scale_layout=""),
        Expect("""x_scale_layout must be 'row', 'blocked' or 'aiter', got ''"""),
    ),
    "x_scale_aiter_nvfp4": (
        lambda: packed(format="nvfp4", x_scale_layout="aiter"),
        Expect("""x_scale_layout must be 'row' or 'blocked' for nvfp4, got 'aiter'"""),
    ),
    "quantize_packed_x": (
        lambda: packed(quantize_x=True),
        Expect(
            """quantize_x must be False unless x is bfloat16, float16 or float32, got True with uint8 x"""
        ),
    ),
    "quantize_fp8_x": (
        lambda: gemm(x=u8(3, 64).view(E4M3), quantize_x=True),
        Expect(
            """quantize_x must be False unless x is bfloat16, float16 or float32, got True with float8_e4m3fn x"""
        ),
    ),
    "format": (
        lambda: gemm(format="NVFP4"),
        Expect("""format must be 'nvfp4' or 'mxfp4', got 'NVFP4'"""),
    ),
    "format_ambiguous": (
        lambda: gemm(w_scale=u8(128, 4), w_scale_layout="blocked"),
        Expect(
            """format must be given, as uint8 w_scale of shape [128, 4] fits both nvfp4 and mxfp4"""
        ),
    ),
    "format_against_dtype": (
        lambda: gemm(w_scale=u8(8, 4).view(E4M3), format="mxfp4"),
        Expect("""w_scale must be float8_e8m0fnu or uint8 for mxfp4, got float8_e4m3fn"""),
    ),
    "format_against_size": (
        lambda: gemm(format="mxfp4"),
        Expect("""w_scale must have shape [8, 2] for mxfp4, got shape [8, 4]"""),
    ),
    "w_scale_dtype": (
        lambda: gemm(w_scale=f32(8, 4)),
        Expect("""w_scale must be float8_e4m3fn, float8_e8m0fnu or uint8, got float32"""),
    ),
    "w_scale_fnuz": (
        lambda: gemm(w_scale=u8(8, 4).view(FNUZ)),
        Expect(
            """w_scale must be float8_e4m3fn, float8_e8m0fnu or uint8, got float8_e4m3fnuz; that type has another bias, so view it as uint8 if its bytes are NVFP4 scales, and convert it to float8_e4m3fn if its values are"""
        ),
    ),
    "w_scale_transposed": (
        lambda: gemm(w_scale=u8(4, 8)),
        Expect(
            """w_scale must have shape [8, 4] for nvfp4 or shape [8, 2] for mxfp4, got shape [4, 8]"""
        ),
    ),
    "w_scale_flat": (
        lambda: gemm(w_scale=u8(32), format="nvfp4"),
        Expect("""w_scale must have shape [8, 4] for nvfp4, got shape [32]"""),
    ),
    "w_scale_not_padded": (
        lambda: gemm(w_scale_layout="blocked"),
        Expect(
            """w_scale must have 512 elements for nvfp4 or 512 elements for mxfp4, got shape [8, 4]"""
        ),
    ),
    "w_scale_tiles_not_contiguous": (
        lambda: gemm(w_scale=u8(4, 128).t(), w_scale_layout="blocked", format="nvfp4"),
        Expect(
            """w_scale must be contiguous in a tiled layout, got shape [128, 4] with strides [1, 128]"""
        ),
    ),
    "w_scale_layout": (
        lambda: gemm(w_scale_layout="swizzled"),
        Expect("""w_scale_layout must be 'row', 'blocked' or 'aiter', got 'swizzled'"""),
    ),
    "w_scale_aiter_nvfp4": (
        lambda: gemm(w_scale=u8(256, 8).view(E4M3), w_scale_layout="aiter"),
        Expect("""w_scale_layout must be 'row' or 'blocked' for nvfp4, got 'aiter'"""),
    ),
    "w_global_scale_dtype": (
        lambda: gemm(w_global_scale=f32().bfloat16()),
        Expect("""w_global_scale must be float32, got bfloat16"""),
    ),
    "w_global_scale_column": (
        lambda: gemm(w_global_scale=f32(8, 1)),
        Expect(
            """w_global_scale must have one element, or broadcast to [8] with as many dimensions, got shape [8, 1]"""
        ),
    ),
    "w_global_scale_bare_slices": (
        lambda: batched(w_global_scale=f32(2)),
        Expect(
            """w_global_scale must have one element, or broadcast to [2, 8] with as many dimensions, got shape [2]"""
        ),
    ),
    "w_global_scale_empty": (
        lambda: gemm(w_global_scale=f32(0)),
        Expect(
            """w_global_scale must have one element, or broadcast to [8] with as many dimensions, got shape [0]"""
        ),
    ),
    "x_global_scale_weight_only": (
        lambda: gemm(x_global_scale=f32()),
        Expect("""x_global_scale must be None for float32 x without quantize_x, got a tensor"""),
    ),
    "x_global_scale_shape": (
        lambda: packed(x_global_scale=f32(8)),
        Expect(
            """x_global_scale must have one element, or broadcast to [3] with as many dimensions, got shape [8]"""
        ),
    ),
    "bias_dtype": (
        lambda: gemm(bias=u8(8)),
        Expect("""bias must have a float dtype, got uint8"""),
    ),
    "bias_shape": (
        lambda: gemm(bias=f32(1, 8)),
        Expect("""bias must have shape [8], got shape [1, 8]"""),
    ),
    "bias_batched_shape": (
        lambda: batched(bias=f32(2, 1, 8)),
        Expect("""bias must have shape [8] or [2, 8], got shape [2, 1, 8]"""),
    ),
    "out_dtype": (
        lambda: gemm(out_dtype=torch.float64),
        Expect("""out_dtype must be bfloat16, float16 or float32, got float64"""),
    ),
    "streams": (
        lambda: gemm(streams=-1),
        Expect("""streams must be 0 or more, got -1"""),
    ),
    "precision": (
        lambda: gemm(precision="FP8"),
        Expect("""precision must be 'exact' or 'fp8', got 'FP8'"""),
    ),
    "precision_with_out": (
        lambda: into(f32(3, 8), precision=""),
        Expect("""precision must be 'exact' or 'fp8', got ''"""),
    ),
    "precision_grouped": (
        lambda: grouped(fp4.grouped_swiglu, precision="bf16"),
        Expect("""precision must be 'exact' or 'fp8', got 'bf16'"""),
    ),
    "precision_with_no_rows": (
        lambda: normed(x=f32(0, 64), precision="fp4"),
        Expect("""precision must be 'exact' or 'fp8', got 'fp4'"""),
    ),
    "out_of_integers": (
        lambda: into(u8(3, 8)),
        Expect("""out must be bfloat16, float16 or float32, got uint8"""),
    ),
    "out_shape": (
        lambda: into(f32(8, 3)),
        Expect("""out must have shape [3, 8], got shape [8, 3]"""),
    ),
    "gemv_out_shape": (
        lambda: gemm(fp4.gemv.out, x=f32(64), out=f32(1, 8)),
        Expect("""out must have shape [8], got shape [1, 8]"""),
    ),
    "out_expanded": (
        lambda: into(f32(8).expand(3, 8)),
        Expect("""out must not overlap itself, got shape [3, 8] with strides [0, 1]"""),
    ),
    "out_rows_overlap": (
        lambda: into(f32(24).as_strided((3, 8), (7, 1))),
        Expect("""out must not overlap itself, got shape [3, 8] with strides [7, 1]"""),
    ),
    "out_inside_x": (
        lambda: into_part_of("x", f32(3, 64), lambda x: x[:, 56:]),
        Expect("""out must not overlap an input, got one that shares memory with x"""),
    ),
    "out_inside_w": (
        lambda: into_part_of("w", u8(8, 32), lambda w: w.view(torch.float32)[5:]),
        Expect("""out must not overlap an input, got one that shares memory with w"""),
    ),
    "out_requires_grad": (
        lambda: into(f32(3, 8).requires_grad_()),
        Expect("""out must not require a gradient, got a tensor that does"""),
    ),
    "out_with_x_that_requires_grad": (
        lambda: into(f32(3, 8), x=f32(3, 64).requires_grad_()),
        Expect(
            """x must not require a gradient when out is given, got a tensor that does; detach it, or call under torch.no_grad()"""
        ),
    ),
    "grouped_x_dtype": (
        lambda: grouped(x=u8(3, 32)),
        Expect("""x must be bfloat16, float16 or float32, got uint8"""),
    ),
    "grouped_x_batched": (
        lambda: grouped(x=f32(2, 3, 64)),
        Expect("""x must have shape [T, K] to match w of shape [2, 8, 32], got shape [2, 3, 64]"""),
    ),
    "grouped_x_columns": (
        lambda: grouped(x=f32(3, 32)),
        Expect("""x must have 64 columns to match w of shape [2, 8, 32], got shape [3, 32]"""),
    ),
    "grouped_w_matrix": (
        lambda: grouped(w=u8(8, 32)),
        Expect("""w must have shape [E, N, K/2], got shape [8, 32]"""),
    ),
    "grouped_w_scale_shape": (
        lambda: grouped(w_scale=u8(8, 4), format="nvfp4"),
        Expect("""w_scale must have shape [2, 8, 4] for nvfp4, got shape [8, 4]"""),
    ),
    "grouped_global_scale_bare_experts": (
        lambda: grouped(w_global_scale=f32(2)),
        Expect(
            """w_global_scale must have one element, or broadcast to [2, 8] with as many dimensions, got shape [2]"""
        ),
    ),
    "grouped_bias_shape": (
        lambda: grouped(bias=f32(3, 8)),
        Expect("""bias must have shape [8] or [2, 8], got shape [3, 8]"""),
    ),
    "grouped_out_dtype": (
        lambda: grouped(out_dtype=torch.int32),
        Expect("""out_dtype must be bfloat16, float16 or float32, got int32"""),
    ),
    "offsets_dtype": (
        lambda: grouped(offsets=u8(2).long()),
        Expect("""offsets must be int32, got int64"""),
    ),
    "offsets_with_a_leading_zero": (
        lambda: grouped(offsets=u8(3).int()),
        Expect("""offsets must have shape [2] to match w of shape [2, 8, 32], got shape [3]"""),
    ),
    "offsets_scalar": (
        lambda: grouped(fp4.grouped_swiglu, offsets=u8().int()),
        Expect("""offsets must have shape [2] to match w of shape [2, 8, 32], got shape []"""),
    ),
    "swiglu_x_fp8": (
        lambda: gemm(fp4.swiglu, x=u8(3, 64).view(E4M3)),
        Expect("""x must be bfloat16, float16 or float32, got float8_e4m3fn"""),
    ),
    "swiglu_x_scalar": (
        lambda: gemm(fp4.swiglu, x=f32()),
        Expect("""x must have shape [..., K] to match w of shape [8, 32], got shape []"""),
    ),
    "swiglu_w_batched": (
        lambda: batched(fp4.swiglu),
        Expect("""w must have shape [2N, K/2], got shape [2, 8, 32]"""),
    ),
    "swiglu_w_odd": (
        lambda: gemm(fp4.swiglu, w=u8(7, 32), w_scale=u8(7, 4)),
        Expect(
            """w must have an even number of rows, a gate and an up for each result, got shape [7, 32]"""
        ),
    ),
    "swiglu_bias_per_result": (
        lambda: gemm(fp4.swiglu, bias=f32(4)),
        Expect("""bias must have shape [8], got shape [4]"""),
    ),
    "grouped_swiglu_w_matrix": (
        lambda: grouped(fp4.grouped_swiglu, w=u8(8, 32)),
        Expect("""w must have shape [E, 2N, K/2], got shape [8, 32]"""),
    ),
    "grouped_swiglu_w_odd": (
        lambda: grouped(fp4.grouped_swiglu, w=u8(2, 7, 32), w_scale=u8(2, 7, 4)),
        Expect(
            """w must have an even number of rows, a gate and an up for each result, got shape [2, 7, 32]"""
        ),
    ),
    "alpha_nan": (
        lambda: gemm(fp4.swiglu, alpha=-math.nan),
        Expect("""alpha must be finite in float32, got nan"""),
    ),
    "alpha_beyond_float32": (
        lambda: gemm(fp4.swiglu, alpha=1e39),
        Expect("""alpha must be finite in float32, got 1e+39"""),
    ),
    "limit_zero": (
        lambda: gemm(fp4.swiglu, limit=0.0),
        Expect("""limit must be above 0 or None, got 0"""),
    ),
    "limit_negative": (
        lambda: grouped(fp4.grouped_swiglu, limit=-7.5),
        Expect("""limit must be above 0 or None, got -7.5"""),
    ),
    "limit_nan": (
        lambda: gemm(fp4.swiglu, limit=math.nan),
        Expect("""limit must be above 0 or None, got nan"""),
    ),
    "up_shift_infinite": (
        lambda: gemm(fp4.swiglu, up_shift=-math.inf),
        Expect("""up_shift must be finite in float32, got -inf"""),
    ),
    "norm_x_packed": (
        lambda: normed(x=u8(3, 32)),
        Expect("""x must be bfloat16, float16 or float32, got uint8"""),
    ),
    "norm_w_batched": (
        lambda: normed(w=u8(2, 8, 32)),
        Expect("""w must have shape [N, K/2], got shape [2, 8, 32]"""),
    ),
    "norm_swiglu_w_batched": (
        lambda: normed(fp4.norm_swiglu, w=u8(2, 8, 32)),
        Expect("""w must have shape [2N, K/2], got shape [2, 8, 32]"""),
    ),
    "norm_swiglu_limit": (
        lambda: normed(fp4.norm_swiglu, limit=0.0),
        Expect("""limit must be above 0 or None, got 0"""),
    ),
    "norm_weight_dtype": (
        lambda: normed(norm_weight=f32(64).double()),
        Expect("""norm_weight must be bfloat16, float16 or float32, got float64"""),
    ),
    "norm_weight_shape": (
        lambda: normed(norm_weight=f32(1, 64)),
        Expect("""norm_weight must have shape [64], got shape [1, 64]"""),
    ),
    "eps_negative": (
        lambda: normed(eps=-1e-6),
        Expect("""eps must be 0 or more, got -1e-06"""),
    ),
    "eps_nan": (
        lambda: normed(fp4.norm_swiglu, eps=math.nan),
        Expect("""eps must be finite in float32, got nan"""),
    ),
    "norm_shift_infinite": (
        lambda: normed(norm_shift=math.inf),
        Expect("""norm_shift must be finite in float32, got inf"""),
    ),
    "residual_dtype": (
        lambda: gemm(fp4.gemm_add, residual=u8(3, 8)),
        Expect("""residual must be bfloat16, float16 or float32, got uint8"""),
    ),
    "residual_shape": (
        lambda: gemm(fp4.gemm_add, residual=f32(8)),
        Expect("""residual must have shape [3, 8], got shape [8]"""),
    ),
    "gemm_add_w_batched": (
        lambda: batched(fp4.gemm_add, residual=f32(2, 3, 8)),
        Expect("""w must have shape [N, K/2], got shape [2, 8, 32]"""),
    ),
    "quantize_dtype": (
        lambda: fp4.quantize(u8(32), "nvfp4"),
        Expect("""x must be bfloat16, float16 or float32, got uint8"""),
    ),
    "quantize_scalar": (
        lambda: fp4.quantize(f32(), "nvfp4"),
        Expect("""x must have at least 1 dimension, got shape []"""),
    ),
    "quantize_format": (
        lambda: fp4.quantize(f32(32), "int4"),
        Expect("""format must be 'nvfp4' or 'mxfp4', got 'int4'"""),
    ),
    "quantize_part_of_a_block": (
        lambda: fp4.quantize(f32(2, 48), "mxfp4"),
        Expect("""x must have K a multiple of 32 for mxfp4, got K = 48"""),
    ),
    "quantize_nvfp4_rule": (
        lambda: fp4.quantize(f32(32), "nvfp4", rule="even"),
        Expect("""rule must be 'max' or 'search' for nvfp4, got 'even'"""),
    ),
    "quantize_mxfp4_rule": (
        lambda: fp4.quantize(f32(32), "mxfp4", rule="max"),
        Expect("""rule must be 'even', 'floor', 'rceil' or 'search' for mxfp4, got 'max'"""),
    ),
    "quantize_layout": (
        lambda: fp4.quantize(f32(32), "mxfp4", scale_layout="column"),
        Expect("""scale_layout must be 'row', 'blocked' or 'aiter', got 'column'"""),
    ),
    "quantize_aiter_nvfp4": (
        lambda: fp4.quantize(f32(32), "nvfp4", scale_layout="aiter"),
        Expect("""scale_layout must be 'row' or 'blocked' for nvfp4, got 'aiter'"""),
    ),
    "quantize_global_scale": (
        lambda: fp4.quantize(f32(2, 32), "nvfp4", f32(32)),
        Expect(
            """global_scale must have one element, or broadcast to [2] with as many dimensions, got shape [32]"""
        ),
    ),
    "dequantize_codes_dtype": (
        lambda: fp4.dequantize(u8(2, 16).view(torch.int8), u8(2, 2)),
        Expect("""codes must be uint8 or float4_e2m1fn_x2, got int8"""),
    ),
    "dequantize_scalar": (
        lambda: fp4.dequantize(u8(), u8()),
        Expect("""codes must have at least 1 dimension, got shape []"""),
    ),
    "dequantize_part_of_a_block": (
        lambda: fp4.dequantize(u8(2, 4), u8(2, 1)),
        Expect("""codes must have K a multiple of 16 for nvfp4, got K = 8"""),
    ),
    "dequantize_scale_shape": (
        lambda: fp4.dequantize(u8(2, 16), u8(2, 3)),
        Expect(
            """scale must have shape [2, 2] for nvfp4 or shape [2, 1] for mxfp4, got shape [2, 3]"""
        ),
    ),
    "dequantize_ambiguous": (
        lambda: fp4.dequantize(u8(2, 16), u8(512), scale_layout="blocked"),
        Expect("""format must be given, as uint8 scale of shape [512] fits both nvfp4 and mxfp4"""),
    ),
    "dequantize_global_scale": (
        lambda: fp4.dequantize(u8(2, 16), u8(2, 2), f32().double()),
        Expect("""global_scale must be float32, got float64"""),
    ),
    "dequantize_dtype": (
        lambda: fp4.dequantize(u8(2, 16), u8(2, 2), dtype=E4M3),
        Expect("""dtype must be bfloat16, float16 or float32, got float8_e4m3fn"""),
    ),
}


@pytest.mark.parametrize("name", REFUSALS)
@pytest.mark.parametrize(
    "kernel", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda), "fake", "meta"]
)
def test_refusal(kernel, name):
    call, expected = REFUSALS[name]
    mode = FakeTensorMode() if kernel == "fake" else torch.device(kernel)
    with mode, pytest.raises(ValueError, match="must") as refusal:
        call()
    expected.assert_expected(str(refusal.value))


@pytest.mark.parametrize(
    "name", ["w", "w_scale", "x_scale", "w_global_scale", "x_global_scale", "bias", "out"]
)
@pytest.mark.parametrize("other", ["meta", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def test_tensor_on_another_device(name, other):
    tensors = {"x": u8(3, 32), "w": u8(8, 32), "w_scale": u8(8, 4), "x_scale": u8(3, 4)}
    tensors |= {"w_global_scale": f32(), "x_global_scale": f32(), "bias": f32(8), "out": f32(3, 8)}
    moved = {key: tensor if key == name else tensor.to(other) for key, tensor in tensors.items()}
    with pytest.raises(ValueError, match=f"^{name} must be on the device of x, {other}, got cpu$"):
        fp4.gemm.out(**moved)


@pytest.mark.parametrize("other", ["meta", pytest.param("cuda:0", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    ("call", "name", "tensor"),
    [
        (grouped, "offsets", u8(2).int()),
        (normed, "norm_weight", f32(64)),
        (partial(gemm, fp4.gemm_add), "residual", f32(3, 8)),
    ],
    ids=["offsets", "norm_weight", "residual"],
)
def test_tensor_left_on_the_host(other, call, name, tensor):
    message = f"^{name} must be on the device of x, {other}, got cpu$"
    with torch.device(other), pytest.raises(ValueError, match=message):
        call(**{name: tensor})


@pytest.mark.parametrize("name", ["x", "w", "out"])
def test_tensor_whose_storage_was_freed(device, name):
    with torch.device(device):
        tensors = {"x": f32(3, 64), "w": u8(8, 32), "out": f32(3, 8)}
        tensors[name].untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="whose storage was freed"):
            into(**tensors)


def test_calls_keep_no_reference_to_their_arguments():
    x, bias = f32(3, 64), f32(8)
    before = [(each._use_count(), sys.getrefcount(each)) for each in (x, bias)]
    gemm(x=x, bias=bias)
    with pytest.raises(ValueError, match="format"):
        gemm(x=x, bias=bias, format="fp4")
    assert [(each._use_count(), sys.getrefcount(each)) for each in (x, bias)] == before
