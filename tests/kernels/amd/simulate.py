"""Build the HIP back end against the wavefront model, and run tests on it.

    python tests/kernels/amd/simulate.py gfx950 tests/ops/test_products.py -k gemv

The result is a torch_fp4 library whose CPU ops run the unedited HIP kernels, planner and launchers.
"""

import argparse
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[3] / "tools"))

import build
import toolchains

MODEL = Path(__file__).resolve().with_name("model")
FOLDER = build.ROOT / "build" / "wavefront"


def kernel_command(card, *flags):
    """Compiles a .hip file as C++. Of GCC's warnings, two are about what only clang knows."""
    command = [
        *toolchains.find_compiler(),
        *flags,
        *build.COMMON_FLAGS,
        *build.HOST_FLAGS,
        f"-I{MODEL}",
    ]
    command += ["-x", "c++", "-fno-strict-aliasing", "-march=native", f"-D__{card}__"]
    return [*command, "-Wno-attributes", "-Wno-psabi"]


def library(card):
    compiler = toolchains.find_compiler()
    host = build.host_command(compiler, [*build.COMMON_FLAGS, "-O0"])
    objects = {
        f"{source.relative_to(build.SOURCES)}.o": (source, host)
        for source in sorted(build.SOURCES.rglob("*.cpp"))
        if not source.is_relative_to(build.SOURCES / "cpu")
    }
    build_info = build.SOURCES / "binding" / "build_info.cpp"
    objects["binding/build_info.cpp.o"] = build_info, [*host, build.build_info_flag(compiler, None)]
    for source in sorted(build.SOURCES.glob("hip/*.hip")):
        objects[f"{card}/{source.name}.o"] = source, [*kernel_command(card), "-O1"]
    for source in sorted(MODEL.glob("*.cpp")):
        objects[f"{card}/{source.name}.o"] = source, kernel_command(card)
    return build.Library(f"{card}.so", compiler, objects)


def make(wanted):
    """Returns the path of the built library."""
    with build.locked(FOLDER):
        if not build.run_ninja(FOLDER, toolchains.find_compiler(), [wanted]):
            raise toolchains.BuildError(f"{wanted.name} did not build")
    return FOLDER / wanted.name


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("card", choices=toolchains.AMD_ARCHITECTURES)
    parser.add_argument("pytest_arguments", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    os.environ["TORCH_FP4_LIBRARY"] = str(make(library(arguments.card)))
    os.execv(sys.executable, [sys.executable, "-m", "pytest", *arguments.pytest_arguments])


if __name__ == "__main__":
    main()
