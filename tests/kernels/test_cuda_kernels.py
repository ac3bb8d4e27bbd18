"""Every CUDA kernel and tile, forced through shapes that end within each unit of work."""

import dataclasses
import itertools
from contextlib import contextmanager

import pytest
import torch
from vocabulary import KINDS, assert_equal, each_format, unit

from torch_fp4._bench.plans import describe_plan, serves
from torch_fp4._native import planner
from torch_fp4._testing import reference
from torch_fp4._testing.cases import Case
from torch_fp4._testing.fp8_cores import options_for

pytestmark = pytest.mark.cuda
KERNELS = planner.kernels(planner.CARDS["h100"])
FAMILIES = sorted({kernel.split()[0] for kernel in KERNELS})
FEW_AND_MORE_TOKENS = {"gemv": (1, 1), "skinny": (3, 13), "matmul": (5, 300)}
NEED_ONE_PART = ("tiny", "skinny", "wgmma_direct")
MOST_TOKENS = {"gemv": 1, "skinny": 16}


def check_all(plans, cases):
    """Runs each case on each plan that serves it. Every plan must serve some case."""
    used = set()
    for case in cases:
        if "lossy" in plans[0]:
            case = dataclasses.replace(case, precision="fp8")
        serving = [plan for plan in plans if serves(plan, case, planner.current_card())]
        operands = case.build("cuda") if serving else None
        for plan in serving:
            with planner.force(plan):
                result = operands.run()
                (operands.rounded if "lossy" in plan else operands).assert_matches(result)
                assert_equal(operands.run(), result)
        used.update(serving)
    assert used == set(plans)


def require(kernel):
    listed = planner.kernels(planner.current_card())
    if not any(set(kernel.split()) <= set(name.split()) for name in listed):
        pytest.skip(f"this card does not run {kernel}")


def formats_of(kernel):
    return ["mxfp4"] if "fp8" in kernel else ["nvfp4", "mxfp4"]


def tile_of(kernel):
    settings = dict(word.split("=") for word in kernel.split()[1:])
    return int(settings.get("rows", 64)), int(settings.get("tokens", 1))


