"""The benchmark of FP8 layers, in miniature."""

from benchmarks import fp8_linear
from torch_fp4._bench import timing
from torch_fp4._bench.report import OURS, Report


def test_every_format_is_timed(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "_MAX_COPIES", 2)
    monkeypatch.setattr(timing, "_CPU_SAMPLING_SECONDS", 0)
    path = tmp_path / "run.json"
    fp8_linear.main(["--shape", "130x160", "--tokens", "3", "--json", str(path)])
    results = Report.from_json(path.read_text()).results
    assert [(each.format, each.shape, set(each.times_us)) for each in results] == [
        (format, "3x130x160", {OURS, "bf16"}) for format in fp8_linear.FORMATS
    ]
