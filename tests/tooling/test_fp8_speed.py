"""The benchmark of FP8 layers, in miniature."""

from benchmarks import fp8_linear
from torch_fp4._bench import timing


def test_every_format_is_timed(capsys, monkeypatch):
    monkeypatch.setattr(timing, "_MAX_COPIES", 2)
    monkeypatch.setattr(timing, "_CPU_SAMPLING_SECONDS", 0)
    fp8_linear.main(["--shape", "130x160", "--tokens", "3"])
    header, _, row = (
        line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]
    )
    assert header[1:] == ["bf16", *fp8_linear.FORMATS]
    assert (row[0], len(row)) == ("3x130x160", len(header))
