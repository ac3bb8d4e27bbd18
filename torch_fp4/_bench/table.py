"""The lines of a results table. Columns have fixed widths, so a row prints when it is done."""

import textwrap
from collections.abc import Iterable, Sequence

from torch_fp4._bench.report import BEST_PLAN, OURS, Result, mean_ratio

_FLOORS = ("floor", "copy", BEST_PLAN)
_MAX_ERROR_CHARACTERS = 400
_COLUMN_CHARACTERS = 10
# A longer table is not read row by row, and its mean would hide the few slow ones.
_MOST_ROWS_TO_READ = 50
_CLIFF = 1.4


def _ratio_terms(rival: str) -> tuple[str, str]:
    """Against a floor, our time as a multiple of it; against a library, our speed-up."""
    return (OURS, rival) if rival in _FLOORS else (rival, OURS)


def _ratio_text(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def _cliffs(results: Sequence[Result], rival: str) -> str:
    ratios = [(ratio, each) for each in results if (ratio := each.ratio(OURS, rival))]
    if not ratios:
        return f"  no row has a time for both {OURS} and {rival}"
    most, worst = max(ratios, key=lambda pair: pair[0])
    count = sum(ratio > _CLIFF for ratio, _ in ratios)
    return (
        f"  {count} of {len(ratios)} measured rows take over {_CLIFF}x as long as {rival}; "
        f"the worst is {worst.format} {worst.shape}, at {_ratio_text(most)}"
    )


class Table:
    def __init__(self, contenders: Iterable[str]) -> None:
        self._rivals = [name for name in contenders if name != OURS]
        self._titles = [OURS]
        for rival in self._rivals:
            self._titles += [rival, "ours/it" if rival in _FLOORS else "speed-up"]

    def _line(self, label: str, cells: Iterable[str], kernel: str = "") -> str:
        widths = (max(_COLUMN_CHARACTERS, len(title) + 1) for title in self._titles)
        return f"  {label:<29}{''.join(map(str.rjust, cells, widths))}  {kernel}".rstrip()

    def header(self, title: str) -> str:
        return f"\n{title}\n{self._line('format shape', self._titles, 'kernel')}"

    def row(self, result: Result) -> str:
        def time_text(name: str) -> str:
            if name in result.times_us:
                return f"{result.times_us[name]:.1f}"
            return "FAILED" if name in result.errors else "-"

        cells = [time_text(OURS)]
        for rival in self._rivals:
            cells += [time_text(rival), _ratio_text(result.ratio(*_ratio_terms(rival)))]
        lines = [self._line(f"{result.format:<6} {result.shape}", cells, result.kernel)]
        for name, error in result.errors.items():
            lines.append(f"    {name}: {textwrap.shorten(error, _MAX_ERROR_CHARACTERS)}")
        return "\n".join(lines)

    def summary(self, results: Sequence[Result]) -> str:
        cells = [""]
        for rival in self._rivals:
            cells += ["", _ratio_text(mean_ratio(results, *_ratio_terms(rival)))]
        lines = [self._line("geometric mean", cells)]
        if len(results) > _MOST_ROWS_TO_READ:
            lines += [_cliffs(results, rival) for rival in self._rivals if rival != "floor"]
        return "\n".join(lines)
