"""The CUDA planner, which needs no GPU."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from vocabulary import FORMATS, KINDS

from torch_fp4._native import planner, route_mode

H100 = planner.CARDS["h100"]
NVIDIA = {name: card for name, card in planner.CARDS.items() if not card.is_amd}


def plan(format, m, n, k, card=H100, **options):
    kernel, *words = planner.describe(format, m, n, k, card=card, **options).split()
    return {"kernel": kernel} | {key: int(value) for key, value in (w.split("=") for w in words)}


def sizes(largest_log2):
    return st.floats(0, largest_log2).map(lambda exponent: round(2**exponent))


@pytest.mark.parametrize(
    ("m", "n", "k", "options", "kernel"),
    [
        (1, 6144, 5120, {}, "gemv"),
        (1, 32768, 4096, {}, "gemv"),
        (1, 6144, 5120, {"x": "packed", "slices": 3, "scale_layout": "blocked"}, "gemv"),
        (4, 1024, 256, {"quantize_x": True}, "tiny"),
        (4, 1024, 256, {"x": "packed"}, "mma"),
        (6, 32768, 4096, {}, "skinny"),
        (40, 32768, 5120, {}, "wgmma"),
        (4, 4096, 3072, {"slices": 64, "grouped": True}, "gemv"),
        (300, 4096, 3072, {"slices": 64, "grouped": True}, "skinny"),
        (3000, 4096, 3072, {"slices": 64, "grouped": True}, "wgmma"),
        (30000, 4096, 3072, {"slices": 64, "grouped": True}, "wgmma_direct"),
        (96, 5120, 5120, {"x": "float16"}, "wgmma"),
        (3000, 5120, 5120, {}, "wgmma_direct"),
        (3000, 5120, 5120, {"quantize_x": True}, "wgmma_fp8"),
        (3000, 5120, 5120, {"x": "fp8"}, "wgmma_fp8"),
    ],
)
def test_each_kernel_has_its_ground(m, n, k, options, kernel):
    assert plan("mxfp4", m, n, k, **options)["kernel"] == kernel


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("m", [1, 8, 64, 1000])
def test_unaligned_scale_rows_stay_on_the_fast_path(format, m):
    assert plan(format, m, 11520, 2880)["kernel"] != "mma"


def test_rows_of_half_a_piece_are_copied_for_many_tokens():
    assert plan("nvfp4", 2, 4096, 4096 + 16)["w_pass"] == 0
    assert plan("nvfp4", 200, 4096, 4096 + 16)["w_pass"] == 1
    assert plan("nvfp4", 200, 4096, 4096)["w_pass"] == 0


@pytest.mark.parametrize("name", [name for name in NVIDIA if NVIDIA[name].capability != 90])
@pytest.mark.parametrize("x", ["bfloat16", "float16"])
def test_other_cards_pipeline_a_batch(name, x):
    assert plan("nvfp4", 64, 28672, 4096, NVIDIA[name], x=x)["kernel"] == "mma_async"


def test_matmul_serves_only_many_tokens_and_can_be_turned_off():
    b200 = NVIDIA["b200"]
    assert plan("nvfp4", 4096, 4096, 4096, b200)["kernel"] == "matmul"
    assert plan("nvfp4", 4096, 4096, 4096, b200, batch_invariant=True)["kernel"] != "matmul"
    with route_mode.force("off"):
        assert plan("nvfp4", 4096, 4096, 4096, b200)["kernel"] != "matmul"
    for card in NVIDIA.values():
        most = 256 if card.capability == 90 else 64
        for m, is_offered in (most, False), (most + 1, True):
            plans = planner.shortlist(planner.query("nvfp4", m, 4096, 4112, card=card))
            assert any(each.startswith("matmul") for each in plans) == is_offered


@pytest.mark.parametrize("format", FORMATS)
def test_fp8_precision_rounds_only_many_tokens_on_hopper(format):
    def kernel(m, **options):
        return plan(format, m, 28672, 4096, **{"precision": "fp8"} | options)["kernel"]

    assert kernel(4096) == kernel(256) == "wgmma_lossy"
    assert kernel(16) == kernel(16, precision="exact")
    assert "wgmma_lossy" not in {
        kernel(4096, precision="exact"),
        kernel(4096, batch_invariant=True),
        kernel(4096, card=NVIDIA["a100"]),
    }


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    sizes(15),
    sizes(17),
    sizes(11),
    st.sampled_from(["bfloat16", "float16", "float32"]),
    st.sampled_from(list(NVIDIA.values())),
)
def test_fp8_weights_get_a_kernel_that_reads_them(m, n, blocks, x, card):
    chosen = plan("mxfp4", m, n, 32 * blocks, card, x=x, fp8_weights=True)
    name = "{kernel} rows={rows} tokens={tokens}".format(**chosen)
    assert name in planner.kernels(card, fp8_weights=True)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    st.sampled_from(FORMATS),
    sizes(15),
    sizes(18),
    sizes(11),
    sizes(6),
    st.sampled_from(list(KINDS.values())),
    st.sampled_from(list(NVIDIA.values())),
)
def test_any_product_gets_a_plan_that_the_card_can_run(format, m, n, blocks, slices, kind, card):
    k = blocks * (16 if format == "nvfp4" else 32)
    chosen = plan(format, m, n, k, card, slices=slices, **kind)
    name = "{kernel} rows={rows} tokens={tokens}".format(**chosen)
    assert {chosen["kernel"], name} & set(planner.kernels(card))
    assert chosen["blocks"] > 0
    if m <= 16:  # the weight is read once
        assert chosen["tokens"] >= m
    if chosen["kernel"].startswith("wgmma"):
        assert chosen["blocks"] % (chosen["k_split"] * (1 + chosen["share_x"])) == 0
        assert chosen["k_split"] == 1 or chosen["blocks"] <= card.sm_count


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.sampled_from(FORMATS),
    st.lists(st.tuples(sizes(15), sizes(6)), min_size=2, max_size=4),
    sizes(18),
    sizes(13),
    st.sampled_from([*KINDS.values(), {"grouped": True}, {"grouped": True, "x": "float32"}]),
    st.sampled_from(list(NVIDIA.values())),
)
def test_invariant_plans_sum_in_one_order(format, batches, n, blocks, kind, card):
    k = blocks * (16 if format == "nvfp4" else 32)
    plans = [
        plan(format, m, n, k, card, slices=slices, batch_invariant=True, **kind)
        for m, slices in batches
    ]
    assert len({(each["kernel"], each["k_split"]) for each in plans}) == 1
    assert all(each["blocks"] > 0 for each in plans)


@pytest.mark.parametrize("name", [name for name in NVIDIA if NVIDIA[name].capability != 90])
def test_only_hopper_has_wgmma(name):
    assert {kernel.split()[0] for kernel in planner.kernels(NVIDIA[name])} == {
        "gemv",
        "tiny",
        "mma",
        "mma_async",
        "matmul",
    }


def test_estimates_follow_the_bandwidth_that_a_card_reports():
    def least_us(bandwidth):
        card = H100._replace(memory_gb_per_s=bandwidth)
        return min(planner.estimates_us(planner.query("nvfp4", 1, 28672, 4096, card=card)))

    assert least_us(0) == least_us(3350) < least_us(2000)


def test_few_rows_are_split_along_k_to_fill_the_card():
    chosen = plan("nvfp4", 16, 1024, 16384)
    assert chosen["k_split"] > 1
    assert chosen["blocks"] > H100.sm_count // 2


def test_forcing_nests_and_ends():
    usual = plan("nvfp4", 40, 4096, 4096)
    with planner.force("mma rows=32 k_split=4"):
        with planner.force("wgmma tokens=128"):
            assert plan("nvfp4", 40, 4096, 4096)["tokens"] == 128
        forced = plan("nvfp4", 40, 4096, 4096)
        assert (forced["kernel"], forced["rows"], forced["k_split"]) == ("mma", 32, 4)
    assert plan("nvfp4", 40, 4096, 4096) == usual != forced


def test_a_forced_plan_that_cannot_serve_changes_nothing():
    usual = plan("nvfp4", 40, 4096, 4096)
    with planner.force("gemv"):
        assert plan("nvfp4", 40, 4096, 4096) == usual


@pytest.mark.parametrize("words", ["", " ", "fastest", "mma rows", "mma rows=", "mma rows=x"])
def test_other_words_are_refused(words):
    with pytest.raises(ValueError, match="plan: expected words such as"), planner.force(words):
        pass
