"""Rewrites the manual's tables of timings from the files in benchmarks/results.

A comment on the line above a table says what it holds:

    <!-- means FILE RIVAL ... -->    geometric means, for the groups that have all these rivals
    <!-- rows FILE GROUP ... -->     every row of these groups, in microseconds
    <!-- models FILES FIELD ... -->  these fields of the model benchmarks' rows; FILES is a glob
    <!-- engines FILE -->            a run of benchmarks.vllm_speed
"""

import argparse
import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.vllm_backends import FP4_BACKENDS
from benchmarks.vllm_engine import BATCHES, PREFILL_TOKENS
from torch_fp4._bench.report import OURS, Report, Result, contenders_of, mean_ratio, sections

RESULTS = Path(__file__).resolve().parent / "results"
PAGES = sorted((RESULTS.parents[1] / "docs").glob("*.md"))

# For each rival, a column's title, and whose time is divided by whose.
_MEANS = {
    "floor": ("time / floor", (OURS, "floor")),
    "copy": ("time / copy", (OURS, "copy")),
    "bf16": ("speed-up over bf16", ("bf16", OURS)),
    "bf16_x": ("speed-up over bfloat16 x", ("bf16_x", OURS)),
    "exact": ("speed-up over exact", ("exact", OURS)),
    "humming": ("speed-up over Humming", ("humming", OURS)),
    "humming_fp8": ("speed-up over Humming with FP8", ("humming_fp8", OURS)),
    "marlin": ("speed-up over Marlin", ("marlin", OURS)),
}
# For each field of a model benchmark's row, a column's title and the format of its cells.
_FIELDS = {
    "model": ("`--model`", "`{}`"),
    "variant": ("variant", "`{}`"),
    "adapters": ("adapters on", "{}"),
    "precision": ("precision", "{}"),
    "batch": ("batch", "{}"),
    "prompt": ("prompt", "{}"),
    "weights_gb": ("size, GB", "{:.1f}"),
    "peak_gb": ("peak memory, GB", "{:.1f}"),
    "tokens_per_second": ("tokens/s", "{:.0f}"),
    "first_token_ms": ("first token, ms", "{:.0f}"),
    "step_ms": ("step, ms", "{:.0f}"),
}


def _read(name: str) -> list[Result]:
    return Report.from_json((RESULTS / name).read_text("utf-8")).results


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |\n" for cells in (header, *rows)]
    return "".join([lines[0], "|---" * len(header) + "|\n", *lines[1:]])


def _time(result: Result, contender: str) -> str:
    if contender not in result.times_us:
        return "failed" if contender in result.errors else ""
    time_us = result.times_us[contender]
    return f"{time_us:.1f}" if time_us < 100 else f"{time_us:.0f}"


def means(file: str, *rivals: str) -> str:
    titles, terms = zip(*(_MEANS[rival] for rival in rivals), strict=True)
    lines = []
    for (group, variant), section in sections(_read(file)).items():
        if set(rivals) <= set(contenders_of(section)):
            ratios = (mean_ratio(section, *each) for each in terms)
            lines.append([f"`{group}`", variant, *(f"{r:.2f}" if r else "" for r in ratios)])
    return _table(["group", "operands", *titles], lines)


def rows(file: str, *groups: str) -> str:
    results = [result for result in _read(file) if result.group in groups]
    if missing := set(groups) - {result.group for result in results}:
        raise ValueError(f"{file} has no group {', '.join(sorted(missing))}")
    contenders = contenders_of(results)
    labels = {"format": "format", "shape": "shape"}
    if len({(result.format, result.shape) for result in results}) < len(results):
        labels["variant"] = "operands"
    lines = [
        [*(getattr(each, field) for field in labels), *(_time(each, name) for name in contenders)]
        for each in results
    ]
    return _table([*labels.values(), *contenders], lines)


def models(files: str, *fields: str) -> str:
    runs = [json.loads(path.read_text("utf-8")) for path in sorted(RESULTS.glob(files))]
    if not runs:
        raise ValueError(f"no file matches {files}")
    results = [run | result for run in runs for result in run["results"]]
    lines = [[_FIELDS[name][1].format(each[name]) for name in fields] for each in results]
    return _table([_FIELDS[name][0] for name in fields], lines)


def engines(file: str) -> str:
    def speeds(row: Any) -> list[float]:
        return [*row["tokens_per_second"], 1 / row["prefill_ms"]]

    def cells(row: Any) -> list[str]:
        rates = (f"{rate:.0f}" for rate in row["tokens_per_second"])
        others = f"{row['prefill_ms']:.1f}", f"{row['start_seconds']:.0f}", f"{row['peak_gb']:.2f}"
        return [row["backend"], *rates, *others]

    found = json.loads((RESULTS / file).read_text("utf-8"))["results"]
    by_name = {row["backend"]: row for row in found}
    ours, *rivals = (speeds(by_name[name]) for name in FP4_BACKENDS)
    gains = [f"{own / max(theirs):.2f}" for own, *theirs in zip(ours, *rivals, strict=True)]
    header = ["back end", f"tokens/s at batch {BATCHES[0]}", *map(str, BATCHES[1:])]
    header += [f"prefill of {PREFILL_TOKENS}, ms", "start-up, s", "peak memory, GB"]
    summary = ["speed-up over the better of Humming and Marlin", *gains, "", ""]
    return _table(header, [*map(cells, found), summary])


_MAKERS: dict[str, Callable[..., str]] = {
    maker.__name__: maker for maker in (means, rows, models, engines)
}
_MARKED_TABLE = re.compile(rf"^(<!-- ({'|'.join(_MAKERS)}) (.*) -->\n)(?:\|.*\n)*", re.MULTILINE)


def with_current_tables(text: str) -> str:
    return _MARKED_TABLE.sub(lambda match: match[1] + _MAKERS[match[2]](*match[3].split()), text)


def main() -> None:
    argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    ).parse_args()
    for page in PAGES:
        page.write_text(with_current_tables(page.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    main()
