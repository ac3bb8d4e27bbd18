"""The HIP planner, and the choice of library. Neither needs ROCm."""

import pytest
import torch
from test_contest import MM_SHAPES

from torch_fp4 import _native
from torch_fp4._bench.plans import describe_plan
from torch_fp4._cli import check
from torch_fp4._native import planner, route_mode

MI355X, MI300X = planner.CARDS["mi355x"], planner.CARDS["mi300x"]


def plan(*problem, card=MI355X, **options):
    unit, *words = planner.describe(*problem, card=card, **options).split()
    settings = (word.split("=") for word in words)
    return {"unit": unit} | {key: int(text) if text.isdigit() else text for key, text in settings}


@pytest.mark.parametrize(("m", "n", "k"), MM_SHAPES)
def test_small_mxfp4_products_fill_the_card(m, n, k):
    chosen = plan("mxfp4", m, n, k, quantize_x=True)
    assert (chosen["unit"], chosen["x"]) == ("scaled", "bfloat16")
    assert MI355X.sm_count / 2 < chosen["blocks"] <= 4 * MI355X.sm_count
    # A second launch pays only where K is long and the tiles are few.
    assert (chosen["k_split"] > 1) == (k > 4096)


def test_large_products_convert_x_once():
    for options in ({"x": "float16"}, {"quantize_x": True}, {"x": "packed"}):
        chosen = plan("mxfp4", 4096, 4096, 4096, **options)
        assert (chosen["x"], chosen["tokens"], chosen["k_split"]) == ("staged", 128, 1)


@pytest.mark.parametrize(
    ("format", "x", "card", "unit"),
    [
        ("mxfp4", "packed", MI355X, "scaled"),
        ("mxfp4", "packed", MI300X, "bf16"),
        ("nvfp4", "packed", MI355X, "bf16"),
        ("mxfp4", "bfloat16", MI355X, "bf16"),
        ("mxfp4", "fp8", MI355X, "bf16"),
    ],
)
def test_the_scaled_unit_takes_mxfp4_times_mxfp4(format, x, card, unit):
    assert plan(format, 16, 4096, 4096, x=x, card=card)["unit"] == unit


@pytest.mark.parametrize("card", [MI355X, MI300X])
def test_matmul_serves_only_large_products_and_can_be_turned_off(card: planner.Card) -> None:
    assert plan("nvfp4", 2048, 2048, 2048, card=card)["unit"] == "matmul"
    for shape in (2047, 8192, 8192), (8192, 2047, 8192), (8192, 8192, 2032):
        assert plan("nvfp4", *shape, card=card)["unit"] == "bf16"
    with route_mode.force("off"):
        assert plan("nvfp4", 2048, 2048, 2048, card=card)["unit"] == "bf16"
    with planner.force("rows=128"):
        assert plan("nvfp4", 2048, 2048, 2048, card=card)["unit"] == "bf16"


@pytest.mark.parametrize(
    "options",
    [
        *({"x": x} for x in ("float16", "float32", "fp8", "packed")),
        *({name: True} for name in ("quantize_x", "grouped", "batch_invariant")),
    ],
    ids=str,
)
def test_matmul_takes_only_dense_bfloat16_even_if_forced(options: dict[str, object]) -> None:
    assert plan("mxfp4", 4096, 4096, 4096, **options)["unit"] != "matmul"
    with planner.force("matmul"):
        assert plan("mxfp4", 4096, 4096, 4096, **options)["unit"] != "matmul"


@pytest.mark.parametrize("m", [2048, 5000, 10**6])
@pytest.mark.parametrize(("n", "k"), [(2048, 2048), (201_088, 2880), (8192, 28672)])
def test_matmul_has_bounded_scratch_memory(m: int, n: int, k: int) -> None:
    chosen = plan("mxfp4", m, n, k)
    assert chosen["unit"] == "matmul"
    assert max(2 * k, 4 * chosen["tokens"]) * chosen["rows"] <= 64 << 20
    with planner.force(description := planner.describe("mxfp4", m, n, k, card=MI300X)):
        assert planner.describe("mxfp4", m, n, k, card=MI300X) == description


@pytest.mark.parametrize(
    ("words", "shape"),
    [
        ("matmul", (8, 512, 2**17 + 32)),  # a slab would be too large
        ("matmul", (2**20, 8, 2048)),  # a chunk of x would need 64-bit indices
        ("matmul rows=12", (64, 64, 64)),
        ("matmul rows=0", (64, 64, 64)),
        ("matmul tokens=65536", (65536, 4096, 4096)),
    ],
)
def test_matmul_cannot_be_forced_beyond_its_limits(words: str, shape: tuple[int, ...]) -> None:
    with planner.force(words):
        assert plan("mxfp4", *shape)["unit"] == "bf16"


def test_a_description_can_be_forced():
    usual = plan("nvfp4", 1, 64, 4096)
    forced = "bf16 x=staged rows=128 tokens=128 k_split=4 blocks=4"
    with planner.force(forced):
        assert planner.describe("nvfp4", 1, 64, 4096, card=MI355X) == forced
    with planner.force("scaled x=packed rows=32 tokens=16"):
        assert plan("nvfp4", 1, 64, 4096) == usual


@pytest.mark.parametrize("card", [MI355X, planner.CARDS["h100"]])
def test_some_words_force_a_plan_on_any_back_end(card):
    with planner.force("k_split=2 rows=64"):
        words = planner.describe("nvfp4", 16, 4096, 4096, card=card).split()
    assert {"rows=64", "k_split=2"} < set(words)


@pytest.mark.parametrize("text", ["scaled x=any", "bf16 x=staged rows=64 tokens=16 k_split=many"])
def test_an_unknown_plan_is_refused(text):
    with pytest.raises(ValueError, match="plan: expected"), planner.force(text):
        pass


@pytest.mark.parametrize("card", [MI355X, MI300X])
def test_check_reaches_every_kernel_and_the_reduction(monkeypatch, card):
    monkeypatch.setattr(planner, "current_card", lambda: card)
    reached = set()
    for name, selection in check._kernels(torch.device("cuda")):
        with selection:
            if any(describe_plan(case, card).startswith(name) for case in check._cases()):
                reached.add(name)
    assert reached > set(planner.kernels(card))
    assert any("k_split=2" in name for name in reached)


@pytest.mark.parametrize("hip", [None, "7.1"])
@pytest.mark.parametrize("is_built", [False, True])
def test_rocm_torch_gets_the_hip_library(monkeypatch, tmp_path, hip, is_built):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(_native, "__file__", str(tmp_path / "_native" / "__init__.py"))
    if is_built:
        (tmp_path / "_libtorch_fp4_hip.so").touch()
    assert _native._default_path().stem.endswith("_hip") == bool(hip and is_built)
