"""Finds the compilers, and says at once when one is missing or too old."""

import importlib.machinery
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

# The oldest that torch 2.11 is built for, and that CI builds with.
OLDEST_CUDA = (12, 6)
# The last part of C++20 that the sources need came with the library of g++ 11.
CXX_PROBE = """
#include <version>
#ifndef __cpp_lib_bit_cast
#error std::bit_cast is missing
#endif
"""


@dataclass(frozen=True)
class Architecture:
    name: str
    major: int
    oldest_toolkit: tuple[int, int]
    gencode: str


# The PTX in the first entry serves every card that has no entry of its own.
SM80 = Architecture("sm_80", 8, OLDEST_CUDA, "arch=compute_80,code=[sm_80,compute_80]")
SM90 = Architecture("sm_90a", 9, OLDEST_CUDA, "arch=compute_90a,code=sm_90a")
SM100 = Architecture("sm_100f", 10, (12, 9), "arch=compute_100f,code=sm_100f")
SM120 = Architecture("sm_120f", 12, (12, 9), "arch=compute_120f,code=sm_120f")
ARCHITECTURES = (SM80, SM90, SM100, SM120)
GENERATIONS = {"Turing": [7], "Ampere": [8], "Ada": [8], "Hopper": [9], "Blackwell": [10, 12]}


@dataclass(frozen=True)
class Toolkit:
    nvcc: str
    version: tuple[int, int]
    architectures: list[Architecture]


AMD_ARCHITECTURES = ("gfx942", "gfx950")
OLDEST_ROCM = (7, 0)
USUAL_ROCM = Path("/opt/rocm")
AMD_DRIVER = Path("/dev/kfd")


@dataclass(frozen=True)
class Rocm:
    home: Path
    clang: str
    version: tuple[int, int]


class BuildError(Exception):
    """Something that the user can put right; the message says how."""


def choose_architectures(arch_list: str, version: tuple[int, int]) -> list[Architecture]:
    """Return what serves the cards in a TORCH_CUDA_ARCH_LIST, or all cards if it is empty."""
    available = {arch.major: arch for arch in ARCHITECTURES if version >= arch.oldest_toolkit}
    entries = arch_list.replace(";", " ").replace(",", " ").split()
    if not entries or entries == ["All"]:
        return list(available.values())
    chosen = set()
    for entry in entries:
        card = entry.removesuffix("+PTX")
        if number := re.fullmatch(r"(\d+)\.\d[af]?", card):
            majors = [int(number[1])]
        elif card in GENERATIONS:
            majors = GENERATIONS[card]
        else:
            raise BuildError(f"TORCH_CUDA_ARCH_LIST must look like '8.0;9.0+PTX', got {entry!r}")
        chosen |= {available.get(major, SM80) for major in majors if major >= SM80.major}
        if card != entry:
            chosen.add(SM80)
    if not chosen:
        raise BuildError(
            f"TORCH_CUDA_ARCH_LIST must name a card of capability 8.0 or later, got {arch_list!r}. "
            "Set TORCH_FP4_CUDA=0 to build for the CPU alone."
        )
    return [arch for arch in ARCHITECTURES if arch in chosen]


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    preferred = shutil.which(f"{home}/bin/nvcc") if home else None
    return preferred or shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


def read_switch(name: str) -> str:
    switch = os.environ.get(name, "")
    if switch not in ("", "0", "1"):
        raise BuildError(f"{name} must be 0 or 1, got {switch!r}")
    return switch


def release_of(nvcc: str) -> tuple[int, int]:
    release = re.search(r"release (\d+)\.(\d+)", version_text(nvcc))
    return (int(release[1]), int(release[2])) if release else (0, 0)


def find_toolkit() -> Toolkit | None:
    switch = read_switch("TORCH_FP4_CUDA")
    if switch == "0":
        return None
    nvcc = find_nvcc()
    if nvcc and (version := release_of(nvcc)) >= OLDEST_CUDA:
        arch_list = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
        return Toolkit(nvcc, version, choose_architectures(arch_list, version))
    oldest = "{}.{}".format(*OLDEST_CUDA)
    problem = f"{nvcc} is older than CUDA {oldest}" if nvcc else "nvcc was not found"
    if switch == "1":
        raise BuildError(f"{problem}. Point CUDA_HOME at a CUDA toolkit, {oldest} or later.")
    print(f"torch_fp4: {problem}, so this build has no CUDA code", file=sys.stderr)
    return None


