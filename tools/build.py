"""Build the native library with ninja. Needs a C++20 compiler, but neither torch nor a GPU.

A source's path decides how it is compiled:

    binding/*.cpp, cpu/**/*.cpp    for the host; *avx2.cpp and *avx512.cpp with those instructions
    cuda/**/*.cpp, hip/*.cpp       for the host, in every build: the planners need no GPU header
    cuda/**/*.cu                   by nvcc, for every chosen architecture
    cuda/sm90/**/*.cu              by nvcc, for sm_90a alone
    hip/*.hip                      by ROCm's clang, into a second library for ROCm builds of torch

Environment: TORCH_FP4_CUDA (0: no CUDA; 1: fail without nvcc), TORCH_CUDA_ARCH_LIST, CUDA_HOME,
TORCH_FP4_ROCM (likewise), ROCM_PATH or ROCM_HOME, HIP_CLANG_PATH, CXX, CXXFLAGS, NVCCFLAGS,
HIPFLAGS, MAX_JOBS.
"""

import argparse
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import toolchains
from toolchains import AMD_ARCHITECTURES, SM90, BuildError, Rocm, Toolkit

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ROOT / "torch_fp4" / "csrc"
LIBRARY = "_libtorch_fp4.so"
HIP_LIBRARY = "_libtorch_fp4_hip.so"

