"""What the built library holds for each NVIDIA architecture. It needs cuobjdump, and no GPU."""

import functools
import os
import re
import shutil
import subprocess
import sysconfig

import pytest

from torch_fp4 import _native

TOOLS = os.pathsep.join([f"{sysconfig.get_path('purelib')}/nvidia/cu13/bin", os.environ["PATH"]])


def require(architecture):
    if architecture not in _native.build_info().architectures:
        pytest.skip(f"the library was not built for {architecture}")
    if not (shutil.which("cuobjdump", path=TOOLS) and shutil.which("nvdisasm", path=TOOLS)):
        pytest.skip("cuobjdump and nvdisasm are not installed; the dev extra has them")


def dump(architecture, *options):
    command = ["cuobjdump", "-arch", architecture.rstrip("f"), *options, _native.library._name]
    environment = os.environ | {"PATH": TOOLS}
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True
    ).stdout


@functools.cache
def stack_bytes(architecture):
    """For each kernel, by its mangled name."""
    found = re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+)", dump(architecture, "-res-usage"))
    return {name: int(stack) for name, stack in found}


def code_of(architecture, pattern):
    name = next(name for name in stack_bytes(architecture) if re.search(pattern, name))
    return dump(architecture, "-sass", "-fun", name)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a", "sm_100f", "sm_120f"])
def test_no_kernel_spills(architecture):
    require(architecture)
    kernels = stack_bytes(architecture)
    assert len(kernels) > 80
    assert [name for name, stack in kernels.items() if stack] == []


@pytest.mark.parametrize("architecture", ["sm_100f", "sm_120f"])
def test_blackwell_converts_in_hardware(architecture):
    require(architecture)
    assert "F2FP.SATFINITE.E2M1" in code_of(architecture, r"\dquantize_kernel")
    # NVFP4 times packed x.
    assert "F2FP.F16.E2M1" in code_of(architecture, r"gemv_kernel.*FormatE0E.*SourceE2E")


@pytest.mark.parametrize(
    ("math", "instruction"),
    [
        ("UnpackingMath", "HGMMA"),
        ("Fp8Math", "QGMMA"),
        ("Li128ELi256ELb1E", "HGMMA"),
        ("Li192ELi128ELb1E", "HGMMA"),
    ],
    ids=["bfloat16", "fp8", "grouped-direct", "grouped"],
)
def test_hopper_keeps_wgmmas_in_flight(math, instruction):
    """Where it cannot prove the registers safe, ptxas waits after every wgmma instead."""
    require("sm_90a")
    code = code_of("sm_90a", math)
    assert "UTMALDG" in code
    assert code.count(instruction) > code.count("WARPGROUP.DEPBAR") > 0


def test_the_widest_lossy_tile_keeps_a_wgmma_in_flight():
    """It waits after each wgmma, but only for the one before."""
    require("sm_90a")
    code = code_of("sm_90a", "Fp8Math.*FormatE0E.*Li128ELi256ELb0E")
    assert code.count("WARPGROUP.DEPBAR.LE gsb0, 0x1") == code.count("QGMMA") > 0