def find_rocm_home() -> Path | None:
    """Where torch would look: the variables, AMD's wheel, the usual folder, and around hipcc."""
    if named := os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME"):
        return Path(named).absolute()
    # pip takes the installed packages off sys.path while it builds.
    folders = [*sys.path, sysconfig.get_path("platlib")]
    wheel = importlib.machinery.PathFinder.find_spec("_rocm_sdk_core", folders)
    if wheel and wheel.origin:
        return Path(wheel.origin).parent
    if USUAL_ROCM.exists():
        return USUAL_ROCM
    hipcc = shutil.which("hipcc")
    return Path(hipcc).resolve().parent.parent if hipcc else None


def find_rocm() -> Rocm | None:
    switch, found = read_switch("TORCH_FP4_ROCM"), find_rocm_home()
    if switch == "0" or not (switch or found or AMD_DRIVER.exists()):
        return None
    home = found or USUAL_ROCM
    header = home / "include" / "hip" / "hip_version.h"
    text = header.read_text() if header.exists() else ""
    release = re.search(r"HIP_VERSION_MAJOR (\d+).*?HIP_VERSION_MINOR (\d+)", text, re.DOTALL)
    version = (int(release[1]), int(release[2])) if release else (0, 0)
    clang = Path(os.environ.get("HIP_CLANG_PATH") or home / "lib" / "llvm" / "bin") / "clang++"
    if version < OLDEST_ROCM:
        problem = f"{home} is older than ROCm 7" if release else f"{header} was not found"
    elif not shutil.which(clang):
        problem = f"{clang} was not found"
    else:
        return Rocm(home, str(clang), version)
    if switch == "1":
        raise BuildError(f"{problem}. Point ROCM_PATH at ROCm, 7.0 or later.")
    print(f"torch_fp4: {problem}, so this build has no code for AMD GPUs", file=sys.stderr)
    return None


def first_error(command: list[str], source: str = "") -> str | None:
    """Why a command fails, if it does."""
    process = subprocess.run(command, input=source, capture_output=True, text=True)
    if process.returncode == 0:
        return None
    lines = process.stderr.splitlines() or [f"status {process.returncode}"]
    return next((line for line in lines if "error" in line), lines[0])


def find_compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    advice = "Install g++ 11 or later, or set CXX."
    if not shutil.which(command[0]):
        raise BuildError(f"{command[0]} was not found. {advice}")
    flags = shlex.split(os.environ.get("CXXFLAGS", ""))
    if error := first_error([*command, "-std=c++20", *flags, "-E", "-x", "c++", "-"], CXX_PROBE):
        raise BuildError(f"{shlex.join(command)} lacks parts of C++20 ({error}). {advice}")
    return command


def check_nvcc_accepts(compiler: list[str], toolkit: Toolkit) -> None:
    """Each toolkit refuses host compilers that are newer than itself."""
    flags = [f"-ccbin={compiler[-1]}", *shlex.split(os.environ.get("NVCCFLAGS", ""))]
    if error := first_error([toolkit.nvcc, *flags, "-E", "-x", "cu", os.devnull]):
        raise BuildError(
            f"{toolkit.nvcc} does not work with {compiler[-1]} ({error}). Set CXX to a compiler "
            "that it supports, or CUDA_HOME to a newer toolkit, or TORCH_FP4_CUDA=0."
        )


def find_ninja() -> str:
    # pip puts it beside the interpreter, which is not on PATH in an inactive environment.
    ninja = shutil.which("ninja", path=sysconfig.get_path("scripts")) or shutil.which("ninja")
    if not ninja:
        raise BuildError("ninja was not found. Run `pip install ninja`.")
    return ninja


def version_text(*program: str) -> str:
    return subprocess.check_output([*program, "--version"], text=True)
