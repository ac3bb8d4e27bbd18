"""The reference against other libraries' bytes, and the checker against wrong results."""

import dataclasses
import math

import pytest
import torch
from vocabulary import assert_equal, each_golden_vector

from torch_fp4._testing import reference
from torch_fp4._testing.cases import Case, Operands


def test_tables_and_encoders_match_ml_dtypes(load_golden):
    data = load_golden("quantize/codec")
    for name, table in ("e2m1", reference.E2M1), ("e4m3", reference.E4M3), ("e8m0", reference.E8M0):
        assert_equal(torch.tensor(table), data[f"{name}.decode"])
    for name, encode in ("e2m1", reference.encode_e2m1), ("e4m3", reference.encode_e4m3):
        assert_equal(encode(data[f"{name}.encode.input"]), data[f"{name}.encode.code"])


@each_golden_vector
def test_nvfp4_matches_modelopt(load_golden, vector):
    data = load_golden(f"quantize/{vector}")
    x = data["input"]
    global_scale = reference.nvfp4_global_scale(x)
    assert_equal(global_scale.reshape(1), data["nvfp4.modelopt.global_scale"])

    # ModelOpt drops the sign of an exact zero.
    codes, scale = reference.quantize(x.masked_fill(x == 0, 0), "nvfp4", global_scale)
    assert_equal(scale, data["nvfp4.modelopt.scales"])
    assert_equal(codes, data["nvfp4.modelopt.packed"])
    values = reference.dequantize(codes, scale, "nvfp4", global_scale)
    torch.testing.assert_close(values, data["nvfp4.modelopt.dequant"].double(), rtol=2**-23, atol=0)


@each_golden_vector
@pytest.mark.parametrize(
    ("rule", "producer"),
    [("even", "aiter"), ("floor", "torchao_floor"), ("rceil", "torchao_rceil")],
)
def test_mxfp4_matches_its_producer(load_golden, vector, rule, producer):
    data = load_golden(f"quantize/{vector}")
    codes, scale = reference.quantize(data["input"], "mxfp4", rule=rule)
    if (vector, rule) == ("scale_boundaries_fp32", "rceil"):
        # torchao's float32 log2 misses some boundaries; triton_kernels has the exact rule.
        assert_equal(scale, data["mxfp4.triton_kernels.scales"])
        return
    assert_equal(scale, data[f"mxfp4.{producer}.scales"])
    assert_equal(codes, data[f"mxfp4.{producer}.packed"])
    values = reference.dequantize(codes, scale, "mxfp4")
    assert_equal(values, data[f"mxfp4.{producer}.dequant"].double())


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_a_block_that_is_not_finite_gets_the_nan_scale_and_zero_codes(format, poison):
    x = torch.full((2, reference.BLOCK_SIZE[format]), -6.0)
    x[0, 3] = poison
    codes, scale = reference.quantize(x, format)
    assert reference.decode_scales(scale, format).isnan().tolist() == [[True], [False]]
    assert codes[0].eq(0).all()
    assert codes[1].eq(0xFF).all()


@pytest.mark.parametrize("shape", ["1x1", "5x3", "96x90", "128x4", "130x10", "257x17"])
@pytest.mark.parametrize(("layout", "key"), [("blocked", "blocked"), ("aiter", "aiter_shuffled")])
def test_scale_layouts(load_golden, shape, layout, key):
    data = load_golden("layout/scales")
    expected = data[f"{shape}.{key}"].flatten()
    actual = reference.swizzle_scales(data[f"{shape}.row_major"], layout, padding=0xFF)
    assert_equal(actual.flatten(), expected.masked_fill(expected == 0, 0xFF))


@pytest.mark.parametrize("shape", ["16x32", "48x96", "64x256", "2x32x64"])
def test_aiter_weight_layout(load_golden, shape):
    data = load_golden("layout/weights")
    actual = reference.swizzle_codes(data[f"{shape}.row_major"], "aiter")
    assert_equal(actual, data[f"{shape}.aiter_shuffled"])


def test_expected_value_of_the_gemv_contest(load_golden):
    data = load_golden("contest/nvfp4_gemv_m256_k256_l2")
    case = Case("nvfp4", 1, 256, 256, 2, x="packed", op="gemv", out_dtype=torch.float16)
    x, x_scale = data["b"][:, 0], data["sfb"][:, 0]
    operands = Operands(case, x, data["a"], data["sfa"], x_scale, None, None, None)
    torch.testing.assert_close(operands.expected, data["c_float64"].squeeze(-1))
    operands.assert_close(data["c"].squeeze(-1))


def test_expected_value_of_the_mm_contest(load_golden):
    data = load_golden("contest/mxfp4_mm_m5_n64_k192")
    case = Case("mxfp4", 5, 64, 192, quantize_x=True, w_layout="aiter", w_scale_layout="aiter")
    operands = Operands(case, data["A"], data["B_q"], data["B_scale"], None, None, None, None)
    torch.testing.assert_close(operands.expected, data["C_float64"])
    operands.assert_close(data["C"])
    assert_equal(operands.arguments()["w"], data["B_shuffle"])
    assert_equal(operands.arguments()["w_scale"], data["B_scale_sh"])


@pytest.mark.parametrize("kind", ["tensor", "row", "slice", "shared_row"])
def test_global_scales_and_bias_reach_the_expected_value(kind):
    case = Case(
        "nvfp4", 3, 5, 32, 2, "packed", w_global_scale=kind, x_global_scale=kind, bias="row"
    )
    full = case.build()
    bare = dataclasses.replace(full, w_global_scale=None, x_global_scale=None, bias=None)
    scaled = bare.expected * full.x_global_scale.expand(2, 3)[:, :, None]
    scaled *= full.w_global_scale.expand(2, 5)[:, None, :]
    torch.testing.assert_close(full.expected, scaled + full.bias[:, None, :])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_checker_accepts_rounding_and_nothing_more(dtype):
    operands = Case("mxfp4", 4, 40, 2048, out_dtype=dtype).build()
    w = reference.dequantize(operands.w, operands.w_scale, "mxfp4")
    result = (operands.x.float() @ w.float().T).to(dtype)
    operands.assert_close(result)

    for wrong_value in result[2, 7] * 1.02, math.nan:
        wrong = result.clone()
        wrong[2, 7] = wrong_value
        with pytest.raises(AssertionError, match=r"mxfp4-4x40x2048.*1 of 160 .* at \[2, 7\]"):
            operands.assert_close(wrong)
    with pytest.raises(AssertionError, match=r"got torch\.float64"):
        operands.assert_close(operands.expected)


def test_the_checker_wants_a_nan_where_one_is_due():
    clean = Case("nvfp4", 2, 3, 32).build()
    poisoned = dataclasses.replace(clean, w_scale=clean.w_scale.clone())
    poisoned.w_scale[1, 0] = 0x7F
    poisoned.assert_close(poisoned.expected.bfloat16())
    with pytest.raises(AssertionError, match="2 of 6"):
        poisoned.assert_close(clean.expected.bfloat16())


@pytest.mark.parametrize("shape", [(0, 3, 32), (2, 0, 32), (2, 3, 0), (2, 3, 32, 0)])
def test_empty_cases(shape):
    operands = Case("mxfp4", *shape, quantize_x=True, w_scale_layout="aiter").build()
    assert operands.expected.shape == (*shape[3:], *shape[:2])
    assert operands.arguments()["w_scale"].ne(0xFF).sum() == operands.w_scale.numel()
