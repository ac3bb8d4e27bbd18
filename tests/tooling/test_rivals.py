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


def test_a_checkout_times_humming_by_default():
    runner = Runner(GPU, bench._rivals(None, GPU))
    assert runner.contenders(GROUPS["m1"][0]) == ["torch_fp4", "floor", "bf16", "humming"]
    for group in "host", "convert", "experts":
        assert "humming" not in runner.contenders(GROUPS[group][0])


def test_the_adapter_compiles_for_its_own_rows_only(monkeypatch):
    asked = []
    adapter = SimpleNamespace(trials=None, compile_kernels=lambda rows, _: asked.extend(rows))
    with monkeypatch.context() as patch:
        patch.setattr(rivals, "humming", lambda: adapter)
        Runner(GPU, ["humming"]).prepare(GROUPS["m1"] + GROUPS["convert"])
    assert asked == GROUPS["m1"]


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
    assert bench._rivals(["humming"], GPU) == ["humming"]
