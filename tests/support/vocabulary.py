"""The axes that tests vary, and operands whose results can be worked out by hand."""

import dataclasses

import pytest
import torch

from torch_fp4._testing import reference

FORMATS = ("nvfp4", "mxfp4")
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
FORMATS_AND_LAYOUTS = [
    (format, layout) for format in FORMATS for layout in reference.SCALE_LAYOUTS[format]
]
# Each kind of x, as arguments of `Case`.
WEIGHT_ONLY_KINDS = {name: {"x": name} for name in ("bfloat16", "float16", "float32")}
NARROW_KINDS = {
    "quantize_x": {"x": "bfloat16", "quantize_x": True},
    "packed": {"x": "packed"},
    "fp8": {"x": "fp8"},
}
KINDS = WEIGHT_ONLY_KINDS | NARROW_KINDS
# The other product ops, as arguments of a `Case` of at least 61 rows.
GROUPS = (3, 0, 17, 1, 40)
GROUPED_AND_GATED = {
    "grouped_gemm": {"group_sizes": GROUPS},
    "swiglu": {"gate": "halves"},
    "grouped_swiglu": {"group_sizes": GROUPS, "gate": "gpt-oss"},
}

UNIT_CODES = 0x22
UNIT_SCALE = {"nvfp4": 0x38, "mxfp4": 127}
SCALE_DTYPE = {"nvfp4": torch.float8_e4m3fn, "mxfp4": torch.float8_e8m0fnu}

each_format = pytest.mark.parametrize("format", FORMATS)
each_layout = pytest.mark.parametrize(("format", "layout"), FORMATS_AND_LAYOUTS)
each_m = pytest.mark.parametrize("m", [1, 7, 40, 300])  # back ends choose a kernel mostly by M
each_golden_vector = pytest.mark.parametrize(
    "vector",
    [
        "gaussian_bf16",
        "gaussian_fp16",
        "gaussian_fp32",
        "heavy_tailed_bf16",
        "huge_bf16",
        "near_ties_fp32",
        "order_sensitive_bf16",
        "real_weights_bf16",
        "scale_boundaries_fp32",
        "ties_bf16",
        "tiny_fp32",
        "wide_range_bf16",
        "zero_blocks_bf16",
    ],
)


def each_of(kinds):
    return pytest.mark.parametrize("kind", kinds.values(), ids=kinds)


each_kind = each_of(KINDS)


def unit(case, device):
    """Operands in which every element of x and w is 1, so that y = K."""
    operands = case.build(device)
    operands.w.fill_(UNIT_CODES)
    operands.w_scale.fill_(UNIT_SCALE[case.format])
    if case.x == "packed":
        operands.x.fill_(UNIT_CODES)
        operands.x_scale.fill_(UNIT_SCALE[case.format])
        return operands
    ones = torch.ones(operands.x.shape, device=device).to(operands.x.dtype)
    return dataclasses.replace(operands, x=ones)


def check(case, device):
    operands = case.build(device)
    operands.assert_close(operands.run())


def run_into(out, operands, **overrides):
    """Calls the .out form of the operands' op."""
    arguments = operands.arguments() | overrides
    del arguments["out_dtype"]
    return getattr(torch.ops.fp4, operands.case.op).out(**arguments, out=out)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_all(actual, value):
    """Every element equals `value`, a number or something that broadcasts."""
    expected = torch.as_tensor(value, dtype=torch.float64, device=actual.device)
    assert_equal(actual.double(), expected.expand(actual.shape))
