"""Draws a report, one panel for each group. Importing this module needs matplotlib."""

import io
import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torch_fp4._bench.report import OURS, Report, Result

_COLORS = {
    OURS: "#0072b2",
    "exact": "#56b4e9",
    "bf16_x": "#cc79a7",
    "humming": "#e69f00",
    "humming_fp8": "#d55e00",
    "marlin": "#009e73",
    "floor": "#999999",
}
_WIDTH_INCHES = 8
_SWEEP_INCHES = 4.5


def render(report: Report, file_type: str) -> bytes:
    """The picture as the bytes of a "png", "svg" or "pdf" file."""
    groups: dict[str, list[Result]] = {}
    for result in report.results:
        groups.setdefault(result.group, []).append(result)
    heights = [
        _SWEEP_INCHES if name == "sweep" else 1.4 + 0.3 * len(groups[name]) for name in groups
    ]
    figure = Figure(figsize=(_WIDTH_INCHES, sum(heights)), dpi=150, layout="constrained")
    figure.suptitle(report.device)
    panels = figure.subfigures(len(groups), squeeze=False, height_ratios=heights)
    for panel, (name, results) in zip(panels.flat, groups.items(), strict=True):
        axes = panel.subplots()
        baseline = _baseline(results)
        if name == "sweep" and baseline == "bf16":
            _draw_sweep(axes, results)
        else:
            _draw_bars(axes, results, baseline)
        axes.spines[["top", "right"]].set_visible(False)
    picture = io.BytesIO()
    figure.savefig(picture, format=file_type)
    return picture.getvalue()


def _baseline(results: list[Result]) -> str | None:
    measured = {name for result in results for name in result.times_us}
    return next((name for name in ("bf16", "float32", "copy") if name in measured), None)


def _speed_ups(results: list[Result], name: str, baseline: str) -> list[float]:
    return [result.ratio(baseline, name) or math.nan for result in results]


def _draw_sweep(axes: Axes, results: list[Result]) -> None:
    """Speed-up over bf16 against M."""
    results = [result for result in results if "bf16" in result.times_us]
    ms = [int(result.shape.partition("x")[0]) for result in results]
    if all("floor" in result.times_us for result in results):
        # The ideal reads at the floor or multiplies at bf16's best rate, whichever takes longer.
        times = [result.times_us for result in results]
        us_per_row = min(time["bf16"] / m for time, m in zip(times, ms, strict=True))
        ideal = [
            time["bf16"] / max(time["floor"], us_per_row * m)
            for time, m in zip(times, ms, strict=True)
        ]
        axes.plot(ms, ideal, "--", color=_COLORS["floor"], label="ideal")
    for name in (OURS, "humming", "marlin"):
        if any(name in result.times_us for result in results):
            axes.plot(ms, _speed_ups(results, name, "bf16"), ".-", color=_COLORS[name], label=name)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    ticks = [m for m in ms if m.bit_count() == 1]
    axes.set_xticks(ticks, [str(m) for m in ticks])
    first = results[0]
    title = f"{first.format}, NxK = {first.shape.partition('x')[2]}, {first.variant}"
    axes.set(title=title, xlabel="M (rows of x)", ylabel="speed-up over bf16", ylim=(0, None))
    axes.grid(alpha=0.25)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(frameon=False)


def _draw_bars(axes: Axes, results: list[Result], baseline: str | None) -> None:
    """Each row's speed-up over the baseline, or its time where there is none."""
    names = [name for name in _COLORS if any(name in result.times_us for result in results)]
    for position, name in enumerate(names):
        times = [result.times_us.get(name, math.nan) for result in results]
        lengths = _speed_ups(results, name, baseline) if baseline else times
        height = 0.8 / len(names)
        centres = [row - 0.4 + (position + 0.5) * height for row in range(len(results))]
        axes.barh(centres, lengths, height, color=_COLORS[name], label=name)
    if baseline:
        axes.axvline(1, color="black", linewidth=0.8)
    labels = [f"{result.format} {result.shape}, {result.variant}" for result in results]
    axes.set_yticks(range(len(results)), labels, fontsize="x-small")
    axes.set(
        title=results[0].group,
        xlabel=f"speed-up over {baseline}" if baseline else "microseconds per call",
        ylim=(len(results) - 0.5, -0.5),
    )
    if names:
        axes.legend(frameon=False, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
