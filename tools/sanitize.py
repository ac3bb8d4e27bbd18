"""Run the kernels under sanitizers. Any report makes the command fail.

cpu    builds the library with ASan and UBSan, in build/sanitized, and runs tests on it
cuda   runs tools/cuda_calls.py under memcheck, racecheck and initcheck, on the library as built
"""

import argparse
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import build
import toolchains
from toolchains import BuildError

HOST_FLAGS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
# Ragged products and conversions on each instruction set, then the binding's views and refusals.
CPU_TESTS = (
    "kernels/test_cpu_kernels",
    "ops/test_properties",
    "ops/test_grouped_and_gated",
    "ops/test_norm_and_residual",
    "ops/test_search",
    "ops/test_strides",
    "ops/test_refusals",
)
# Padding keeps a read past one tensor from landing in the next.
CUDA_TOOLS = {"memcheck": ["--padding=512"], "racecheck": [], "initcheck": []}
# These cannot follow cuBLAS's kernels. They report races in them, and their results as unwritten.
WITHOUT_CUBLAS = ("racecheck", "initcheck")


def sanitize_cpu(pytest_arguments: list[str]) -> bool:
    compiler, folder = toolchains.find_compiler(), build.ROOT / "build" / "sanitized"
    library = folder / "sanitized.so"
    settings = {"CXX": shlex.join([*compiler, *HOST_FLAGS]), "CXXFLAGS": "-O1 -g1"}
    command = [sys.executable, build.__file__, f"--output={library}", f"--build-dir={folder}"]
    settings |= {"TORCH_FP4_CUDA": "0", "TORCH_FP4_ROCM": "0"}
    if subprocess.call(command, env=os.environ | settings):
        return False

    # ASan must be the first library in Python, and finds C++'s `throw` only if that is there too.
    runtimes = [
        subprocess.check_output([*compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    settings = {
        "LD_PRELOAD": ":".join(runtimes),
        "TORCH_FP4_LIBRARY": str(library),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python and torch keep their memory to the end
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }
    # pytest's usual capture would swallow the report of a process that dies.
    command = [sys.executable, "-m", "pytest", "-q", "--capture=sys", "-m", "not cuda"]
    command += ["-k", "not compile", *(f"tests/{name}.py" for name in CPU_TESTS)]
    return not subprocess.call(
        command + pytest_arguments, cwd=build.ROOT, env=os.environ | settings
    )


@dataclass(frozen=True)
class Outcome:
    """Of one process under compute-sanitizer."""

    log: str
    status: int | None  # None if it ran out of time

    @property
    def calls(self) -> int:
        return len(re.findall(r"^call ", self.log, re.MULTILINE))

    @property
    def fault(self) -> str | None:
        summaries: list[str] = re.findall(r"^=+ \w+ SUMMARY: (\d+.*)", self.log, re.MULTILINE)
        if reported := [each for each in summaries if re.search("[1-9]", each)]:
            return reported[0]
        if self.status is None:
            return "out of time"
        if self.status:
            return f"exit status {self.status}"
        if not summaries:
            return "the tool gave no summary"
        return None if self.calls else "nothing was launched"

    @property
    def excerpt(self) -> str:
        """The first report with the call before it, or else the end."""
        lines = self.log.splitlines()
        reports = (i for i, line in enumerate(lines) if re.match(r"=+ (?!COMPUTE-SANITIZER)", line))
        start = max(0, min(next(reports, len(lines)) - 1, len(lines) - 12))
        return "\n".join(f"    {line[:240]}" for line in lines[start : start + 12])


def watch(command: list[str], log: Path, seconds: float | None) -> Outcome:
    path = os.pathsep.join(filter(None, [str(build.ROOT), os.environ.get("PYTHONPATH")]))
    # Inside one of torch's cached blocks, no access is out of bounds or uninitialised.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": path}
    with log.open("w") as file:
        process = subprocess.Popen(
            command,
            stdout=file,
            stderr=file,
            env=environment,
            start_new_session=seconds is not None,
        )
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return Outcome(log.read_text(errors="replace"), status)


def find_compute_sanitizer() -> str:
    beside_nvcc = Path(toolchains.find_nvcc() or "nvcc").with_name("compute-sanitizer")
    program = shutil.which("compute-sanitizer") or shutil.which(beside_nvcc)
    if not program:
        raise BuildError("compute-sanitizer was not found. It comes with the CUDA toolkit.")
    return program


def sanitize_cuda(arguments: argparse.Namespace) -> bool:
    program, jobs = find_compute_sanitizer(), {}
    calls = [sys.executable, str(Path(__file__).with_name("cuda_calls.py"))]
    arguments.logs.mkdir(parents=True, exist_ok=True)
    for tool in arguments.tool or CUDA_TOOLS:
        options = [f"--tool={tool}", "--error-exitcode=1", "--show-backtrace=device"]
        for part in range(arguments.parts):
            share = [f"--match={arguments.match}", "--part", str(part), str(arguments.parts)]
            share += ["--skip=matmul"] if tool in WITHOUT_CUBLAS else []
            command = [program, *options, *CUDA_TOOLS[tool], *calls, *share]
            jobs[arguments.logs / f"{tool}-{part}.log"] = command

    with ThreadPoolExecutor(len(jobs)) as pool:
        outcomes = list(pool.map(lambda log: watch(jobs[log], log, arguments.timeout), jobs))
    for log, outcome in zip(jobs, outcomes, strict=True):
        verdict = f"FAILED, {outcome.fault}; see {log}\n{outcome.excerpt}"
        print(f"{log.stem}: {outcome.calls} calls, {verdict if outcome.fault else 'clean'}")
    return not any(outcome.fault for outcome in outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    devices = parser.add_subparsers(dest="device", required=True)
    devices.add_parser("cpu").add_argument("pytest_arguments", nargs="*", help="after --")
    cuda = devices.add_parser("cuda")
    cuda.add_argument("--tool", action="append", choices=CUDA_TOOLS, help="default: all")
    cuda.add_argument("--match", default="", help="only the calls whose names contain this")
    cuda.add_argument("--parts", type=int, default=1, help="processes for each tool")
    cuda.add_argument("--timeout", type=float, help="seconds, after which the command fails")
    cuda.add_argument("--logs", type=Path, default=build.ROOT / "build" / "sanitizer-logs")
    arguments = parser.parse_args()
    try:
        is_cpu = arguments.device == "cpu"
        clean = sanitize_cpu(arguments.pytest_arguments) if is_cpu else sanitize_cuda(arguments)
    except BuildError as error:
        sys.exit(f"torch_fp4: {error}")
    sys.exit(0 if clean else 1)


if __name__ == "__main__":
    main()