COMMON_FLAGS = ["-std=c++20", "-O3", f"-I{SOURCES}"]
# Contraction would round differently on hosts with and without FMA, and change quantised bytes.
HOST_FLAGS = ["-fPIC", "-fvisibility=hidden", "-ffp-contract=off"]
# With GNU extensions glibc declares sinpi (from 2.41) and rsqrt (from 2.42), and CUDA's own
# declarations clash with those. The price is that a .cu file cannot include <atomic> or <mutex>.
NO_GNU_EXTENSIONS = ["-U_GNU_SOURCE", "-D_DEFAULT_SOURCE"]
AVX2_FLAGS = ["-mavx2", "-mfma", "-mf16c"]
ISA_FLAGS = {
    "avx2.cpp": AVX2_FLAGS,
    "avx512.cpp": [*AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq"],
}


@dataclass(frozen=True)
class Library:
    """`objects` gives each object's source and command by its name, in link order."""

    name: str
    linker: list[str]
    objects: dict[str, tuple[Path, list[str]]]


def build_info_flag(compiler: list[str], gpus: Toolkit | Rocm | None) -> str:
    """Return the definition of what `torch_fp4_build_info` reports."""
    names = [arch.name for arch in gpus.architectures] if isinstance(gpus, Toolkit) else []
    fields = {
        "architectures": AMD_ARCHITECTURES if isinstance(gpus, Rocm) else names,
        "toolkit": "{}.{}".format(*gpus.version) if gpus else None,
        "compiler": toolchains.version_text(*compiler).splitlines()[0],
    }
    return f"-DFP4_BUILD_INFO={json.dumps(json.dumps(fields))}"


def host_command(compiler: list[str], common: list[str]) -> list[str]:
    extra = shlex.split(os.environ.get("CXXFLAGS", ""))
    return [*compiler, *common, *HOST_FLAGS, "-Wall", "-Wextra", *extra]


def compile_commands(
    compiler: list[str], toolkit: Toolkit | None
) -> Iterator[tuple[Path, list[str]]]:
    """Yield each source with its command, in link order."""
    common = list(COMMON_FLAGS)
    if toolkit:
        common.append("-DFP4_WITH_CUDA")
        if SM90 in toolkit.architectures:
            common.append("-DFP4_WITH_SM90")

    host = host_command(compiler, common)
    for source in sorted(SOURCES.rglob("*.cpp")):
        if source.name == "build_info.cpp":
            yield source, [*host, build_info_flag(compiler, toolkit)]
        elif not source.name.endswith(tuple(ISA_FLAGS)):
            yield source, host

    if toolkit:
        device = [*nvcc_command(compiler, toolkit), *common, "--expt-relaxed-constexpr"]
        device += [f"-Xcompiler={','.join(HOST_FLAGS)}", "-Xfatbin=-compress-all"]
        device += NO_GNU_EXTENSIONS
        device += shlex.split(os.environ.get("NVCCFLAGS", ""))
        for source in sorted(SOURCES.glob("cuda/**/*.cu")):
            hopper_only = source.is_relative_to(SOURCES / "cuda" / "sm90")
            targets = [arch for arch in toolkit.architectures if arch == SM90 or not hopper_only]
            if targets:
                yield source, [*device, *(f"-gencode={arch.gencode}" for arch in targets)]

    # The linker keeps the first copy of an inline function, so the widest instructions come last.
    if platform.machine() == "x86_64":
        for ending, flags in ISA_FLAGS.items():
            for source in sorted(SOURCES.rglob(f"*{ending}")):
                yield source, [*host, *flags]


def nvcc_command(compiler: list[str], toolkit: Toolkit) -> list[str]:
    return [toolkit.nvcc, f"-ccbin={compiler[-1]}"]


def link_command(compiler: list[str], toolkit: Toolkit | None) -> list[str]:
    if not toolkit:
        return compiler
    # nvcc knows where its static runtime lies, except in the wheels, which have lib for lib64.
    command = [*nvcc_command(compiler, toolkit), "-cudart=static", "-nodlink"]
    lib = Path(toolkit.nvcc).resolve().parent.parent / "lib"
    return [*command, f"-L{lib}"] if (lib / "libcudart_static.a").exists() else command


def main_library(compiler: list[str], toolkit: Toolkit | None) -> Library:
    objects = {
        f"{source.relative_to(SOURCES)}.o": (source, words)
        for source, words in compile_commands(compiler, toolkit)
    }
    return Library(LIBRARY, link_command(compiler, toolkit), objects)


def hip_command(rocm: Rocm) -> list[str]:
    """Return the command that compiles a .hip file, less the architectures."""
    command = [rocm.clang, "-x", "hip", f"--rocm-path={rocm.home}", *COMMON_FLAGS, *HOST_FLAGS]
    command += ["-include", "hip/hip_runtime.h", "-Wall", "-Wextra"]
    # Where AMD's wheels keep them, and clang does not look.
    if (device_libraries := rocm.home / "lib" / "llvm" / "amdgcn" / "bitcode").is_dir():
        command.append(f"--rocm-device-lib-path={device_libraries}")
    return command + shlex.split(os.environ.get("HIPFLAGS", ""))


def hip_library(compiler: list[str], rocm: Rocm, main: Library) -> Library:
    """The main library's host code with the HIP back end in place of CUDA's.

    It names no HIP runtime. Torch brings its own, and a second one would not know torch's streams.
    """
    device = [*hip_command(rocm), *(f"--offload-arch={name}" for name in AMD_ARCHITECTURES)]
    host = host_command(compiler, [*COMMON_FLAGS, "-DFP4_WITH_HIP"])
    own = dict.fromkeys(sorted(SOURCES.glob("hip/*.hip")), device)
    own[SOURCES / "binding" / "call.cpp"] = host
    own[SOURCES / "binding" / "build_info.cpp"] = [*host, build_info_flag(compiler, rocm)]
    objects = {f"rocm/{source.name}.o": (source, words) for source, words in own.items()}
    for name, (source, words) in main.objects.items():
        if source.suffix == ".cpp" and source not in own:
            objects[name] = source, words
    return Library(HIP_LIBRARY, compiler, objects)


def ninja_file(compiler: list[str], libraries: list[Library]) -> str:
    def path(name: Path | str) -> str:
        return re.sub(r"([$ :])", r"$\1", str(name))

    def command(words: list[str]) -> str:
        return shlex.join(words).replace("$", "$$")

    # An empty libtorch.so leaves that name among the library's dependencies. When it is loaded,
    # the name matches the copy that torch has brought, whichever version and build that is.
    lines = [
        "rule stub",
        f"  command = {command(compiler)} -shared -x c++ /dev/null -Wl,-soname,$out -o $out",
        "rule compile",
        "  command = $compiler -MD -MF $out.d -c $in -o $out",
        "  description = $out",
        "  depfile = $out.d",
        "  deps = gcc",
        "rule link",
        "  command = $linker -shared $in -o $out"
        " -Xlinker --version-script=exports.map -Xlinker --no-as-needed -L. -ltorch",
        "  description = $out",
        "build libtorch.so: stub",
    ]
    objects = {name: job for library in libraries for name, job in library.objects.items()}
    for name, (source, words) in objects.items():
        lines += [f"build {path(name)}: compile {path(source)}", f"  compiler = {command(words)}"]
    for library in libraries:
        inputs = " ".join(map(path, library.objects))
        lines.append(f"build {library.name}: link {inputs} | libtorch.so")
        lines.append(f"  linker = {command(library.linker)}")
    return "\n".join(lines) + "\n"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other builds out of it."""
    import fcntl

    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def run_ninja(folder: Path, compiler: list[str], libraries: list[Library]) -> bool:
    """Return whether the libraries were built in `folder`."""
    (folder / "build.ninja").write_text(ninja_file(compiler, libraries))
    (folder / "exports.map").write_text("{ global: torch_fp4_*; local: *; };\n")
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    return subprocess.call([toolchains.find_ninja(), "-j", jobs], cwd=folder) == 0


def install(library: Path, output: Path) -> None:
    """Replace `output` by renaming, so that a process that has it loaded is not disturbed."""
    if output.exists() and output.stat().st_mtime_ns == library.stat().st_mtime_ns:
        return
    output.parent.mkdir(parents=True, exist_ok=True)
    partial = output.with_suffix(f".{os.getpid()}.so")
    shutil.copy2(library, partial)
    partial.replace(output)


def build(output: Path, folder: Path | None) -> None:
    if sys.platform != "linux":
        raise BuildError(f"only Linux is supported, got {sys.platform}")
    compiler = toolchains.find_compiler()
    toolkit, rocm = toolchains.find_toolkit(), toolchains.find_rocm()
    if toolkit:
        toolchains.check_nvcc_accepts(compiler, toolkit)
    libraries = [main_library(compiler, toolkit)]
    if rocm:
        libraries.append(hip_library(compiler, rocm, libraries[0]))
    # One folder per configuration, so that switching between them recompiles nothing.
    variant = "-".join(arch.name for arch in toolkit.architectures) if toolkit else "cpu"
    folder = folder or ROOT / "build" / variant
    with locked(folder):
        if not run_ninja(folder, compiler, libraries):
            hint = " TORCH_FP4_CUDA=0 leaves the CUDA code out." if toolkit else ""
            hint += " TORCH_FP4_ROCM=0 leaves the HIP code out." if rocm else ""
            raise BuildError(f"the build failed; the compiler's output is above.{hint}")
        install(folder / LIBRARY, output)
        hip_output = output.with_stem(f"{output.stem}_hip")
        if rocm:
            install(folder / HIP_LIBRARY, hip_output)
        else:
            hip_output.unlink(missing_ok=True)  # it would hide the newer library


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--output", type=Path, default=SOURCES.parent / LIBRARY, help="default: in the package"
    )
    parser.add_argument("--build-dir", type=Path, help="for the objects; default: under build/")
    arguments = parser.parse_args()
    try:
        build(arguments.output, arguments.build_dir)
    except BuildError as error:
        sys.exit(f"torch_fp4: {error}")


if __name__ == "__main__":
    main()
