"""The "search" rule. Its bytes may change, so these tests hold it to its errors, in float64."""

import math

import pytest
import torch
from vocabulary import FLOAT_DTYPES, assert_equal, each_format, each_layout

import torch_fp4
from torch_fp4._testing import reference

fp4 = torch.ops.fp4
STEPS = {"nvfp4": range(-2, 7), "mxfp4": range(-1, 2)}
FINITE_NONZERO_SCALES = {"nvfp4": (1, 0x7E), "mxfp4": (0, 0xFE)}


def spread(*shape, device, octaves=6):
    """Heavy-tailed values whose rows differ widely in magnitude."""
    exponents = octaves * (2 * torch.rand(*shape[:-1], 1) - 1)
    return (torch.distributions.StudentT(4).sample(shape) * exponents.exp2()).to(device)


def encode(x, scale, format, global_scale=None):
    """The nearest codes under the given scale bytes."""
    divisor = reference.decode_scales(scale, format).float() * reference.per_row(global_scale, x)
    blocks = x.float().reshape(*scale.shape, -1)
    codes = reference.encode_e2m1(blocks / divisor.unsqueeze(-1)).flatten(-2)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def block_errors(x, codes, scale, format, global_scale=None):
    error = reference.dequantize(codes, scale, format, global_scale) - x.double()
    return error.square().reshape(*scale.shape, -1).sum(-1)


def check_search(x, format, global_scale=None):
    codes, scale = fp4.quantize(x, format, global_scale, rule="search")
    assert_equal(codes, encode(x, scale, format, global_scale))
    errors = block_errors(x, codes, scale, format, global_scale)

    default_codes, default_scale = reference.quantize(x, format, global_scale)
    assert (errors <= block_errors(x, default_codes, default_scale, format, global_scale)).all()
    for step in STEPS[format]:
        rival = (default_scale.int() + step).clamp(*FINITE_NONZERO_SCALES[format]).byte()
        rival_codes = encode(x, rival, format, global_scale)
        assert (errors <= 1.001 * block_errors(x, rival_codes, rival, format, global_scale)).all()


@each_format
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("global_shape", [None, (), (2, 35)])
def test_no_nearby_scale_is_better(device, format, dtype, global_shape):
    x = spread(2, 35, 352, device=device).to(dtype)
    global_scale = None if global_shape is None else 0.1 + torch.rand(global_shape, device=device)
    check_search(x, format, global_scale)


def test_odd_number_of_nvfp4_blocks(device):
    check_search(spread(9, 48, device=device), "nvfp4")


@each_format
def test_negative_global_scale(device, format):
    check_search(spread(9, 64, device=device), format, torch.tensor(-0.3, device=device))


@pytest.mark.parametrize(
    ("format", "exponents"), [("nvfp4", range(-16, 16)), ("mxfp4", range(-132, 125))]
)
def test_every_scale_up_to_both_ends(device, format, exponents):
    magnitudes = torch.tensor([2.0**exponent for exponent in exponents], dtype=torch.float64)
    x = (torch.randn(len(exponents), 256) * magnitudes.unsqueeze(-1)).float()
    check_search(x.to(device), format)


@each_format
@pytest.mark.parametrize("value", [0.0, -0.0, math.nan, math.inf, -math.inf])
def test_special_blocks_are_as_for_the_default_rule(device, format, value):
    x = torch.zeros(2, 64, device=device)
    x[:, 7] = value
    assert_equal(fp4.quantize(x, format, rule="search"), reference.quantize(x, format))


@each_format
@pytest.mark.parametrize("value", [0.0, math.nan, math.inf])
def test_special_global_scales_are_as_for_the_default_rule(device, format, value):
    x, global_scale = torch.randn(4, 64, device=device), torch.tensor(value, device=device)
    expected = fp4.quantize(x, format, global_scale)
    assert_equal(fp4.quantize(x, format, global_scale, rule="search"), expected)


def test_finds_a_scale_that_makes_a_block_exact(device):
    x = torch.tensor([4.0, -3.0, 1.5, 0.5] * 4, device=device)
    assert not torch.equal(fp4.dequantize(*fp4.quantize(x, "nvfp4")), x)
    assert_equal(fp4.dequantize(*fp4.quantize(x, "nvfp4", rule="search")), x)


@each_layout
def test_scale_layouts(device, format, layout):
    x = spread(3, 130, 96, device=device)
    codes, scale = fp4.quantize(x, format, rule="search")
    expected = (codes, reference.swizzle_scales(scale, layout))
    assert_equal(fp4.quantize(x, format, rule="search", scale_layout=layout), expected)


@pytest.mark.parametrize(("format", "ratio"), [("nvfp4", 0.75), ("mxfp4", 0.999)])
def test_gain_on_gaussian_weights(device, format, ratio):
    """In NVFP4 most of these blocks lie near the top scale, so the gain needs the headroom."""
    x = torch.randn(256, 1024).clamp(-2.5, 2.5) if format == "nvfp4" else torch.randn(256, 1024)
    x = x.to(device)
    searched, default = (
        (torch_fp4.quantize(x, format, rule=rule).dequantize() - x).square().sum()
        for rule in ("search", None)
    )
    assert searched < ratio * default


@pytest.mark.cuda
@each_format
def test_devices_agree(format):
    x, global_scale = spread(512, 1024, device="cpu"), torch.tensor(0.37)
    on_gpu = fp4.quantize(x.cuda(), format, global_scale.cuda(), rule="search")
    on_cpu = fp4.quantize(x, format, global_scale, rule="search")
    assert_equal(tuple(tensor.cpu() for tensor in on_gpu), on_cpu)
