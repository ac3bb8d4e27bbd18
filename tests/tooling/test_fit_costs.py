"""`bench --group plans`, and the fitter that reads its file."""

import statistics

import numpy as np
import pytest
import torch

from torch_fp4._bench import competing_plans, timing
from torch_fp4._bench.groups import GROUPS, Row
from torch_fp4._bench.plans import query_of
from torch_fp4._bench.report import BEST_PLAN, OURS, Report
from torch_fp4._bench.runner import Runner
from torch_fp4._native import planner
from torch_fp4._testing.cases import Case

pytest.importorskip("scipy")
from benchmarks import fit_costs

H100 = planner.CARDS["h100"]
HEADER = fit_costs.HEADER.read_text()
COSTS = fit_costs.read_costs(HEADER)
PRODUCTS = [query_of(row.case, H100) for row in GROUPS["plans"][-400:-250]]
SMALL = [Row(Case("nvfp4", m, 64, 256), "plans") for m in (1, 5, 20, 70)]


def test_the_header_holds_the_constants_of_the_library():
    for product in PRODUCTS:
        assert planner.estimates_us(product, COSTS) == planner.estimates_us(product)
    with pytest.raises(ValueError, match="another number of them"):
        planner.estimates_us(PRODUCTS[0], COSTS[1:])


def test_only_the_values_are_rewritten():
    doubled = fit_costs.with_costs(HEADER, 2 * COSTS)
    assert fit_costs.read_costs(doubled) == pytest.approx(2 * COSTS, rel=1e-3)
    assert doubled.translate(dict.fromkeys(b"0123456789.")) == HEADER.translate(
        dict.fromkeys(b"0123456789.")
    )


def test_a_fit_learns_another_card():
    truth = COSTS * np.random.default_rng(0).lognormal(0, 0.7, len(COSTS))
    contests = [
        fit_costs.Contest.of(
            each, dict(zip(planner.shortlist(each), planner.estimates_us(each, truth), strict=True))
        )
        for each in PRODUCTS
    ]
    fitted, unseen = fit_costs.fit(contests[:100], COSTS), contests[100:]
    before, after = (
        statistics.geometric_mean(each.regret(costs) for each in unseen)
        for costs in (COSTS, fitted)
    )
    assert before > 1.04
    assert after < 1.015


def test_the_fitter_reads_what_bench_writes(monkeypatch, tmp_path, capsys):
    """The plan with the lowest estimate takes 3 microseconds here, and every other one 2."""

    def brief_us(trial):
        trial.verify(trial.calls[0]())
        return 3 if planner.chosen(product) == usual else 2

    monkeypatch.setattr(planner, "current_card", lambda: H100)
    monkeypatch.setattr(timing, "brief_gpu_us", brief_us)
    monkeypatch.setattr(timing, "_MAX_COPIES", 1)
    report, runner = Report("a card", {}), Runner(torch.device("cpu"), [])
    for row in SMALL:
        product = query_of(row.case, H100)
        usual = planner.chosen(product)
        report.results.append(result := runner.measure("plans", row))
        assert (result.kernel, result.times_us) == (usual, {OURS: 3, BEST_PLAN: 2})
        assert list(result.plan_times_us) == competing_plans.competitors(product)
    (tmp_path / "plans.json").write_text(report.to_json())
    fit_costs.main([str(tmp_path / "plans.json")])
    assert "as it is: geometric mean 1.500," in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "message"), [("[]", "not a report"), (Report("", {}).to_json(), "plans, got 0")]
)
def test_other_files_are_refused(tmp_path, capsys, content, message):
    (tmp_path / "run.json").write_text(content)
    with pytest.raises(SystemExit):
        fit_costs.main([str(tmp_path / "run.json")])
    assert message in capsys.readouterr().err


@pytest.mark.cuda
def test_plans_are_timed_on_a_gpu(cli, monkeypatch, tmp_path):
    monkeypatch.setitem(GROUPS, "plans", SMALL[1:2])
    assert cli("bench --group plans --json plans.json")[0] == 0
    (contest,) = fit_costs.read_contests([tmp_path / "plans.json"])
    assert len(contest.places) > 1
