"""Each member of the HIP GEMM family, forced in turn, on an AMD GPU or on the wavefront model.

The tests of the folder above run on either too, and reach what the planner chooses.
"""

import ctypes
import dataclasses
import math
import mmap

import pytest
import torch
from test_contest import MM_SHAPES, mm_problem
from test_grouped_and_gated import run_on_dirty_memory
from vocabulary import KINDS, assert_equal, each_of, run_into

from torch_fp4 import _native, batch_invariant, contest
from torch_fp4._native import planner
from torch_fp4._testing import reference
from torch_fp4._testing.cases import Case

ON_MODEL = hasattr(_native.library, "torch_fp4_model_gfx")
if ON_MODEL:
    DEVICE = "cpu"
    CARD = planner.CARDS[{942: "mi300x", 950: "mi355x"}[_native.library.torch_fp4_model_gfx()]]
elif _native.build_info().is_hip and torch.cuda.is_available():
    DEVICE, CARD = "cuda", planner.current_card()
    pytestmark = pytest.mark.cuda
else:
    pytest.skip(
        "there is no AMD GPU; tests/kernels/amd/simulate.py has a model", allow_module_level=True
    )

on_gfx950 = pytest.mark.skipif(CARD.capability != 950, reason="gfx942 has no scaled MFMA")
on_model = pytest.mark.skipif(not ON_MODEL, reason="it needs the wavefront model")
GEMM_KERNELS = [kernel for kernel in planner.kernels(CARD) if kernel != "matmul"]


def plan_of(case):
    options = {"x": case.x, "quantize_x": case.quantize_x, "slices": case.slices or 1}
    return planner.describe(case.format, case.m, case.n, case.k, **options, card=CARD)


def pairings():
    """Every kernel with every format and kind of x that it serves."""
    kinds = KINDS | {"quantize_float32": {"x": "float32", "quantize_x": True}}
    for kernel in GEMM_KERNELS:
        for format in reference.BLOCK_SIZE:
            for name, kind in kinds.items():
                case = Case(format, 1, 16, 64, out_dtype=torch.float32, **kind)
                with planner.force(kernel):
                    is_served = plan_of(case).startswith(kernel)
                if is_served:
                    yield pytest.param(kernel, case, id=f"{kernel}-{format}-{name}")


PAIRINGS = list(pairings())
each_pairing = pytest.mark.parametrize(("kernel", "case"), PAIRINGS)
each_weight_only_pairing = pytest.mark.parametrize(
    ("kernel", "case"), [each for each in PAIRINGS if each.id.endswith("-bfloat16")]
)


def tile_of(kernel):
    words = dict(word.split("=") for word in kernel.split()[1:])
    return int(words["tokens"]), int(words["rows"])


def run_forced(plan, operands, **overrides):
    with planner.force(plan):
        assert plan_of(operands.case).startswith(plan)
        return operands.run(**overrides)


def test_every_kernel_has_a_pairing():
    assert {pairing.values[0] for pairing in PAIRINGS} == set(GEMM_KERNELS)


@each_pairing
def test_ragged_tiles_over_several_stages(kernel, case):
    """Two tiles each way. K ends inside a step, and the padding of the scales is NaN."""
    tokens, rows = tile_of(kernel)
    layout = reference.SCALE_LAYOUTS[case.format][-1]
    layouts = {"w_scale_layout": layout, "x_scale_layout": layout}
    k = 1056 if tokens <= 32 else 544
    operands = dataclasses.replace(case, m=tokens + 3, n=rows + 5, k=k, **layouts).build(DEVICE)
    operands.assert_close(run_forced(f"{kernel} k_split=1", operands))


@each_pairing
def test_split_k_with_slices_and_an_epilogue(kernel, case):
    epilogue = {"w_global_scale": "row", "bias": "row", "out_dtype": torch.float16}
    if case.x in ("packed", "fp8"):
        epilogue["x_global_scale"] = "row"
    operands = dataclasses.replace(case, m=3, n=18, k=1184, slices=2, **epilogue).build(DEVICE)
    operands.assert_close(run_forced(f"{kernel} k_split=2", operands))


@each_pairing
def test_shuffled_weight_and_nan_scale(kernel, case):
    operands = dataclasses.replace(case, m=2, n=32, k=192, w_layout="aiter").build(DEVICE)
    operands.w_scale[17, -1] = reference.NAN_SCALE[case.format]
    result = run_forced(kernel, operands)
    assert result[:, 17].isnan().all()
    operands.assert_close(result)


@each_weight_only_pairing
@pytest.mark.parametrize("gate", [None, "halves"])
def test_ragged_groups(kernel, case, gate):
    """Groups of two tiles, one and none, on both sides of the 64 that a wave takes at a time."""
    tokens, rows = tile_of(kernel)
    sizes = (0, tokens + 1, *[0] * 61, 2, tokens, 0)
    shape = {"m": sum(sizes) + tokens + 2, "n": rows + 6, "k": 160, "group_sizes": sizes}
    case = dataclasses.replace(case, gate=gate, w_global_scale="row", bias="row", **shape)
    operands = case.build(DEVICE)
    with planner.force(kernel):
        operands.assert_close(run_on_dirty_memory(operands))


@pytest.mark.parametrize("gate", ["halves", "gpt-oss"])
def test_gate_follows_the_sum_of_split_k(gate):
    case = Case("nvfp4", 3, 38, 1184, gate=gate, w_global_scale="row", bias="row")
    operands = case.build(DEVICE)
    operands.assert_close(run_forced("bf16 x=bfloat16 rows=32 tokens=16 k_split=2", operands))


