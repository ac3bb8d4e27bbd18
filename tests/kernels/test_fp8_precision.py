"""What `precision="fp8"` costs in accuracy where Hopper uses it, and what it must leave alone."""

import dataclasses

import pytest
import torch
from vocabulary import assert_equal, each_format

import torch_fp4
from torch_fp4._native import planner
from torch_fp4._testing import fp8_roundings, reference
from torch_fp4._testing.cases import Case
from torch_fp4._testing.experts import ACTIVATIONS, ExpertsCase


@pytest.fixture
def hopper():
    if planner.current_card().capability != 90:
        pytest.skip("only Hopper rounds")


def relative_error(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())


def test_the_reference_rounds_as_torch_does():
    x = torch.randn(5, 64, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    factor = torch.tensor(448.0) / x.abs().amax(1, keepdim=True)
    expected = (x * factor).to(torch.float8_e4m3fn).double() / factor
    assert_equal(fp8_roundings.round_x(x), expected)
    # Under the scale 1.125, the code 6 is 6.75, which lies between 6.5 and 7. The code 4 is exact.
    codes, scale = torch.full((1, 8), 0x67).byte(), torch.tensor([[0x39]]).byte()
    assert fp8_roundings.round_weight(codes, scale, "nvfp4")[0, :2].tolist() == [7, 4.5]


@pytest.mark.cuda
@each_format
@pytest.mark.parametrize("k", [512, 4096, 32768])
@pytest.mark.parametrize("size", [1e-4, 1, 1e3])
def test_gaussian_operands_keep_the_promise(hopper, format, k, size):
    torch.manual_seed(0)
    w = torch_fp4.quantize(size * torch.randn(2048, k, device="cuda"), format)
    x = torch.randn(2048, k, device="cuda").div(size).bfloat16()
    expected = x.double() @ reference.dequantize(w.codes, w.scale, format, w.global_scale).T
    options = {"precision": "fp8", "out_dtype": torch.float32}
    with planner.force("wgmma_lossy k_split=1"):
        y = torch.ops.fp4.gemm(x, w.codes, w.scale, None, w.global_scale, **options)
    assert 1e-2 < relative_error(y, expected) <= 4.5e-2


@pytest.mark.cuda
@each_format
@pytest.mark.parametrize("k", [4096, 4096 + 128, 14336, 65536])
def test_terms_of_one_sign_keep_adding_up(hopper, format, k):
    """A short accumulator stops growing at 2^14 times its terms."""
    w = torch_fp4.quantize(torch.ones(384, k, device="cuda"), format)
    x = torch.ones(512, k, device="cuda").bfloat16()
    expected = fp8_roundings.round_weight(w.codes, w.scale, format).sum(1)
    expected *= 1 if w.global_scale is None else w.global_scale
    for kernel in planner.kernels(planner.current_card()):
        if "lossy" in kernel:
            with planner.force(f"{kernel} k_split=1"):
                y = torch.ops.fp4.gemm(x, w.codes, w.scale, None, w.global_scale, precision="fp8")
            assert (y / expected - 1).abs().max() < 0.085, kernel


@pytest.mark.cuda
@each_format
@pytest.mark.parametrize(("hidden", "intermediate"), [(4224, 544), (544, 4224)])
def test_experts_round_only_the_shorter_sums(hopper, format, hidden, intermediate):
    operands = ExpertsCase(format, 600, 8, hidden, intermediate, 2, precision="fp8").build("cuda")
    result = operands.run()
    operands.assert_close(result)
    assert relative_error(result, operands.expected_and_bound[0]) > 5e-3


@pytest.mark.cuda
@each_format
def test_rows_keep_their_own_ranges(hopper, format):
    """Tokens of any size or none, and weight rows whose scales lie at the two ends of the range."""
    operands = Case(format, 9, 6, 17408, precision="fp8", out_dtype=torch.float32).build("cuda")
    sizes = torch.tensor([0, 1e-20, 1e-6, 1, 1e6, 1e15, 1, 1, 1], device="cuda")
    operands.x.mul_(sizes[:, None])
    lowest, highest = (0, 0x7E) if format == "nvfp4" else (127 - 32, 127 + 32)
    operands.w_scale[0], operands.w_scale[1], operands.w_scale[2] = lowest, lowest + 1, highest
    operands.w_scale[3, -1] = 0x7E if format == "nvfp4" else 127 + 15
    with planner.force("wgmma_lossy"):
        operands.rounded.assert_matches(operands.run())


@pytest.mark.cuda
@each_format
@pytest.mark.parametrize("k", [1184, 17408])
def test_the_first_pass_normalises(hopper, format, k):
    operands = Case(format, 37, 70, k, norm="gemma", precision="fp8").build("cuda")
    with planner.force("wgmma_lossy"):
        operands.rounded.assert_matches(operands.run())


@pytest.mark.cuda
@each_format
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("routing", ["skewed", "any"])
def test_experts_round_many_tokens(hopper, format, activation, routing):
    options = {"global_scale": "row", "bias": "row", "routing": routing, "precision": "fp8"}
    operands = ExpertsCase(format, 1500, 24, 800, 544, 3, activation=activation, **options).build(
        "cuda"
    )
    result = operands.run()
    operands.assert_close(result)
    assert relative_error(result, operands.expected_and_bound[0]) > 5e-3
    assert_equal(operands.run(), result)


@pytest.mark.cuda
def test_a_nan_in_the_experts_stays_with_its_token(hopper):
    operands = ExpertsCase("nvfp4", 1500, 24, 800, 544, 3, precision="fp8").build("cuda")
    operands.x[77, 5] = torch.nan
    assert_equal(operands.run().isnan().any(1).nonzero().cpu(), torch.tensor([[77]]))


@pytest.mark.cuda
@each_format
def test_batch_invariance_keeps_the_exact_product(format):
    for case in Case(format, 2048, 2048, 1024), ExpertsCase(format, 1500, 24, 800, 544, 3):
        with torch_fp4.batch_invariant():
            allowed = dataclasses.replace(case, precision="fp8").build("cuda").run()
            assert_equal(allowed, case.build("cuda").run())
