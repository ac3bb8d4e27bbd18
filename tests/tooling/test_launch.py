"""What ./run and ./test decide to install and build. Nothing is installed here."""

import os

import pytest

import launch
import toolchains


def test_requirements_are_read_as_pip_reads_them():
    tomllib = pytest.importorskip("tomllib")
    project = tomllib.loads((launch.build.ROOT / "pyproject.toml").read_text())["project"]
    lists = {"dependencies": project["dependencies"], **project["optional-dependencies"]}
    assert {key: launch.requirements(key) for key in lists} == lists
    # pip is given these one by one, and would look for the project itself on an index.
    assert not [name for names in lists.values() for name in names if "fp4" in name]


@pytest.mark.parametrize(
    ("versions", "expected"),
    [
        ("2.14.1, 2.13.0+cpu, 2.13.0, 2.11.0+cpu", "torch==2.13.0+cpu"),
        ("2.14.1, 2.13.0+cu130, 2.9.1+cpu", None),
    ],
)
def test_cpu_torch_is_preferred(versions, expected):
    assert launch.newest_cpu_torch(f"torch (2.14.1)\nAvailable versions: {versions}") == expected


@pytest.mark.parametrize(
    ("gpus", "given", "chosen"),
    [
        ([], {}, {"TORCH_FP4_CUDA": "0", "CUDA_VISIBLE_DEVICES": ""}),
        (["9.0", "8.6"], {}, {"TORCH_FP4_CUDA": "1", "TORCH_CUDA_ARCH_LIST": "9.0;8.6"}),
        (["9.0"], {"TORCH_CUDA_ARCH_LIST": "All"}, {"TORCH_FP4_CUDA": "1"}),
        (["9.0"], {"TORCH_FP4_CUDA": "0"}, {"CUDA_VISIBLE_DEVICES": ""}),
        ([], {"TORCH_FP4_CUDA": "1"}, {"TORCH_CUDA_ARCH_LIST": ""}),
    ],
)
def test_the_build_suits_the_machine(monkeypatch, gpus, given, chosen):
    monkeypatch.setattr(toolchains, "find_nvcc", lambda: "nvcc")
    monkeypatch.setattr(toolchains, "release_of", lambda nvcc: (12, 6))
    monkeypatch.setattr(toolchains, "find_rocm", lambda: None)
    monkeypatch.setattr(os, "environ", dict(given))
    launch.choose_build(gpus)
    assert os.environ == given | chosen


def test_amd_gpus_are_not_hidden(monkeypatch):
    monkeypatch.setattr(toolchains, "find_rocm", lambda: toolchains.Rocm("", "", (7, 0)))
    monkeypatch.setattr(os, "environ", {})
    launch.choose_build([])
    assert os.environ == {"TORCH_FP4_CUDA": "0"}


def test_nvcc_is_not_fetched_for_a_driver_that_cannot_run_it(monkeypatch, tmp_path):
    monkeypatch.setattr(launch.build, "ROOT", tmp_path)
    monkeypatch.setattr(launch, "ask_gpus", lambda field: ["550.54.15"])
    with pytest.raises(toolchains.BuildError, match=r"newer driver than 550\.54\.15"):
        launch.provide_nvcc("nvcc was not found")


def test_an_old_nvcc_is_replaced(monkeypatch, tmp_path):
    installed = []
    monkeypatch.setattr(launch.build, "ROOT", tmp_path)
    monkeypatch.setattr(toolchains, "find_nvcc", lambda: "/usr/bin/nvcc")
    monkeypatch.setattr(toolchains, "release_of", lambda nvcc: (12, 0))
    monkeypatch.setattr(launch, "ask_gpus", lambda field: ["580.95.05"])
    monkeypatch.setattr(launch, "provide_pip", lambda: None)
    monkeypatch.setattr(launch, "pip_install", lambda *words: installed.append(words[-1]))
    monkeypatch.setattr(os, "environ", {})
    launch.choose_build(["9.0"])
    assert installed == [launch.TOOLKIT]
    assert os.environ["CUDA_HOME"].startswith(str(tmp_path))