@pytest.mark.parametrize("format", reference.BLOCK_SIZE)
@each_of(KINDS)
def test_batch_invariance_leaves_only_plans_with_equal_bits(format, kind):
    operands = Case(format, 2, 16, 1184, out_dtype=torch.float32, **kind).build(DEVICE)
    operands.w_scale[:, ::3] -= 12  # or MXFP4's sums would be exact in any order
    with batch_invariant():
        usual = operands.run()
        for kernel in planner.kernels(CARD):
            for plan in kernel, f"{kernel} k_split=2":
                with planner.force(plan):
                    assert_equal(operands.run(), usual)
    operands.assert_close(usual)


@pytest.mark.parametrize("k", [16, 48, 144])
@each_of(KINDS)
def test_nvfp4_row_that_ends_inside_a_piece(kind, k):
    operands = Case("nvfp4", 5, 20, k, w_scale_layout="blocked", **kind).build(DEVICE)
    operands.assert_close(operands.run())


@pytest.mark.parametrize(("token_tiles", "row_tiles"), [(1, 7), (3, 3), (8, 2), (11, 3), (17, 1)])
def test_renumbered_blocks_make_every_tile(token_tiles, row_tiles):
    operands = Case("mxfp4", 16 * token_tiles, 32 * row_tiles, 32, slices=3).build(DEVICE)
    out = torch.full(operands.expected.shape, math.nan, dtype=torch.bfloat16, device=DEVICE)
    with planner.force("bf16 x=bfloat16 rows=32 tokens=16"):
        run_into(out, operands)
    operands.assert_close(out)


@on_gfx950
@pytest.mark.parametrize("shape", MM_SHAPES, ids=str)
def test_contest_shapes_with_shuffled_weights(monkeypatch, shape):
    monkeypatch.setattr(torch.version, "hip", torch.version.hip or "7.0")
    operands, data = mm_problem(*shape, DEVICE)
    operands.assert_close(contest.mxfp4_mm(data))


@on_gfx950
def test_fused_quantiser_chooses_every_scale_as_the_reference_does():
    """The block maxima are every bfloat16 value of the exact range; w is the identity."""
    largest = torch.arange((127 - 29) << 7, (127 + 33) << 7, dtype=torch.int16).view(torch.bfloat16)
    x = (largest[:, None] * torch.linspace(-1, 0.9, 32)).bfloat16().to(DEVICE)
    identity = reference.quantize(torch.eye(32, device=DEVICE), "mxfp4")
    with planner.force("scaled x=bfloat16 rows=32 tokens=16"):
        result = torch.ops.fp4.gemm(x, *identity, quantize_x=True)
    assert_equal(result.double(), reference.dequantize(*reference.quantize(x, "mxfp4"), "mxfp4"))


def forbid_page(address):
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), 1, 0) == 0


def before_a_guard_page(tensor):
    """A copy that ends where unreadable memory begins."""
    size = tensor.nbytes
    readable = -size // mmap.PAGESIZE * -mmap.PAGESIZE
    memory = mmap.mmap(-1, readable + mmap.PAGESIZE)
    copy = torch.frombuffer(memory, dtype=torch.uint8)[readable - size : readable]
    forbid_page(copy.data_ptr() + size)
    return copy.copy_(tensor.flatten().view(torch.uint8)).view(tensor.dtype).view(tensor.shape)


def guarded_arguments(operands):
    arguments = operands.arguments().items()
    return {name: before_a_guard_page(t) for name, t in arguments if torch.is_tensor(t)}


@on_model
@each_pairing
def test_nothing_is_touched_past_a_tensors_end(kernel, case):
    k = 176 if case.format == "nvfp4" and "staged" in kernel else 160
    operands = dataclasses.replace(case, m=3, n=7, k=k, w_global_scale="row", bias="row").build()
    out = before_a_guard_page(torch.empty(3, 7))
    with planner.force(kernel):
        run_into(out, operands, **guarded_arguments(operands))
    operands.assert_close(out)


@on_model
@pytest.mark.parametrize("x", ["bfloat16", "float32"])
@pytest.mark.parametrize("spare_rows", [0, 20])
def test_an_empty_groups_weights_are_not_read(x, spare_rows):
    k = mmap.PAGESIZE // 16  # a page for each group
    options = {"x": x, "gate": "halves", "w_global_scale": "row", "bias": "row"}
    operands = Case("nvfp4", 5 + spare_rows, 32, k, group_sizes=(0, 2, 0, 3, 0), **options).build()
    guarded = guarded_arguments(operands)
    for empty in guarded["w"][::2]:
        forbid_page(empty.data_ptr())
    operands.assert_close(operands.run(**guarded))


@on_model
@each_of(KINDS)
@pytest.mark.parametrize("streams", [1, 2, 1000])
def test_side_streams_are_joined(kind, streams):
    """The model does no work that the main stream does not wait for."""
    epilogue = {"w_global_scale": "row", "bias": "row"}
    operands = Case("mxfp4", 2, 24, 96, 11, w_scale_layout="aiter", **epilogue, **kind).build()
    out = torch.full(operands.expected.shape, math.nan, dtype=operands.case.result_dtype)
    _native.library.torch_fp4_model_use_streams(streams)
    try:
        run_into(out, operands)
    finally:
        _native.library.torch_fp4_model_use_streams(0)
    operands.assert_close(out)
