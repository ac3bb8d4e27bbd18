"""The lines of a results table. Columns have fixed widths, so a row prints when it is done."""

import textwrap
from collections.abc import Iterable, Sequence

from torch_fp4._bench.report import BEST_PLAN, OURS, Result, mean_ratio

_FLOORS = ("floor", "copy", BEST_PLAN)
_MAX_ERROR_CHARACTERS = 400


def _ratio_terms(rival: str) -> tuple[str, str]:
    """Against a floor, our time as a multiple of it; against a library, our speed-up."""
    return (OURS, rival) if rival in _FLOORS else (rival, OURS)


def _ratio_text(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def _line(label: str, cells: Iterable[str], kernel: str = "") -> str:
    return f"  {label:<29}{''.join(f'{cell:>10}' for cell in cells)}  {kernel}".rstrip()


class Table:
    def __init__(self, contenders: Iterable[str]) -> None:
        self._rivals = [name for name in contenders if name != OURS]

    def header(self, title: str) -> str:
        cells = [OURS]
        for rival in self._rivals:
            cells += [rival, "ours/it" if rival in _FLOORS else "speed-up"]
        return f"\n{title}\n{_line('format shape', cells, 'kernel')}"

    def row(self, result: Result) -> str:
        def time_text(name: str) -> str:
            if name in result.times_us:
                return f"{result.times_us[name]:.1f}"
            return "FAILED" if name in result.errors else "-"

        cells = [time_text(OURS)]
        for rival in self._rivals:
            cells += [time_text(rival), _ratio_text(result.ratio(*_ratio_terms(rival)))]
        lines = [_line(f"{result.format:<6} {result.shape}", cells, result.kernel)]
        for name, error in result.errors.items():
            lines.append(f"    {name}: {textwrap.shorten(error, _MAX_ERROR_CHARACTERS)}")
        return "\n".join(lines)

    def means(self, results: Sequence[Result]) -> str:
        cells = [""]
        for rival in self._rivals:
            cells += ["", _ratio_text(mean_ratio(results, *_ratio_terms(rival)))]
        return _line("geometric mean", cells)
