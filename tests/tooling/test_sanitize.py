"""tools/sanitize.py against a stand-in for compute-sanitizer, and the calls that it watches."""

import math
import os
import subprocess
import sys

import cuda_calls
import pytest
import sanitize

from torch_fp4._native import planner

H100 = planner.CARDS["h100"]
NO_ERRORS = "echo '========= ERROR SUMMARY: 0 errors'"
A_WARNING = "echo '========= RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)'"


@pytest.mark.parametrize(
    ("racecheck", "verdict"),
    [
        (f"echo call a; {NO_ERRORS}", "1 calls, clean"),
        (f"echo call a; {A_WARNING}", "1 calls, FAILED, 1 hazard"),
        (f"echo call a; {NO_ERRORS}; exit 3", "1 calls, FAILED, exit status 3"),
        (NO_ERRORS, "0 calls, FAILED, nothing was launched"),
        ("echo call a", "1 calls, FAILED, the tool gave no summary"),
        ("sleep 60", "0 calls, FAILED, out of time"),
    ],
)
def test_one_fault_fails_the_command(racecheck, verdict, tmp_path):
    program = tmp_path / "compute-sanitizer"
    others = f"echo call a; {NO_ERRORS}"
    program.write_text(
        f"#!/bin/sh\nif [ $1 = --tool=racecheck ]; then {racecheck}; else {others}; fi"
    )
    program.chmod(0o755)
    timeout = ["--timeout=0.2"] if "sleep" in racecheck else []
    process = subprocess.run(
        [sys.executable, sanitize.__file__, "cuda", f"--logs={tmp_path}", *timeout],
        env=os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert f"racecheck-0: {verdict}" in process.stdout
    assert process.returncode == ("FAILED" in verdict)


def test_the_calls_reach_every_kernel():
    products = list(cuda_calls.products(H100))
    for kernel in planner.kernels(H100):
        own = [(plan, case) for plan, case in products if f"{plan} ".startswith(f"{kernel} ")]
        formats, ops = {case.format for _, case in own}, {case.op_name for _, case in own}
        if "fp8" in kernel:
            assert (formats, ops) == ({"mxfp4"}, {"gemm"})
        else:
            assert formats == {"nvfp4", "mxfp4"}, kernel
            assert ops >= {"grouped_gemm", "swiglu", "grouped_swiglu"}, kernel
    for setting in ("k_split=3", "share_x=1"):
        families = {plan.split()[0] for plan, _ in products if setting in plan}
        assert families >= {"wgmma", "wgmma_direct", "wgmma_fp8", "wgmma_lossy"}


def test_a_sample_of_the_calls_gives_results_on_the_cpu():
    for name, call in list(cuda_calls.calls(H100))[::-11]:
        result = call("cpu")
        assert 0 < result.abs().max() < math.inf, name
