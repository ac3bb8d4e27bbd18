"""The results of a run, which are also the schema of its JSON file."""

import dataclasses
import json
import statistics
from collections.abc import Iterable

OURS = "torch_fp4"
BEST_PLAN = "best plan"


@dataclasses.dataclass
class Result:
    """One measured row. Each contender is in `times_us` or, if it failed, in `errors`."""

    group: str
    variant: str
    format: str
    shape: str
    kernel: str = ""
    times_us: dict[str, float] = dataclasses.field(default_factory=dict)
    errors: dict[str, str] = dataclasses.field(default_factory=dict)
    # Only in the group `plans`: the planner's question, and the time of each competing answer.
    query: dict[str, int] = dataclasses.field(default_factory=dict)
    plan_times_us: dict[str, float] = dataclasses.field(default_factory=dict)

    def ratio(self, numerator: str, denominator: str) -> float | None:
        """One contender's time over another's, if both were measured."""
        if numerator in self.times_us and denominator in self.times_us:
            return self.times_us[numerator] / self.times_us[denominator]
        return None


def contenders_of(results: Iterable[Result]) -> list[str]:
    return list(dict.fromkeys(name for each in results for name in (*each.times_us, *each.errors)))


def sections(results: Iterable[Result]) -> dict[tuple[str, str], list[Result]]:
    """The rows that share a table and a mean, by their group and variant."""
    found: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        found.setdefault((result.group, result.variant), []).append(result)
    return found


def mean_ratio(results: Iterable[Result], numerator: str, denominator: str) -> float | None:
    """The geometric mean over the rows that both entered.

    It is None if either failed on one, as a mean over the rest would mislead.
    """
    entered = [each for each in results if {numerator, denominator} <= {*contenders_of([each])}]
    ratios = [result.ratio(numerator, denominator) for result in entered]
    known = [ratio for ratio in ratios if ratio is not None]
    return statistics.geometric_mean(known) if known and len(known) == len(ratios) else None


@dataclasses.dataclass
class Report:
    device: str
    versions: dict[str, str]
    results: list[Result] = dataclasses.field(default_factory=list)
    brief: bool = False

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=1) + "\n"

    @classmethod
    def from_json(cls, text: str) -> "Report":
        """Raises ValueError unless `text` is what `to_json` writes."""
        try:
            fields = json.loads(text)
            report = cls(**fields | {"results": [Result(**row) for row in fields["results"]]})
            if all(time > 0 for row in report.results for time in row.times_us.values()):
                return report
        except (AttributeError, KeyError, TypeError, ValueError):
            pass
        raise ValueError("it is not a report written by bench --json")
