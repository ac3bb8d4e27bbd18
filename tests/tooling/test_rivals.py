import importlib.util
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch

from torch_fp4._bench import rivals
from torch_fp4._bench.groups import GROUPS
from torch_fp4._bench.runner import Runner
from torch_fp4._cli import bench
from torch_fp4._cli.arguments import UsageError

GPU = torch.device("cuda")


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    """A folder of installed packages, which has something named Humming."""
    (tmp_path / "humming.py").touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    rivals.humming.cache_clear()
    yield tmp_path
    rivals.humming.cache_clear()
    rivals.marlin.cache_clear()


def rivals_of(group, *names):
    """The rivals that each format's rows get."""
    runner = Runner(GPU, bench._rivals([*names] or None, GPU))
    return {(row.case.format, *runner.contenders(row)[1:]) for row in GROUPS[group]}


def test_a_checkout_times_humming_by_default():
    runner = Runner(GPU, bench._rivals(None, GPU))
    assert runner.contenders(GROUPS["m1"][0]) == ["torch_fp4", "floor", "bf16", "humming"]
    for group in "host", "convert", "experts":
        assert "humming" not in runner.contenders(GROUPS[group][0])


def test_the_adapter_compiles_for_its_own_rows_only(monkeypatch):
    asked = []
    adapter = SimpleNamespace(
        trials=None, fp8_trials=None, compile_kernels=lambda *arguments: asked.extend(arguments)
    )
    products = GROUPS["m1"] + GROUPS["middle_fp8"]
    with monkeypatch.context() as patch:
        patch.setattr(rivals, "humming", lambda: adapter)
        Runner(GPU, ["humming", "humming_fp8"]).prepare(products + GROUPS["convert"])
    assert asked == [products, GROUPS["middle_fp8"][2:], GPU]


@pytest.mark.parametrize(("group", "own"), [("prefill_fp8", "exact"), ("narrow_x", "bf16_x")])
def test_humming_may_narrow_x_where_we_do(group, own):
    both = "floor", "bf16", own, "humming"
    assert rivals_of(group) == {("nvfp4", *both), ("mxfp4", *both, "humming_fp8")}
    assert rivals_of(group, "humming_fp8") == {("nvfp4",), ("mxfp4", "humming_fp8")}
    assert rivals_of("prefill", "humming") == {("nvfp4", "humming"), ("mxfp4", "humming")}


def test_marlin_runs_only_if_named_and_only_on_one_matrix(site, monkeypatch):
    (site / "vllm.py").write_text("raise AssertionError('vLLM was imported')")
    monkeypatch.delitem(sys.modules, "vllm", raising=False)
    assert "marlin" not in bench._rivals(None, GPU)
    assert rivals.marlin.cache_info().currsize == 0
    assert rivals_of("batches", "marlin") == {("nvfp4", "marlin"), ("mxfp4", "marlin")}
    assert rivals_of("moe", "marlin") == {("mxfp4",)}


def test_a_wheel_needs_the_adapter_installed(site, monkeypatch):
    if importlib.util.find_spec("torch_fp4_humming"):
        pytest.skip("the adapter is installed here")
    adapter = rivals._FOLDER_IN_A_CHECKOUT / "torch_fp4_humming.py"
    monkeypatch.setattr(rivals, "_FOLDER_IN_A_CHECKOUT", site / "absent")
    assert "humming" not in bench._rivals(None, GPU)
    with pytest.raises(UsageError, match=r"pip install \./benchmarks/rivals"):
        bench._rivals(["humming"], GPU)

    shutil.copy(adapter, site)
    importlib.invalidate_caches()
    rivals.humming.cache_clear()
    assert bench._rivals(["humming"], GPU) == ["humming", "humming_fp8"]
