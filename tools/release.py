"""Build an sdist, and from it a manylinux wheel with code for every NVIDIA architecture.

It needs a C++20 compiler and nvcc 12.9 or later, but neither torch nor a GPU. It installs the
packaging tools in a throwaway environment. tools/check_wheel.py then tests the two files.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import build
import toolchains
from toolchains import BuildError

TOOLS = ("auditwheel>=6", "build", "patchelf")


def choose_build(cpu_only: bool) -> None:
    """Override the settings that would narrow the build. The HIP code has not run on a card."""
    cuda = "0" if cpu_only else "1"
    os.environ.update(TORCH_FP4_CUDA=cuda, TORCH_CUDA_ARCH_LIST="All", TORCH_FP4_ROCM="0")
    if toolkit := toolchains.find_toolkit():
        left_out = [arch for arch in toolchains.ARCHITECTURES if arch not in toolkit.architectures]
        if left_out:
            names = " and ".join(arch.name for arch in left_out)
            oldest = "{}.{}".format(*max(arch.oldest_toolkit for arch in left_out))
            raise BuildError(
                f"{toolkit.nvcc} cannot compile for {names}. "
                f"Point CUDA_HOME at a CUDA toolkit, {oldest} or later."
            )


def package(scratch: Path) -> list[Path]:
    """Return the sdist and the wheel, both within `scratch`."""
    programs, built, audited = scratch / "venv" / "bin", scratch / "built", scratch / "audited"
    environment = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}

    def run(module: str, *arguments: str | Path) -> None:
        command = [programs / "python", "-m", module, *arguments]
        if subprocess.call(command, cwd=scratch, env=environment):
            raise BuildError(f"{module} failed; its output is above")

    venv.create(programs.parent, with_pip=True, symlinks=True)
    run("pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile", *TOOLS)
    # The wheel is built from the sdist, so the sdist is complete and no stale file gets in.
    run("build", "--outdir", built, build.ROOT)
    # The user's own torch supplies libtorch.so. The tag names the oldest glibc that will do.
    run("auditwheel", "repair", "--exclude=libtorch.so", "-w", audited, *built.glob("*.whl"))
    return [*built.glob("*.tar.gz"), *audited.glob("*.whl")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=build.ROOT / "dist", help="default: dist/")
    parser.add_argument("--cpu", action="store_true", help="leave CUDA out, for a quick trial")
    arguments = parser.parse_args()
    try:
        choose_build(arguments.cpu)
        arguments.output.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            for file in package(Path(scratch)):
                print(shutil.copy(file, arguments.output))
    except (BuildError, OSError) as error:
        sys.exit(f"torch_fp4: {error}")


if __name__ == "__main__":
    main()
