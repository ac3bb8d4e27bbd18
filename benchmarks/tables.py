"""Rewrites the tables of docs/performance.md from the reports in benchmarks/results.

A comment on the line above a table says what it holds:

    <!-- means FILE RIVAL ... -->   geometric means, for the groups that have all these rivals
    <!-- rows FILE GROUP ... -->    every row of these groups, in microseconds
"""

import argparse
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from torch_fp4._bench.report import OURS, Report, Result, contenders_of, mean_ratio, sections

RESULTS = Path(__file__).resolve().parent / "results"
PAGE = RESULTS.parents[1] / "docs" / "performance.md"

_MARKED_TABLE = re.compile(r"^(<!-- (means|rows) (.*) -->\n)(?:\|.*\n)*", re.MULTILINE)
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


def with_current_tables(text: str) -> str:
    def rewrite(match: re.Match[str]) -> str:
        comment, kind, words = match.groups()
        return comment + (means(*words.split()) if kind == "means" else rows(*words.split()))

    return _MARKED_TABLE.sub(rewrite, text)


def main() -> None:
    argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    ).parse_args()
    PAGE.write_text(with_current_tables(PAGE.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    main()
