"""vLLM changes torch as it is imported, so the tests keep it in processes of their own."""

import importlib.util
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
_ON_THIS_MACHINE_ONLY = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}


@pytest.fixture(scope="session")
def vllm_environment(tmp_path_factory):
    """In it vLLM finds the plugin as if installed, by the entry point in pyproject.toml."""
    if not importlib.util.find_spec("vllm"):
        pytest.skip("vLLM is not installed; .ci/vllm installs it and runs these tests")
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    site = tmp_path_factory.mktemp("site")
    (record := site / "torch_fp4-0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: torch_fp4\nVersion: 0\n")
    with (record / "entry_points.txt").open("w") as file:
        for group, points in project["entry-points"].items():
            print(f"[{group}]", *map("=".join, points.items()), sep="\n", file=file)
    path = os.pathsep.join(filter(None, [str(site), str(ROOT), os.environ.get("PYTHONPATH")]))
    # vLLM stores what it compiles through inductor's caches, which the other tests turn off.
    cache = {f"TORCHINDUCTOR_{name}_CACHE": "1" for name in ("FX_GRAPH", "AUTOGRAD")}
    cache |= {"VLLM_CACHE_ROOT": str(site / "cache")}
    return _ON_THIS_MACHINE_ONLY | cache | {"PYTHONPATH": path, "TORCH_FP4_VLLM": "on"}


@pytest.fixture(scope="session")
def in_vllm(vllm_environment, tmp_path_factory):
    """Calls a function of `vllm_on_cpu` on each rank, and returns the first rank's result."""

    def call(function, *arguments, ranks=1, **options):
        store = tmp_path_factory.mktemp("ranks") / "store"
        job = (function, arguments, options)
        calls = [each.submit(_call, (at, ranks, store), *job) for at, each in pools[:ranks]]
        # A rank that fails takes the other with it, and either may hold the cause.
        if errors := [error for each in calls if (error := each.exception(timeout=600))]:
            raise next((x for x in errors if "closed by peer" not in str(x)), errors[0])
        return calls[0].result()

    options = (1, multiprocessing.get_context("spawn"), _enter, (vllm_environment,))
    with ProcessPoolExecutor(*options) as first, ProcessPoolExecutor(*options) as second:
        pools = list(enumerate((first, second)))
        yield call


def _enter(environment):
    os.environ.update(environment, CUDA_VISIBLE_DEVICES="")
    sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)


def _call(place, function, arguments, options):
    from vllm_on_cpu import decisions, models, parts, rank

    functions = vars(decisions) | vars(models) | vars(parts)
    with rank.as_rank(*place):
        return functions[function](*arguments, **options)
