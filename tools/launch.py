"""Set up a checkout, then run Python in it. This is what ./run, ./test and .ci/run call.

It makes build/venv, installs what is missing there, and builds the library for this machine.
A torch that the calling Python already has is borrowed; nothing outside the checkout is changed.
"""

import argparse
import ast
import importlib.metadata
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import build
import toolchains
from toolchains import BuildError

FOLDER = build.ROOT / "build" / "venv"
PYTHON = str(FOLDER / "bin" / "python")
PIP = (PYTHON, "-m", "pip", "--disable-pip-version-check")
OLDEST_TORCH = (2, 11)
# NVIDIA's compiler as wheels, which begin at CUDA 13.
TOOLKIT = "cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.*"
OLDEST_DRIVER_FOR_TOOLKIT = 580


def say(message: str) -> None:
    print(f"torch_fp4: {message}", file=sys.stderr, flush=True)


def output_of(*command: str) -> str:
    """What a command prints, or nothing if it is missing or fails."""
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return ""


def release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def ask_gpus(field: str) -> list[str]:
    return output_of("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader").split()


def requirements(key: str) -> list[str]:
    """An array of pyproject.toml. Python 3.10 has no TOML reader, but it is a Python list too."""
    text = (build.ROOT / "pyproject.toml").read_text()
    array = re.search(rf"^{key} = (\[.*?\])$", text, re.MULTILINE | re.DOTALL)
    if not array:
        raise BuildError(f"pyproject.toml has no list named {key!r}")
    return list(ast.literal_eval(array[1]))


def usable_torch() -> str | None:
    """The version of the calling Python's torch, if it has one that is new enough."""
    try:
        version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return None
    return version if release(version) >= OLDEST_TORCH else None


def newest_cpu_torch(pip_index_output: str) -> str | None:
    """The requirement for a CPU build among the versions that pip lists, newest first."""
    versions = re.findall(r"\b\d+\.\d+\.\d+\+cpu\b", pip_index_output)
    return next((f"torch=={each}" for each in versions if release(each) >= OLDEST_TORCH), None)


def make_environment(borrow: bool) -> None:
    """Make the virtual environment, unless the calling Python has done so before."""
    if Path(sys.prefix).resolve() == FOLDER:
        return
    # --system-site-packages would miss a torch that is itself in a virtual environment.
    sites = {*site.getsitepackages(), site.getusersitepackages()}
    borrowed = [path for path in sys.path if borrow and path in sites]
    lines = [
        f"# Made by {sys.prefix}, Python {sysconfig.get_python_version()}",
        str(build.ROOT),
        *(f"import site; site.addsitedir({path!r})" for path in borrowed),
    ]
    text = "\n".join(lines) + "\n"
    paths = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": FOLDER})) / "checkout.pth"
    if Path(PYTHON).exists() and paths.exists() and paths.read_text() == text:
        return
    say(f"making {FOLDER}" + (f", with the torch of {sys.executable}" if borrow else ""))
    venv.create(FOLDER, clear=True, symlinks=True)
    paths.write_text(text)


def provide_pip() -> None:
    if not output_of(*PIP, "--version") and not output_of(PYTHON, "-m", "ensurepip"):
        raise BuildError("this Python has no pip. On Debian or Ubuntu, install python3-venv.")


def pip_install(*arguments: str) -> None:
    # Most modules are never imported, and Python compiles the others when they first are.
    options = ["--quiet"] if sys.dont_write_bytecode else ["--quiet", "--no-compile"]
    if subprocess.call([*PIP, "install", *options, *arguments], stdout=sys.stderr):
        raise BuildError(f"pip could not install {' '.join(arguments)}; see its output above")


def install(wanted: list[str], prefer_cpu_torch: bool = False) -> None:
    record = FOLDER / "installed.txt"
    done = record.read_text().splitlines() if record.exists() else []
    new = [each for each in dict.fromkeys(wanted) if each not in done]
    if not new:
        return
    provide_pip()
    say(f"installing whichever are missing of {', '.join(new)}")
    pinned = []
    if prefer_cpu_torch and not any(each.startswith("torch") for each in done):
        if cpu_torch := newest_cpu_torch(output_of(*PIP, "index", "versions", "torch")):
            pinned.append(cpu_torch)
        else:
            say(
                "pip offers no CPU build of torch, so it takes the default one, which works too "
                "but is several GB. To avoid that, install a CPU build first."
            )
    pip_install(*new, *pinned)
    record.write_text("\n".join([*done, *new]))


def provide_nvcc(reason: str) -> None:
    folder = build.ROOT / "build" / "toolkit"
    home = folder / "nvidia" / "cu13"
    if not (home / "bin" / "nvcc").exists():
        drivers = ask_gpus("driver_version")
        if drivers and release(drivers[0])[0] < OLDEST_DRIVER_FOR_TOOLKIT:
            raise BuildError(
                f"{reason}, and the one that pip offers needs a newer driver than {drivers[0]}. "
                "Install CUDA 12.6 or a later 12.x, or set TORCH_FP4_CUDA=0 to use the CPU."
            )
        say(f"{reason}; installing CUDA's compiler in {folder}")
        provide_pip()
        pip_install("--no-warn-conflicts", "--target", str(folder), TOOLKIT)
    os.environ["CUDA_HOME"] = str(home)


def choose_build(capabilities: list[str]) -> None:
    """Compile for the GPUs that are here and no others, unless the environment says otherwise."""
    if not os.environ.get("TORCH_FP4_CUDA"):
        os.environ["TORCH_FP4_CUDA"] = "1" if capabilities else "0"
    if os.environ["TORCH_FP4_CUDA"] == "0":
        if not toolchains.find_rocm():  # which obeys this variable too
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # so that programs choose the CPU
    elif os.environ["TORCH_FP4_CUDA"] == "1":
        os.environ.setdefault("TORCH_CUDA_ARCH_LIST", ";".join(capabilities))
        nvcc = toolchains.find_nvcc()
        if not nvcc:
            provide_nvcc("nvcc was not found")
        elif toolchains.release_of(nvcc) < toolchains.OLDEST_CUDA:
            provide_nvcc(f"{nvcc} is too old")


def set_up(extras: list[str]) -> None:
    toolchains.find_compiler()  # before any download
    torch = usable_torch()
    capabilities = [each for each in ask_gpus("compute_cap") if release(each) >= (8, 0)]
    if capabilities and torch and torch.endswith("+cpu"):
        say(f"the installed torch, {torch}, cannot use the GPU")
        capabilities = []
    make_environment(borrow=bool(torch))
    install([] if shutil.which("ninja") else ["ninja"])
    os.environ["PATH"] = f"{FOLDER / 'bin'}{os.pathsep}{os.environ['PATH']}"
    choose_build(capabilities)
    wanted = [each for key in ("dependencies", *extras) for each in requirements(key)]
    wanted += [] if torch else ["numpy"]  # torch warns on import without it
    # The build needs none of these packages, so it runs while they are fetched.
    with subprocess.Popen([PYTHON, build.__file__], stdout=sys.stderr) as builder:
        install(wanted, prefer_cpu_torch=not torch and not capabilities)
    if builder.returncode:
        sys.exit(builder.returncode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--extra", action="append", default=[], help="of pyproject.toml")
    parser.add_argument("python_arguments", nargs="*", help="after --")
    arguments = parser.parse_args()
    try:
        set_up(arguments.extra)
    except BuildError as error:
        sys.exit(f"torch_fp4: {error}")
    os.execv(PYTHON, [PYTHON, *arguments.python_arguments])


if __name__ == "__main__":
    main()
