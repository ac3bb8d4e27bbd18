"""What the CUDA back end says of a driver that is too old. It needs nvcc, and no GPU."""

import os
import subprocess

import pytest

import build
import toolchains

PROGRAM = """
#include <cstdio>
#include <exception>
#include "cuda/driver.h"

int main() {
  try {
    fp4::cuda::current_context(0);  // the first thing that any call does
  } catch (const std::exception& error) {
    std::puts(error.what());
  }
}
"""
DRIVER = 'extern "C" int cuDriverGetVersion(int* version) { return *version = VERSION, 0; }'


def test_an_old_driver_gets_advice(tmp_path, monkeypatch):
    """The real CUDA runtime meets a stand-in for a driver of the major release before its own."""
    monkeypatch.setenv("TORCH_FP4_CUDA", "")
    toolkit = toolchains.find_toolkit() or pytest.skip("there is no nvcc")
    compiler, (major, minor) = toolchains.find_compiler(), toolkit.version
    (tmp_path / "main.cpp").write_text(PROGRAM)
    (tmp_path / "old.cpp").write_text(DRIVER.replace("VERSION", str(1000 * (major - 1) + 80)))
    sources = ["-x", "c++", "main.cpp", build.SOURCES / "cuda" / "driver.cu"]
    for command in (
        [*build.link_command(compiler, toolkit), f"-I{build.SOURCES}", *sources, "-o", "main"],
        [*compiler, "-shared", "-fPIC", "old.cpp", "-o", "libcuda.so.1"],
    ):
        subprocess.run(command, cwd=tmp_path, check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    message = subprocess.check_output([tmp_path / "main"], env=environment, text=True)
    assert f"built with CUDA {major}.{minor}, and the driver supports CUDA {major - 1}.8" in message
    assert ("Update the driver to 580 or later" in message) == (major == 13)
    assert "reinstall torch_fp4 with CUDA_HOME set" in message
