"""Time the ops beside the memory floor, torch's own products and other FP4 libraries."""

import argparse
import contextlib
import importlib.util
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from tqdm import tqdm

from torch_fp4._bench import rivals, timing
from torch_fp4._bench.groups import DEFAULT_GROUPS, GROUPS, Row
from torch_fp4._bench.report import OURS, Report, Result, contenders_of, sections
from torch_fp4._bench.runner import GPU_ONLY_RIVALS, RIVALS, Runner
from torch_fp4._bench.table import Table
from torch_fp4._cli import arguments as shared
from torch_fp4._cli import info
from torch_fp4._cli.arguments import UsageError
from torch_fp4._native import planner

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
# Brief rows take less time than writing hundreds of results does.
_SECONDS_BETWEEN_WRITES = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--group",
        choices=[*GROUPS, "all"],
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help=f"{', '.join(GROUPS)} or all; default: {' '.join(DEFAULT_GROUPS['cuda'])} on a GPU, "
        "otherwise cpu",
    )
    parser.add_argument(
        "--rivals",
        choices=[*RIVALS, "none"],
        nargs="+",
        action="extend",
        metavar="NAME",
        help=f"{', '.join(RIVALS)} or none; default: those that suit the device",
    )
    parser.add_argument(
        "--device", type=shared.device, help="cpu or cuda[:N]; default: a GPU if any"
    )
    parser.add_argument("--plan", help="force a CUDA plan, as `info` prints it")
    parser.add_argument(
        "--brief", action="store_true", help="take rougher times, in a fraction of the time"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw them: .png, .svg or .pdf")
    parser.add_argument(
        "--from-json", type=Path, metavar="FILE", help="print or plot an earlier run"
    )
    shared.add_product_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    _check_outputs(arguments)
    report = _read_report(arguments) if arguments.from_json else _measure(arguments)
    if arguments.plot:
        from torch_fp4._bench import plot

        _write(arguments.plot, plot.render(report, arguments.plot.suffix.removeprefix(".")))
    elif arguments.from_json:
        _print_report(report)
    failed = not arguments.from_json and any(OURS in result.errors for result in report.results)
    return 1 if failed else 0


def _measure(arguments: argparse.Namespace) -> Report:
    device = arguments.device or next(iter(shared.usable_gpus()), torch.device("cpu"))
    groups = _groups(arguments, device)
    runner = Runner(device, _rivals(arguments.rivals, device))
    rows = list(itertools.chain.from_iterable(groups.values()))
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        if arguments.brief:
            stack.enter_context(timing.brief())
        if arguments.plan:
            if device.type != "cuda":
                raise UsageError("--plan needs a GPU")
            try:
                stack.enter_context(planner.force(arguments.plan))
            except ValueError as error:
                raise UsageError(f"--plan: {error}") from error

        report = Report(info.describe_device(device), info.versions(), brief=arguments.brief)
        print(f"{report.device}; torch {torch.__version__}; {_unit(report)}", flush=True)
        runner.prepare(rows)
        results = itertools.chain.from_iterable(
            _print_group(runner, name, group) for name, group in groups.items()
        )
        progress = tqdm(results, total=len(rows), unit="row", leave=False, disable=None)
        _collect(progress, report, arguments.json)
    return report


def _collect(results: Iterable[Result], report: Report, path: Path | None) -> None:
    """Writes the report as it grows, so that an interrupted run keeps its results."""
    next_write = time.monotonic()
    try:
        for result in results:
            report.results.append(result)
            if path and time.monotonic() >= next_write:
                _write(path, report.to_json().encode())
                next_write = time.monotonic() + _SECONDS_BETWEEN_WRITES
    finally:
        if path and report.results:
            _write(path, report.to_json().encode())


def _unit(report: Report) -> str:
    return "microseconds per call" + ", timed briefly" * report.brief


def _print_group(runner: Runner, group: str, rows: list[Row]) -> Iterator[Result]:
    """Measures the rows, and prints a table for each variant as it goes."""
    for variant in dict.fromkeys(row.variant for row in rows):
        section = [row for row in rows if row.variant == variant]
        contenders = dict.fromkeys(name for row in section for name in runner.contenders(row))
        table = Table(contenders)
        _print_above_progress(table.header(f"{group}: {variant}"))
        results = []
        for row in section:
            results.append(runner.measure(group, row))
            _print_above_progress(table.row(results[-1]))
            yield results[-1]
        if len(results) > 1 and len(contenders) > 1:
            _print_above_progress(table.summary(results))


def _print_report(report: Report) -> None:
    print(f"{report.device}; {_unit(report)}")
    for (group, variant), results in sections(report.results).items():
        contenders = contenders_of(results)
        table = Table(contenders)
        print(table.header(f"{group}: {variant}"), *map(table.row, results), sep="\n")
        if len(results) > 1 and len(contenders) > 1:
            print(table.summary(results))


def _print_above_progress(text: str) -> None:
    tqdm.write(text)
    sys.stdout.flush()


def _groups(arguments: argparse.Namespace, device: torch.device) -> dict[str, list[Row]]:
    own_rows = [Row(case) for case in shared.requested_products(arguments)]
    names = arguments.group or ([] if own_rows else DEFAULT_GROUPS[device.type])
    if "host" in names and device.type != "cuda":
        raise UsageError("--group host needs a GPU")
    if "plans" in names and (device.type != "cuda" or torch.version.hip):
        raise UsageError("--group plans needs an NVIDIA GPU")
    if "all" in names:
        left_out = "plans", "shapes", "cpu" if device.type == "cuda" else "host"
        names = [name for name in GROUPS if name not in left_out or name in names]
    groups = {name: GROUPS[name] for name in names}
    if own_rows:
        groups["shapes"] = groups.get("shapes", []) + own_rows
    return groups


def _rivals(requested: list[str] | None, device: torch.device) -> list[str]:
    if requested is None:
        if device.type == "cpu":
            return ["copy", "bf16", "float32"]
        requested = ["floor", "copy", "bf16", "bf16_x", "exact", "usual"]
        requested += ["humming"] if rivals.humming() else []
    if "none" in requested and set(requested) != {"none"}:
        raise UsageError("--rivals none cannot be combined with a rival")
    for name in requested:
        if name in GPU_ONLY_RIVALS and device.type != "cuda":
            raise UsageError(f"--rivals {name} needs a GPU")
    if "humming" in requested:
        requested = [*requested, "humming_fp8"]
    if "humming_fp8" in requested and not rivals.humming():
        raise UsageError(
            "--rivals humming needs Humming and our adapter for it: in torch_fp4's source tree, "
            "run pip install ./benchmarks/rivals"
        )
    if "marlin" in requested and not rivals.marlin():
        raise UsageError(
            "--rivals marlin needs vLLM 0.26 and our adapter for it: in torch_fp4's source tree, "
            "run pip install './benchmarks/rivals[marlin]'"
        )
    return [name for name in RIVALS if name in requested]


def _read_report(arguments: argparse.Namespace) -> Report:
    """The run in `--from-json`, cut down to any groups that `--group` names."""
    path = arguments.from_json
    measuring = (arguments.rivals, arguments.device, arguments.plan, arguments.json)
    if any(measuring) or arguments.brief or shared.requested_products(arguments):
        raise UsageError("--from-json takes no option but --group and --plot")
    try:
        report = Report.from_json(path.read_text())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise UsageError(f"cannot read {path}: {error}") from error
    if arguments.group and "all" not in arguments.group:
        report.results = [result for result in report.results if result.group in arguments.group]
    if not report.results:
        raise UsageError(f"{path} has no results to show")
    return report


def _check_outputs(arguments: argparse.Namespace) -> None:
    """Refuses now what would fail after minutes of measuring."""
    if arguments.plot:
        if arguments.plot.suffix not in _PLOT_SUFFIXES:
            raise UsageError(
                f"--plot must end in {', '.join(_PLOT_SUFFIXES)}, got {arguments.plot}"
            )
        if importlib.util.find_spec("matplotlib") is None:
            raise UsageError("--plot needs matplotlib: pip install matplotlib")
    outputs = [path for path in (arguments.json, arguments.plot) if path]
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise UsageError("--json and --plot name the same file")
    for path in outputs:
        # Renaming over a device such as /dev/null would replace it.
        if os.path.exists(path) and not os.path.isfile(path):
            raise UsageError(f"cannot write {path}: it is not a regular file")
        try:
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from error


def _write(path: Path, content: bytes) -> None:
    """Replaces the file in one step, so that it is never seen half written."""
    target = path.resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        partial.write_bytes(content)
        partial.replace(target)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)
