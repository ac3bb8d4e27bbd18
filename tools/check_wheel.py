"""Check that one wheel, or an sdist, works under several releases of torch.

For each, it installs torch and the wheel in a throwaway environment, which may take several GB.
There it runs `python -m torch_fp4 check` and tools/check_installed.py. With no wheel it builds one,
as `pip wheel` would.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import build

RELEASES = ("2.11", "2.13", "2.14")


def build_wheel(folder: Path) -> Path:
    command = [
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--quiet",
        "--no-deps",
        f"--wheel-dir={folder}",
    ]
    if subprocess.call([*command, build.ROOT]):
        sys.exit("torch_fp4: the wheel did not build; pip's output is above")
    (wheel,) = folder.glob("*.whl")
    return wheel


def passes(wheel: Path, release: str) -> bool:
    # Neither the checkout nor another library may stand in for the wheel's.
    environment = {name: value for name, value in os.environ.items() if name != "TORCH_FP4_LIBRARY"}
    pip = ["-m", "pip", "install", "--quiet", "--no-compile", "--no-cache-dir"]
    steps = [
        [*pip, f"torch=={release}.*", "numpy", f"{wheel.absolute()}[models]"],
        ["-c", "import torch; print('torch', torch.__version__)"],
        ["-m", "torch_fp4", "check"],
        [str(build.ROOT / "tools" / "check_installed.py")],
    ]
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True, symlinks=True)
        python = [str(Path(folder, "bin", "python")), "-I"]
        return not any(subprocess.call([*python, *step], env=environment) for step in steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", nargs="?", type=Path)
    parser.add_argument("--torch", action="append", help=f"default: {', '.join(RELEASES)}")
    arguments = parser.parse_args()
    if arguments.wheel and not arguments.wheel.is_file():
        parser.error(f"there is no wheel {arguments.wheel}")
    with tempfile.TemporaryDirectory() as folder:
        wheel = arguments.wheel or build_wheel(Path(folder))
        results = {release: passes(wheel, release) for release in arguments.torch or RELEASES}
    for release, passed in results.items():
        print(f"{wheel.name} under torch {release}: {'passed' if passed else 'FAILED'}")
    sys.exit(0 if all(results.values()) else 1)


if __name__ == "__main__":
    main()
