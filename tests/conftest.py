"""Options and fixtures. docs/testing.md explains the options; `-m cuda` selects the GPU tests."""

import importlib
import math
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from vllm_processes import in_vllm, vllm_environment  # noqa: F401

import torch_fp4
from torch_fp4 import _native
from torch_fp4._cli import main

ROOT = Path(__file__).resolve().parent.parent
GOLDEN = Path(os.environ.get("TORCH_FP4_GOLDEN") or ROOT.parent / "shared" / "golden")

if "PYTEST_XDIST_WORKER" in os.environ:
    # Each worker would otherwise start a thread, and a compiler, for every core.
    torch.set_num_threads(2)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# Inductor's caches do not notice a changed fake kernel.
os.environ.setdefault("TORCHINDUCTOR_FX_GRAPH_CACHE", "0")
os.environ.setdefault("TORCHINDUCTOR_AUTOGRAD_CACHE", "0")
if sys.platform == "linux":
    # Process groups stay on the loopback interface.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")


def pytest_addoption(parser):
    parser.addoption("--examples", type=int, default=0, help="at least so many for random tests")
    parser.addoption("--large", action="store_true", help="multiply gigabytes on the CPU too")


def pytest_generate_tests(metafunc):
    """A random test draws `examples(count)` inputs from `seed`. More seeds make a longer run."""
    if marker := metafunc.definition.get_closest_marker("examples"):
        seeds = max(1, math.ceil(metafunc.config.getoption("examples") / marker.args[0]))
        metafunc.parametrize("seed", range(seeds))


@pytest.fixture
def examples(request):
    return request.node.get_closest_marker("examples").args[0]


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        if not torch.cuda.is_available():
            pytest.skip("there is no CUDA device")
        if _native.build_info().toolkit is None:
            pytest.skip("torch_fp4 was built without CUDA")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _transformers_as_it_was():
    """Importing the integration changes transformers for good, and some tests need it unchanged."""
    yield
    if sys.modules.pop("torch_fp4.integrations.transformers", None):
        from transformers import PreTrainedConfig, PreTrainedModel, modeling_utils

        for owner, name, kind in (
            (modeling_utils, "get_hf_quantizer", lambda function: function),
            (PreTrainedConfig, "get_config_dict", classmethod),
            (PreTrainedModel, "_finalize_model_loading", staticmethod),
        ):
            setattr(owner, name, kind(getattr(owner, name).__wrapped__))


@pytest.fixture
def integration():
    pytest.importorskip("transformers")
    return importlib.import_module("torch_fp4.integrations.transformers")


@pytest.fixture(params=["from_pretrained", "AutoModel"])
def load(request):
    """Each way of loading a language model."""
    transformers = pytest.importorskip("transformers")
    if request.param == "from_pretrained":
        return torch_fp4.from_pretrained
    request.getfixturevalue("integration")
    return transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture
def load_golden():
    """Loads a file of other libraries' results."""
    if not GOLDEN.is_dir():
        pytest.skip("other libraries' outputs are not here; TORCH_FP4_GOLDEN names their folder")
    return lambda name, device="cpu": load_file(GOLDEN / f"{name}.safetensors", device=device)


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs a command line in `tmp_path`, and returns its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(line, *more):
        try:
            status = main([*line.split(), *more])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def fresh_python():
    """Runs a program in a new interpreter, and returns what it printed."""

    def run(program, **environment):
        process = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(program)],
            cwd=ROOT,
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert process.returncode == 0, process.stderr
        return process.stdout.strip()

    return run
