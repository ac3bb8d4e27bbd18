import json

import pytest

from benchmarks import tables
from torch_fp4._bench.groups import GROUPS
from torch_fp4._bench.report import OURS, Report, Result


@pytest.fixture
def report(tmp_path, monkeypatch):
    rows = [
        Result("a", "plain", "nvfp4", "1x8x32", times_us={OURS: 2, "floor": 1, "bf16": 4}),
        Result("a", "plain", "mxfp4", "2x8x32", times_us={OURS: 80, "floor": 10, "bf16": 640}),
        Result("b", "other", "mxfp4", "3x8x32", "", {OURS: 3, "floor": 2}, {"bf16": "no memory"}),
        Result("c", "plain", "mxfp4", "8x32", times_us={OURS: 3, "copy": 2}),
    ]
    (tmp_path / "run.json").write_text(Report("a card", {}, rows).to_json())
    monkeypatch.setattr(tables, "RESULTS", tmp_path)


@pytest.mark.usefixtures("report")
def test_only_marked_tables_are_rewritten():
    page = (
        "| kept |\n\n<!-- means run.json floor bf16 -->\n| stale |\n\n<!-- rows run.json a b -->\n"
    )
    assert tables.with_current_tables(page).splitlines() == [
        "| kept |",
        "",
        "<!-- means run.json floor bf16 -->",
        "| group | operands | time / floor | speed-up over bf16 |",
        "|---|---|---|---|",
        "| `a` | plain | 4.00 | 4.00 |",
        "| `b` | other | 1.50 |  |",
        "",
        "<!-- rows run.json a b -->",
        "| format | shape | torch_fp4 | floor | bf16 |",
        "|---|---|---|---|---|",
        "| nvfp4 | 1x8x32 | 2.0 | 1.0 | 4.0 |",
        "| mxfp4 | 2x8x32 | 80.0 | 10.0 | 640 |",
        "| mxfp4 | 3x8x32 | 3.0 | 2.0 | failed |",
    ]


@pytest.mark.usefixtures("report")
def test_a_missing_group_is_named():
    with pytest.raises(ValueError, match=r"run\.json has no group d"):
        tables.rows("run.json", "a", "d")


def test_rows_of_several_models(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "RESULTS", tmp_path)
    for model, rate in ("b", 7.6), ("a", 1234.4):
        run = {"model": model, "results": [{"batch": 2, "tokens_per_second": rate}]}
        (tmp_path / f"{model}.json").write_text(json.dumps(run))
    assert tables.models("*.json", "model", "tokens_per_second").splitlines()[2:] == [
        "| `a` | 1234 |",
        "| `b` | 8 |",
    ]
    with pytest.raises(ValueError, match=r"no file matches c\.json"):
        tables.models("c.json", "model")


def test_an_engine_is_compared_with_the_better_rival_in_each_column(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "RESULTS", tmp_path)
    timings = {"bf16": ([90, 90, 90], 1), "marlin": ([4, 2, 6], 30)}
    timings |= {OURS: ([6, 6, 6], 10), "humming": ([3, 3, 12], 20)}
    others = {"start_seconds": 1, "peak_gb": 1}
    results = [
        {"backend": name, "tokens_per_second": rates, "prefill_ms": ms, **others}
        for name, (rates, ms) in timings.items()
    ]
    (tmp_path / "run.json").write_text(json.dumps({"results": results}))
    assert "Marlin | 1.50 | 2.00 | 0.50 | 2.00 |" in tables.engines("run.json")


def test_the_pages_show_the_committed_results():
    pages = [page.read_text("utf-8") for page in tables.PAGES]
    assert any("<!-- means " in page for page in pages)
    assert list(map(tables.with_current_tables, pages)) == pages, "run python -m benchmarks.tables"


@pytest.mark.parametrize("path", sorted(tables.RESULTS.glob("*.json")), ids=lambda path: path.name)
def test_bench_still_measures_every_committed_row(path):
    for result in Report.from_json(path.read_text("utf-8")).results:
        rows = {(row.variant, row.case.format, row.shape) for row in GROUPS[result.group]}
        assert (result.variant, result.format, result.shape) in rows
