"""Parallelism in real processes. Starting them is slow, so each group runs every check."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("transformers")
CHECKS = Path(__file__).resolve().with_name("parallel_checks.py")


@pytest.mark.skipif(not torch.distributed.is_available(), reason="torch has no distributed")
@pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked, and read /proc")
@pytest.mark.parametrize(
    ("device", "ranks"), [("cpu", 2), ("cpu", 3), pytest.param("cuda", 1, marks=pytest.mark.cuda)]
)
def test_every_check_on_every_rank(device, ranks, tmp_path, pytestconfig):
    paths = [*map(str, pytestconfig.getini("pythonpath")), os.getenv("PYTHONPATH")]
    environment = {
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""  # CUDA does not survive a fork
    process = subprocess.run(
        [sys.executable, CHECKS, device, str(ranks), tmp_path],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("all checks passed") == ranks
