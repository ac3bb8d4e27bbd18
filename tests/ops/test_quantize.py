"""fp4::quantize, fp4::dequantize and torch_fp4.quantize against the reference, byte for byte."""

import math

import pytest
import torch
from vocabulary import (
    FLOAT_DTYPES,
    FORMATS,
    SCALE_DTYPE,
    assert_all,
    assert_equal,
    each_format,
    each_layout,
)

import torch_fp4
from torch_fp4._testing import reference

fp4 = torch.ops.fp4
each_dtype = pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
each_rule = pytest.mark.parametrize(
    ("format", "rule"), [(format, rule) for format in FORMATS for rule in reference.RULES[format]]
)
SHAPES = [(64,), (1, 32), (130, 352), (3, 5, 96), (2, 2, 3, 32), (0, 32), (0, 3, 32), (3, 0)]


def spread(*shape, device, octaves=8):
    """Random values whose rows differ widely in magnitude."""
    exponents = octaves * (2 * torch.rand(*shape[:-1], 1, device=device) - 1)
    return torch.randn(shape, device=device) * exponents.exp2()


def laid_out(scale, layout, padding=0):
    if layout == "row":
        return scale
    return reference.swizzle_scales(torch.atleast_2d(scale), layout, padding)


@each_rule
@each_dtype
@pytest.mark.parametrize("global_shape", [None, (), (2, 1), (1, 70), (2, 70)])
def test_bytes(device, format, rule, dtype, global_shape):
    x = spread(2, 70, 160, device=device, octaves=12).to(dtype)
    global_scale = None if global_shape is None else 0.01 + torch.rand(global_shape, device=device)
    expected = reference.quantize(x, format, global_scale, rule)
    assert_equal(fp4.quantize(x, format, global_scale, rule=rule), expected)


@each_rule
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value(device, format, rule, dtype):
    """In order, each value meets its neighbours; alone, it decides its block's scale."""
    values = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype)
    alone = torch.nn.functional.pad(values[::3, None], (3, 28))
    for x in (values.view(-1, 64), alone):
        assert_equal(fp4.quantize(x, format, rule=rule), reference.quantize(x, format, rule=rule))


@each_layout
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shapes_and_zero_padding(device, format, layout, shape):
    x = spread(*shape, device=device)
    codes, scale = reference.quantize(x, format)
    assert_equal(fp4.quantize(x, format, scale_layout=layout), (codes, laid_out(scale, layout)))


@each_format
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_block_that_is_not_finite(device, format, value):
    block = reference.BLOCK_SIZE[format]
    x = torch.full((3, block), 6.0, device=device)
    x[1, 7] = value
    codes, scale = fp4.quantize(x.flatten(), format)
    assert scale[1] == reference.NAN_SCALE[format]
    assert_all(codes.view(3, -1), [[0x77], [0], [0x77]])
    assert_all(fp4.dequantize(codes, scale).view(3, -1), [[6], [math.nan], [6]])


@each_format
def test_zero_keeps_its_sign(device, format):
    x = torch.zeros(2, 32, device=device)
    x[:, 1], x[1, 2], x[1, 3] = -0.0, -0.01, 6
    values = fp4.dequantize(*fp4.quantize(x, format))
    assert_equal(values.signbit(), x.signbit())


@each_layout
@each_dtype
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_dequantize(device, format, layout, dtype, shape):
    codes, scale = reference.quantize(spread(*shape, device=device), format)
    # Few bits, so that float32 holds the product and one rounding remains.
    global_scale = torch.randint(1, 256, shape[:-1], device=device) / 128
    stored = laid_out(scale, layout, reference.NAN_SCALE[format])
    values = fp4.dequantize(
        codes, stored, global_scale, format=format, scale_layout=layout, dtype=dtype
    )
    assert values.is_contiguous()
    assert_equal(values, reference.dequantize(codes, scale, format, global_scale).to(dtype))


@each_format
def test_dequantize_every_code_with_every_scale(device, format):
    every_byte = torch.arange(256, device=device).to(torch.uint8)
    codes = every_byte.repeat(256, 1)
    scale = every_byte[:, None].repeat(1, 512 // reference.BLOCK_SIZE[format])
    values = fp4.dequantize(codes.view(torch.float4_e2m1fn_x2), scale.view(SCALE_DTYPE[format]))
    assert_equal(values, reference.dequantize(codes, scale, format).float())


@each_rule
@each_dtype
def test_quantized(device, format, rule, dtype):
    x = spread(2, 9, 64, device=device, octaves=2).to(dtype).requires_grad_()
    quantized = torch_fp4.quantize(x, format, rule=rule)
    x = x.detach()
    global_scale = reference.nvfp4_global_scale(x) if format == "nvfp4" else None
    assert quantized.format == format
    assert_equal(quantized.global_scale, global_scale)
    expected = reference.quantize(x, format, global_scale, rule)
    assert_equal((quantized.codes, quantized.scale), expected)

    values = quantized.dequantize(dtype)
    assert (values.dtype, values.requires_grad) == (dtype, False)
    assert quantized.dequantize().dtype == torch.float32
    assert (values - x).float().norm() < 0.15 * x.float().norm()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([], 1),
        ([0.0], 1),
        ([math.nan], 1),
        ([1e-44], 1),
        ([-5376.0, 1.0], 2),
        ([math.nan, -math.inf, math.inf, 1344.0], 0.5),
    ],
)
def test_nvfp4_global_scale(device, values, expected):
    x = torch.tensor(values, device=device).unsqueeze(-1).expand(-1, 16)
    assert_equal(torch_fp4.quantize(x, "nvfp4").global_scale, x.new_tensor(expected))


def test_quantized_refuses_what_the_op_refuses():
    with pytest.raises(ValueError, match="x must be bfloat16, float16 or float32, got int64"):
        torch_fp4.quantize(torch.arange(32), "nvfp4")
    with pytest.raises(ValueError, match="format must be 'nvfp4' or 'mxfp4', got 'fp4'"):
        torch_fp4.quantize(torch.ones(32), "fp4")


def test_quantized_refuses_other_types():
    with pytest.raises(ValueError, match="x must be a tensor, got ndarray"):
        torch_fp4.quantize(torch.ones(32).numpy(), "nvfp4")
    with pytest.raises(ValueError, match="format must be 'nvfp4' or 'mxfp4', got 'None'"):
        torch_fp4.quantize(torch.ones(32), None)
