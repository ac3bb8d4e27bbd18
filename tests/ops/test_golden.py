"""The ops against bytes that other libraries and the contests' own code produced."""

import pytest
import torch
from vocabulary import assert_equal, each_golden_vector

import torch_fp4
from torch_fp4 import contest, layouts

fp4 = torch.ops.fp4


def without_negative_zero(codes):
    nibbles = torch.stack([codes & 15, codes >> 4])
    return nibbles.masked_fill(nibbles == 8, 0)


@each_golden_vector
def test_nvfp4_is_modelopts(load_golden, device, vector):
    data = load_golden(f"quantize/{vector}", device)
    quantized = torch_fp4.quantize(data["input"], "nvfp4")
    assert_equal(quantized.global_scale.view(1), data["nvfp4.modelopt.global_scale"])
    assert_equal(quantized.scale, data["nvfp4.modelopt.scales"])
    # ModelOpt drops the sign of -0.0.
    expected = without_negative_zero(data["nvfp4.modelopt.packed"])
    assert_equal(without_negative_zero(quantized.codes), expected)
    assert_equal(quantized.dequantize(), data["nvfp4.modelopt.dequant"])


@each_golden_vector
@pytest.mark.parametrize(
    ("rule", "producer"),
    [
        (None, "aiter"),
        ("even", "torchao_even"),
        ("floor", "torchao_floor"),
        ("rceil", "torchao_rceil"),
    ],
)
def test_mxfp4_rules(load_golden, device, vector, rule, producer):
    data = load_golden(f"quantize/{vector}", device)
    codes, scale = fp4.quantize(data["input"], "mxfp4", rule=rule)
    if (vector, rule) == ("scale_boundaries_fp32", "rceil"):
        # torchao goes through a float32 log2 and misses some boundaries. This producer is exact,
        # but rounds ties away from zero, so only its scales compare.
        assert_equal(scale, data["mxfp4.triton_kernels.scales"])
        return
    expected = data[f"mxfp4.{producer}.packed"], data[f"mxfp4.{producer}.scales"]
    assert_equal((codes, scale), expected)
    assert_equal(fp4.dequantize(*expected), data[f"mxfp4.{producer}.dequant"].float())


@each_golden_vector
@pytest.mark.parametrize("producer", ["nvfp4.torchao", "nvfp4.torchao_single_level"])
def test_dequantize_nvfp4(load_golden, device, vector, producer):
    data = load_golden(f"quantize/{vector}", device)
    tensors = (data.get(f"{producer}.{key}") for key in ("packed", "scales", "global_scale"))
    assert_equal(fp4.dequantize(*tensors), data[f"{producer}.dequant"])


@pytest.mark.parametrize("shape", ["1x1", "5x3", "96x90", "128x4", "130x10", "257x17"])
@pytest.mark.parametrize(("layout", "key"), [("blocked", "blocked"), ("aiter", "aiter_shuffled")])
def test_scale_layouts(load_golden, device, shape, layout, key):
    data = load_golden("layout/scales", device)
    row_major, tiled = data[f"{shape}.row_major"], data[f"{shape}.{key}"]
    assert_equal(layouts.from_row(row_major, layout).view(tiled.shape), tiled)
    assert_equal(layouts.to_row(tiled, layout, *row_major.shape), row_major)


@pytest.mark.parametrize("shape", ["16x32", "48x96", "64x256", "2x32x64"])
def test_shuffled_codes(load_golden, device, shape):
    """Multiplying by the identity reads the weight back."""
    data = load_golden("layout/weights", device)
    codes, shuffled = data[f"{shape}.row_major"], data[f"{shape}.aiter_shuffled"]
    k = 2 * codes.shape[-1]
    scale = codes.new_full((*codes.shape[:-1], k // 32), 127)
    identity = torch.eye(k, device=device).expand(*codes.shape[:-2], k, k)
    values = fp4.gemm(identity, shuffled, scale, w_layout="aiter").mT
    assert_equal(values, fp4.dequantize(codes, scale))


def assert_within_rounding(actual, exact, magnitude):
    bound = torch.finfo(actual.dtype).eps / 2 * exact.abs() + 2**-12 * magnitude
    assert ((actual - exact).abs() <= bound).all()


@pytest.mark.parametrize("name", ["m128_k320_l1", "m256_k256_l2"])
def test_nvfp4_gemv(load_golden, device, name):
    data = load_golden(f"contest/nvfp4_gemv_{name}", device)
    c = torch.zeros_like(data["c"]).permute(1, 2, 0)
    inputs = (
        *(data[key].view(torch.float4_e2m1fn_x2).permute(1, 2, 0) for key in ("a", "b")),
        *(data[key].view(torch.float8_e4m3fn).permute(1, 2, 0) for key in ("sfa", "sfb")),
        *(
            data[key].view(torch.float8_e4m3fn).permute(3, 4, 1, 5, 2, 0)
            for key in ("sfa_permuted", "sfb_permuted")
        ),
        c,
    )
    result = contest.nvfp4_gemv(inputs).permute(2, 0, 1)
    assert_within_rounding(result, data["c_float64"], data["c_abs_sum"])
    torch.testing.assert_close(result, data["c"], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["m5_n64_k192", "m8_n128_k512"])
def test_mxfp4_mm(load_golden, device, name):
    data = load_golden(f"contest/mxfp4_mm_{name}", device)
    result = contest.mxfp4_mm([data[key] for key in ("A", "B", "B_q", "B_shuffle", "B_scale_sh")])
    assert_within_rounding(result, data["C_float64"], data["C_abs_sum"])
    torch.testing.assert_close(result, data["C"], rtol=1e-2, atol=1e-2)
    assert_equal(fp4.quantize(data["A"], "mxfp4"), (data["A_q"], data["A_scale"]))