def k_for(kernel, k):
    """`k`, or a ragged one near the longest that the kernel serves."""
    if not kernel.startswith("tiny"):
        return k
    return min(k, (32768 // tile_of(kernel)[0] if "rows" in kernel else 2048) - 96)


def case_for(family, format, m, n, k, **options):
    """A case that the family can serve."""
    require(family)
    if format not in formats_of(family):
        pytest.skip("the FP8 tensor cores serve MXFP4 alone")
    m, k = min(m, MOST_TOKENS.get(family, m)), k_for(family, k)
    case = Case(format, m, n, k, out_dtype=torch.float32, **options_for(family), **options)
    if format == "mxfp4" and case.x == "float16" and family in NEED_ONE_PART:
        pytest.skip("MXFP4 takes float16 x in two parts")
    if format == "nvfp4" and case.x == "float16" and family == "matmul":
        pytest.skip("torch may refuse float16 operands with float32 sums")
    assert serves(family, case, planner.current_card())
    return case


@pytest.mark.parametrize("kernel", KERNELS)
def test_ragged_shapes(kernel):
    require(kernel)
    rows, tokens = tile_of(kernel)
    fewer, more = FEW_AND_MORE_TOKENS.get(kernel, (tokens - 3, 2 * tokens + 1))
    shapes = [
        (fewer, rows + 3, k_for(kernel, 2880), None),
        (more, 2 * rows + 2, k_for(kernel, 1184), 2),
        (1, 1, 32, None),
    ]
    cases = []
    for format in formats_of(kernel):
        layouts = itertools.cycle(reference.SCALE_LAYOUTS[format])
        results = itertools.cycle([torch.float32, torch.bfloat16, torch.float32, torch.float16])
        for shape in shapes:
            next(layouts)  # so that each kind of x meets each layout
            for kind in KINDS.values():
                case = Case(
                    format, *shape, w_scale_layout=next(layouts), out_dtype=next(results), **kind
                )
                scaled = {"x_global_scale": "row"} if case.has_narrow_x else {}
                cases += [
                    case,
                    dataclasses.replace(case, w_global_scale="row", bias="row", **scaled),
                ]
    check_all(with_splits(kernel), cases)


def with_splits(kernel):
    rows, tokens = tile_of(kernel)
    if kernel.startswith("mma_async"):
        splits = (1, 2, 3, 8)
    elif kernel.startswith("mma"):
        splits = {rows // 16, 4 if tokens == 32 else 8}
    elif kernel.startswith("wgmma"):
        splits = (1, 2, 3, 8) if rows <= 128 and tokens <= 64 else (1, 2, 3, 4)
    else:  # k decides
        return [kernel]
    return [f"{kernel} k_split={split}" for split in splits]


@pytest.mark.parametrize("kernel", [kernel for kernel in KERNELS if tile_of(kernel)[1] >= 96])
def test_more_tiles_than_multiprocessors(kernel):
    """A block goes round its ring from one tile into the next, alone or as one of a pair."""
    require(kernel)
    rows, tokens = tile_of(kernel)
    can_share = kernel.startswith("wgmma") and rows > 64
    plans = [f"{kernel} k_split=1 share_x={share}" for share in range(1 + can_share)]
    case = Case("mxfp4", 7 * tokens - 5, 21 * rows - 6, 1312, 2, **options_for(kernel))
    check_all(plans, [case])


@pytest.mark.parametrize("kernel", [kernel for kernel in KERNELS if kernel.startswith("wgmma")])
def test_stale_shared_memory_reaches_no_result(kernel):
    """The tokens that a tile leaves unused are those of the product before, here NaN."""
    require(kernel)
    rows, tokens = tile_of(kernel)
    options = options_for(kernel)
    full = Case("mxfp4", tokens, 132 * rows, 2048, **options).build("cuda")
    full.x.fill_(torch.nan)
    operands = Case("mxfp4", tokens + 5, 2 * rows - 22, 2048, **options).build("cuda")
    with planner.force(kernel):
        assert full.run().isnan().all()
        operands.assert_close(operands.run())


GROUPED_PLANS = [
    *(kernel for kernel in KERNELS if kernel.split()[0] in ("gemv", "skinny", "mma", "mma_async")),
    "wgmma rows=192 tokens=64",
    "wgmma rows=192 tokens=128",
    "wgmma_direct rows=128 tokens=256",
    "wgmma_lossy rows=128 tokens=256",
]
# Last tiles of every width, empty groups, and more groups than a warp reads at once.
GROUP_SIZES = (0, 1, 5, 0, 8, 9, 13, 16, 17, 33, 65, 0, 129, 257, 200, *(0, 3, 1) * 19)


@each_format
@pytest.mark.parametrize("plan", GROUPED_PLANS)
def test_groups_of_every_size(plan, format):
    require(plan)
    options = {"group_sizes": GROUP_SIZES, "w_global_scale": "row", "bias": "row"}
    cases = [
        Case(format, sum(GROUP_SIZES) + rest, n, k, x=x, gate=gate, **options)
        for x in ("bfloat16", "float16", "float32")
        for rest, n, k, gate in [
            (0, 203, 352, None),
            (70, 394, 1056, "halves"),
            (1, 38, 4128, "gpt-oss"),
        ]
    ]
    check_all([plan], cases)


@pytest.mark.parametrize("kernel", [kernel for kernel in KERNELS if "fp8" not in kernel])
def test_gates_norms_and_residuals(kernel):
    require(kernel)
    rows, tokens = tile_of(kernel)
    m = MOST_TOKENS.get(kernel, tokens + 3)
    cases = [
        Case(
            format,
            m,
            2 * rows + (6 if "gate" in options else 5),
            k_for(kernel, 1184),
            w_global_scale="row",
            bias="row",
            out_dtype=dtype,
            **options,
        )
        for format, dtype, options in [
            ("nvfp4", torch.float32, {"gate": "halves"}),
            ("mxfp4", torch.float16, {"gate": "halves"}),
            ("mxfp4", torch.bfloat16, {"gate": "gpt-oss"}),
            ("nvfp4", torch.bfloat16, {"gate": "halves", "norm": "plain"}),
            ("mxfp4", torch.float32, {"norm": "gemma"}),
            ("nvfp4", torch.bfloat16, {"residual": "bfloat16"}),
            ("mxfp4", torch.float16, {"residual": "float32"}),
            ("mxfp4", torch.float32, {"residual": "float16"}),
        ]
    ]
    check_all(with_splits(kernel), cases)


@each_format
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (16, 40003, 4128),
        (9, 300, 25600),
        (5, 50001, 768),
        (12, 9001, 1312),
        (4, 70001, 32),
        (7, 9001, 2048),
    ],
)
def test_skinny_goes_round_its_ring(format, m, n, k):
    """With sums carried over several spans of k, or with each number of teams."""
    require("skinny")
    check_all(["skinny"], [Case(format, m, n, k, w_global_scale="row", bias="row")])


@pytest.mark.parametrize("kernel", [kernel for kernel in KERNELS if kernel.startswith("tiny")])
def test_tiny_reads_shuffled_codes(kernel):
    layouts = {"w_layout": "aiter", "w_scale_layout": "aiter"}
    check_all(
        [kernel], [Case("mxfp4", 19, 80, 448, quantize_x=q, **layouts) for q in (False, True)]
    )


@each_format
@pytest.mark.parametrize("x", ["bfloat16", "float32"])
def test_mma_quantises_in_its_launch_or_before(format, x):
    require("mma")
    k = 34 * 32 + (16 if format == "nvfp4" else 0)
    check_all(["mma x_pass=0", "mma x_pass=1"], [Case(format, 21, 70, k, 2, x, quantize_x=True)])


@pytest.mark.parametrize(
    "family", [family for family in FAMILIES if family not in ("mma", "matmul")]
)
def test_a_pass_aligns_the_operands(family):
    """Rows of half a piece, and shuffled codes."""
    require(family)
    m, layouts = MOST_TOKENS.get(family, 21), itertools.cycle(["row", "blocked"])
    terms = {"w_global_scale": "row", "bias": "row"}
    cases = [
        Case("nvfp4", m, 70, 400, 2, w_scale_layout=layout, x_scale_layout=layout, **terms, **kind)
        for kind, layout in zip(KINDS.values(), layouts, strict=False)
    ]
    cases.append(Case("nvfp4", m, 70, 400, gate="halves", norm="plain", **terms))
    shuffled = {"w_layout": "aiter", "w_scale_layout": "aiter"}
    cases.append(Case("mxfp4", m, 80, 448, **shuffled, **options_for(family)))
    check_all([f"{family} w_pass=1"], cases)


@pytest.mark.parametrize("x", ["bfloat16", "float16"])
@pytest.mark.parametrize("k", [16, 48, 80, 112, 2064])
@pytest.mark.parametrize("m", [1, 150])
def test_x_stays_in_place_beside_an_aligned_weight(m, k, x):
    """The weight's rows are padded, and what follows a row of x must not meet that padding."""
    plan, case = "wgmma_direct w_pass=1", Case("nvfp4", m, 200, k, 2, x)
    require("wgmma_direct")
    assert serves(plan, case, planner.current_card())
    operands = case.build("cuda")
    padded = torch.nn.functional.pad(operands.x, (0, 24), value=torch.nan)
    with planner.force(plan):
        operands.assert_matches(dataclasses.replace(operands, x=padded[..., :k]).run())


@pytest.mark.parametrize(
    "case",
    [
        Case("nvfp4", 300, 2100, 65520, gate="halves", w_global_scale="row", bias="row"),
        Case("mxfp4", 1100, 16390, 64, 2, "float32", w_scale_layout="blocked", bias="row"),
        Case("nvfp4", 2100, 16392, 48, x="packed", x_global_scale="row"),
    ],
    ids=str,
)
def test_matmul_in_several_slabs_and_chunks(case):
    with planner.force("matmul"):
        assert int(describe_plan(case, planner.current_card()).split("blocks=")[1].split()[0]) > 1
    check_all(["matmul"], [case])


@pytest.mark.parametrize(
    ("m", "slices"), [(8 * 65535 + 9, None), (2, 65535 + 2)], ids=["tokens", "slices"]
)
def test_mma_beyond_the_sides_of_a_grid(m, slices):
    require("mma")
    check_all(["mma rows=16 tokens=8"], [Case("nvfp4", m, 3, 16, slices)])


@pytest.mark.parametrize("x", ["bfloat16", "float32"])
@pytest.mark.parametrize("plan", ["mma rows=16 k_split=1", "k_split=1", "x_pass=0"])
def test_long_sums_stay_accurate(plan, x):
    """Left in the tensor cores, these would be off by 1e-3."""
    require("mma")
    check_all([plan], [Case("nvfp4", 9, 40, 2**20 + 64, x=x, out_dtype=torch.float32)])


@pytest.mark.parametrize(("n", "k"), [(1, 32768), (70001, 32), (300001, 4096), (131, 17 * 1024)])
@pytest.mark.parametrize("layout", ["row", "blocked"])
def test_gemv_extremes(n, k, layout):
    require("gemv")
    check_all(["gemv"], [Case("nvfp4", 1, n, k, w_scale_layout=layout, bias="row")])


@each_format
@pytest.mark.parametrize("x", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_nan_reaches_only_its_outputs(family, x, format):
    operands = case_for(family, format, 40, 200, 2880, slices=2, x=x).build("cuda")
    operands.w_scale[0, 130, -1] = operands.w_scale[1, 199, 0] = reference.NAN_SCALE[format]
    if family != "gemv":
        operands.x[1, -1, -1] = torch.nan
    with planner.force(family):
        result = operands.run()
        operands.assert_close(result)
    assert_equal(result.isnan(), operands.expected.isnan())


@each_format
@pytest.mark.parametrize("x", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_exact_scale(family, x, format):
    """Row i has the i-th scale throughout, so each result is exact."""
    k = 32 if "lossy" in family else 256  # so that the sums fit in its short accumulators
    scales = range(0x7F) if format == "nvfp4" else range(127 - 32, 127 + 33)
    operands = unit(case_for(family, format, 20, len(scales), k, x=x), "cuda")
    operands.w_scale[:] = torch.tensor(scales, dtype=torch.uint8)[:, None]
    if "lossy" in family:  # so that x's scale is 1
        operands.x.fill_(448)
    with planner.force(family):
        assert_equal(operands.run().double(), operands.expected)


def test_fp8_keeps_blocks_far_below_the_largest():
    """Row i has a block of zeros under a scale 2^i above that of its other blocks."""
    operands = unit(case_for("wgmma_fp8", "mxfp4", 20, 25, 256), "cuda")
    operands.w[:, :16] = 0
    operands.w[:, 16:] = 0x11  # 0.5, the first value to underflow
    operands.w_scale[:, 0] += torch.arange(25, dtype=torch.uint8, device="cuda")
    with planner.force("wgmma_fp8"):
        assert_equal(operands.run().double(), operands.expected)


ROUNDING_FAMILIES = [
    family for family in FAMILIES if family not in ("skinny", "wgmma_direct", "wgmma_lossy")
]


def read_back(family, rows):
    """What a kernel makes of each row of x when it quantises it, through an identity."""
    require(family)
    k = rows.shape[1]
    identity = torch.ops.fp4.quantize(torch.eye(k, device="cuda"), "mxfp4")
    assert serves(family, Case("mxfp4", 1, k, k, quantize_x=True), planner.current_card())
    options = {"quantize_x": True, "out_dtype": torch.float32}
    with planner.force(family):
        return torch.cat([torch.ops.fp4.gemm(x, *identity, **options) for x in rows.split(1)])


@pytest.mark.parametrize("family", ROUNDING_FAMILIES)
@pytest.mark.parametrize("spread", [1, 700])
@pytest.mark.parametrize("middle", [-20, 0, 20])
def test_rounding_in_bfloat16_gives_the_values_of_quantize(family, middle, spread):
    """Every bfloat16 within 2^12 of 2^middle, in blocks of like or of mixed sizes."""
    bits = torch.arange(115 + middle << 7, 139 + middle << 7, dtype=torch.int16, device="cuda")
    values = torch.cat([bits.view(torch.bfloat16), -bits.view(torch.bfloat16)])
    order = (torch.arange(len(values)) % len(bits) + spread * torch.rand(len(values))).argsort()
    x = values[order].view(-1, 1536)
    expected = reference.dequantize(*reference.quantize(x, "mxfp4"), "mxfp4")
    assert_equal(read_back(family, x).double(), expected)


@pytest.mark.parametrize("family", ROUNDING_FAMILIES)
def test_rounding_in_bfloat16_hides_no_inf_or_nan(family):
    """Each row has one, in a place of its own within a block. The last row has none."""
    x = torch.ones(4 * 32 + 1, 64, dtype=torch.bfloat16, device="cuda")
    bits = torch.tensor([0x7F80, -0x80, 0x7FFF, -1], dtype=torch.int16, device="cuda")
    x[range(128), [*range(32)] * 4] = bits.view(torch.bfloat16).repeat_interleave(32)
    result = read_back(family, x)
    assert result[:-1].isnan().all()
    assert_equal(result[-1], x[-1].float())


@contextmanager
def replayed(times):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        yield
    for _ in range(times):
        graph.replay()


@pytest.mark.parametrize(
    "family", [family for family in FAMILIES if family not in ("tiny", "wgmma_fp8", "matmul")]
)
def test_overlapped_launches_wait_for_their_offsets(family):
    """The product before writes them: zero plus a bias that has their bits."""
    require(family)
    case = Case("mxfp4", 6, 512, 1024, group_sizes=(0,) * 8, **options_for(family))
    operands = case.build("cuda")
    routings = torch.randint(7, (12, 8), dtype=torch.int32, device="cuda").sort().values
    slow = Case("mxfp4", 1, 8, 16384, x="float16", out_dtype=torch.float32).build("cuda")
    slow.x.zero_()
    offsets = torch.zeros_like(routings[0])

    def chain():
        results = []
        for routing in routings:
            arguments = slow.x, slow.w, slow.w_scale
            bias, out = routing.view(torch.float32), offsets.view(1, -1).view(torch.float32)
            torch.ops.fp4.gemm(*arguments, bias=bias, format="mxfp4", out=out)
            results.append(operands.run(offsets=offsets))
        return torch.stack(results)

    with planner.force(family):
        expected = torch.stack([operands.run(offsets=routing) for routing in routings])
        with replayed(20):
            result = chain()
    assert_equal(result, expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_overlapped_launches_wait_for_their_inputs(family):
    """Each kernel starts while the one before still writes its weight, or reads what it writes."""
    side = k_for(family, 2048)
    case = case_for(family, "mxfp4", 24, side, side)
    operands = case.build("cuda")
    sources = torch.randn(6, case.n, case.k, device="cuda")

    def chain(between):
        x, results = operands.x, []
        for source in sources:
            weight = torch.ops.fp4.quantize(source, "mxfp4")
            between()
            for _ in range(2):
                x = torch.ops.fp4.gemm(x, *weight, None, scale, **options_for(family))
                between()
            results.append(x)
        return torch.stack(results)

    scale = torch.tensor(case.k**-0.5, device="cuda")
    with planner.force(family):
        expected = chain(torch.cuda.synchronize)
        with replayed(20):
            result = chain(lambda: None)
    assert expected.isfinite().all()
    assert_equal(result, expected)
