"""`python -m torch_fp4` and the quick start: what they say and how they exit, never how fast."""

import itertools
import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_fp4
from torch_fp4._bench import timing, trials
from torch_fp4._bench.groups import GROUPS, Row
from torch_fp4._bench.report import Report, Result
from torch_fp4._native import cpu, planner
from torch_fp4._testing import reference
from torch_fp4._testing.cases import Case

TINY = "bench --device cpu --shape 2x48x64 1x16x32x3"


@pytest.fixture
def cli(cli, monkeypatch):
    monkeypatch.setattr(timing, "_CPU_SAMPLING_SECONDS", 0)
    return cli


@pytest.fixture
def wrong_mxfp4_reference(monkeypatch):
    monkeypatch.setattr(reference, "E8M0", tuple(2 * value for value in reference.E8M0))


def python(*arguments):
    search_path = [str(Path(torch_fp4.__file__).parents[1]), *sys.path]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_path)}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)


def test_info_as_a_process():
    out = python("-m", "torch_fp4", "info").stdout
    assert re.search(rf"^torch_fp4 +{re.escape(torch_fp4.__version__)}$", out, re.MULTILINE)
    assert re.search(rf"^cpu .*{cpu.isa()}", out, re.MULTILINE)


def test_info_plans_for_a_card_that_is_absent(cli):
    status, out, _ = cli("info --card h100 --shape 64x4096x2880x2 --format mxfp4 --quantize-x")
    plan = planner.describe(
        "mxfp4", 64, 4096, 2880, slices=2, quantize_x=True, card=planner.CARDS["h100"]
    )
    assert status == 0
    assert out.endswith(f"Kernels on h100:\n  mxfp4-64x4096x2880x2-quantize_x=True: {plan}\n")


def test_info_lists_the_kernels_of_a_card(cli):
    _, out, _ = cli("info --card a100")
    listed = out.partition("Kernels on a100:\n")[2].splitlines()
    assert [line.strip() for line in listed] == planner.kernels(planner.CARDS["a100"])


def test_check_passes_on_every_isa(cli):
    status, out, _ = cli("check --device cpu")
    assert status == 0, out
    assert re.findall(r"cpu (\w+): ([1-9]\d+) of \2 passed", out) == [
        (isa, out.split()[2]) for isa in cpu.isas()
    ]


@pytest.mark.usefixtures("wrong_mxfp4_reference")
def test_check_names_what_fails(cli):
    status, out, _ = cli("check --device cpu")
    assert status == 1
    for name in "mxfp4-13x131x608: ", "quantize-mxfp4-float16", "dequantize-mxfp4-float32":
        assert f"FAILED cpu {cpu.isa()}: {name}" in out
    for name in "experts-mxfp4-9x3/12", "mxfp8-150x":
        assert f"FAILED cpu experts and FP8 layers: {name}" in out
    assert "nvfp4" not in out


@pytest.mark.cuda
def test_check_passes_on_a_gpu(cli, monkeypatch):
    """Other tests force each kernel."""
    monkeypatch.setattr(planner, "kernels", lambda card: ["mma"])
    status, out, _ = cli("check --device cuda")
    assert status == 0, out
    assert re.search(r"experts and FP8 layers: (\d+) of \1 passed", out)


def test_bench_prints_what_it_writes(cli):
    status, out, err = cli(f"{TINY} --json run.json")
    assert (status, err) == (0, "")
    assert os.listdir() == ["run.json"]
    report = json.loads(Path("run.json").read_text())
    results = report["results"]
    assert out.startswith(report["device"])
    assert [(row["format"], row["shape"]) for row in results] == [
        (format, shape) for format in ("nvfp4", "mxfp4") for shape in ("2x48x64", "1x16x32x3")
    ]

    lines = [line.split() for line in out.splitlines()]
    for row in results:
        ours, bf16, float32 = (row["times_us"][name] for name in ("torch_fp4", "bf16", "float32"))
        cells = f"{ours:.1f} {bf16:.1f} {bf16 / ours:.2f}x {float32:.1f} {float32 / ours:.2f}x"
        assert [row["format"], row["shape"], *cells.split(), cpu.isa()] in lines
    product = math.prod(row["times_us"]["bf16"] / row["times_us"]["torch_fp4"] for row in results)
    assert lines[-1][:3] == ["geometric", "mean", f"{product**0.25:.2f}x"]


@pytest.mark.parametrize(
    ("options", "title"),
    [
        ("--x packed --scale-layout blocked", "packed x, blocked scales"),
        ("--precision fp8", "bfloat16 x, row scales, precision=fp8"),
        ("--x fp8", "fp8 x, row scales"),
        (
            "--quantize-x --format mxfp4 --scale-layout aiter",
            "bfloat16 x, aiter scales, quantize_x",
        ),
    ],
)
def test_bench_takes_every_kind_of_x(cli, options, title):
    status, out, _ = cli(f"{TINY} --rivals none {options}")
    assert status == 0, out
    assert f"shapes: {title}\n" in out
    assert "speed-up" not in out


def test_bench_converts(cli, monkeypatch):
    case = Case("nvfp4", 1, 130, 96, w_scale_layout="blocked", w_global_scale="tensor")
    monkeypatch.setitem(GROUPS, "convert", [Row(case, "quantize"), Row(case, "dequantize")])
    status, out, _ = cli("bench --device cpu --group convert")
    assert status == 0, out
    assert len(re.findall(r"nvfp4 +130x96 +[\d.]+ +[\d.]+ +[\d.]+x\n", out)) == 2


@pytest.mark.usefixtures("wrong_mxfp4_reference")
def test_bench_does_not_time_a_wrong_result(cli):
    status, out, _ = cli(f"{TINY} --rivals bf16 --json run.json")
    assert status == 1
    assert re.search(r"mxfp4 +2x48x64 +FAILED +[\d.]+ +- ", out)
    assert "elements are wrong" in out
    assert out.split()[-3:] == ["geometric", "mean", "-"]
    for row in json.loads(Path("run.json").read_text())["results"]:
        assert ("torch_fp4" in row["times_us"]) == (row["format"] == "nvfp4")


def test_a_failing_rival_costs_only_its_cell(cli, monkeypatch):
    def out_of_memory(*_):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(torch, "bmm", out_of_memory)
    status, out, _ = cli(f"{TINY} --rivals bf16 --format nvfp4")
    assert status == 0
    assert re.search(r"2x48x64 +[\d.]+ +[\d.]+ +[\d.]+x", out)
    assert re.search(r"1x16x32x3 +[\d.]+ +FAILED .*\n +bf16: RuntimeError: out of memory", out)


def test_weights_rotate_through_distinct_memory():
    row = Row(Case("nvfp4", 1, 2048, 4096))
    (trial,) = trials.ours(row, torch.device("cpu"))
    sizes = {t.data_ptr(): t.nbytes for call in trial.calls for t in call.args[1:]}
    assert sum(sizes.values()) >= 256 * 2**20
    assert trial.calls[0].keywords == {"format": "nvfp4"}


def test_brief_copies_are_fewer_and_each_is_like_the_original():
    tensors = torch.randn(3, 5).T, torch.arange(7, dtype=torch.uint8)
    with timing.brief():
        _, *copies = timing.rotation(*tensors)
    assert (1 + len(copies), len(timing.rotation(*tensors))) == (256, 1024)
    for earlier, later in itertools.pairwise(copies):
        for original, before, copy in zip(tensors, earlier, later, strict=True):
            assert torch.equal(copy, original)
            assert copy.stride() == original.stride()
            assert copy.data_ptr() - before.data_ptr() == 512


def test_a_brief_run_says_so(cli):
    assert "timed briefly" in cli(f"{TINY} --brief --json run.json")[1]
    assert json.loads(Path("run.json").read_text())["brief"] is True
    assert "timed briefly" in cli("bench --from-json run.json")[1]


def test_an_interrupted_run_keeps_every_finished_row(cli, monkeypatch):
    times = [1, 2, 3]

    def time_or_interrupt(_):
        if not times:
            raise KeyboardInterrupt
        return times.pop()

    monkeypatch.setattr(timing, "cpu_us", time_or_interrupt)
    assert cli(f"{TINY} --rivals none --json run.json")[0] == 130
    assert len(json.loads(Path("run.json").read_text())["results"]) == 3


def test_own_rivals_make_the_same_call_but_for_one_thing(cli, monkeypatch):
    timed, ours = [], trials.ours
    monkeypatch.setattr(trials, "ours", lambda row, at: timed.append(row.case) or ours(row, at))
    options = "--format mxfp4 --x packed --precision fp8 --rivals bf16_x exact"
    status, out, _ = cli(f"bench --device cpu --brief --shape 2x48x64 {options}")
    assert (status, "FAILED" in out) == (0, False)
    kinds = ("packed", "fp8"), ("bfloat16", "fp8"), ("packed", "exact")
    assert timed == [Case("mxfp4", 2, 48, 64, x=x, precision=each) for x, each in kinds]


def test_drawn_shapes_are_ragged_and_of_bounded_work():
    cases = [row.case for row in GROUPS["shapes"]]
    nvfp4 = [case for case in cases if case.format == "nvfp4"]
    assert len(set(cases)) == 300
    assert max(case.m * case.n * case.k for case in cases) <= 5e11
    assert 0.25 < sum(case.n % 64 > 0 for case in cases) / len(cases) < 0.4
    assert 0.15 < sum(case.k % 32 == 16 for case in nvfp4) / len(nvfp4) < 0.35
    assert all(case.k % reference.BLOCK_SIZE[case.format] == 0 for case in cases)


def test_a_long_table_names_its_worst_row(cli):
    rows = [
        Result("shapes", "", "nvfp4", f"{m}x64x64", times_us={"torch_fp4": m, "bf16": 40})
        for m in range(60, 0, -1)
    ]
    rows[-1].times_us["humming_fp8"] = 3
    Path("run.json").write_text(Report("a card", {}, rows).to_json())
    mean, against_bf16, _ = cli("bench --from-json run.json")[1].splitlines()[-3:]
    assert mean.endswith(" 3.00x")  # of the one row that the rival entered
    assert against_bf16 == (
        "  4 of 60 measured rows take over 1.4x as long as bf16; "
        "the worst is nvfp4 60x64x64, at 1.50x"
    )


def test_plots_of_a_run_and_of_its_json(cli):
    pytest.importorskip("matplotlib")
    assert cli(f"{TINY} --json run.json --plot run.png")[0] == 0
    assert Path("run.png").read_bytes().startswith(b"\x89PNG")
    assert cli("bench --from-json run.json --plot again.png") == (0, "", "")
    assert Path("again.png").read_bytes() == Path("run.png").read_bytes()


def test_a_report_prints_the_tables_of_its_run(cli):
    _, measured, _ = cli(f"{TINY} --json run.json")
    status, printed, _ = cli("bench --from-json run.json")
    assert status == 0
    assert printed.splitlines()[1:] == measured.splitlines()[1:]
    assert "geometric mean" in printed


def test_plot_of_a_sweep(cli):
    pytest.importorskip("matplotlib")
    times = {"torch_fp4": 12.0, "floor": 11.0, "bf16": 43.0, "humming": 18.0}
    rows = [Result("sweep", "", "nvfp4", f"{m}x64x64", times_us=times) for m in (1, 2, 4)]
    other = Result("m1", "", "mxfp4", "1x64x64", times_us=times)
    Path("run.json").write_text(Report("a card", {}, [*rows, other]).to_json())
    assert cli("bench --from-json run.json --group sweep --plot sweep.svg")[0] == 0
    picture = Path("sweep.svg").read_text()
    for label in "a card", "ideal", "humming", "speed-up over bf16":
        assert f"<!-- {label} -->" in picture
    assert "mxfp4" not in picture


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: command"),
        ("info --shape 4096x4096", "expected MxNxK or MxNxKxL"),
        ("info --shape 0x16x32", "positive sizes"),
        ("info --shape 1x16x48", "K must be a multiple of 32 for mxfp4, got 48"),
        ("info --shape 1x16x32 --scale-layout aiter", "needs --format mxfp4"),
        ("info --shape 1x16x32 --x fp8 --quantize-x", "needs a float x"),
        ("info --format nvfp4", "need a --shape"),
        ("bench --precision fp8", "need a --shape"),
        ("info --card voodoo2", "invalid choice"),
        ("check --device cuda:99", "got 'cuda:99'"),
        ("bench --group m3", "invalid choice"),
        ("bench --device cpu --group plans", "--group plans needs an NVIDIA GPU"),
        ("bench --device cpu --group host", "--group host needs a GPU"),
        (f"{TINY} --rivals floor", "--rivals floor needs a GPU"),
        (f"{TINY} --rivals none bf16", "cannot be combined"),
        (f"{TINY} --plan anything", "--plan needs a GPU"),
        (f"{TINY} --json missing/run.json", "cannot write missing/run.json"),
        (f"{TINY} --json .", "not a regular file"),
        (f"{TINY} --plot run.txt", "must end in .png"),
        ("bench --from-json run.json --rivals bf16", "--from-json takes no option but"),
    ],
)
def test_bad_arguments_get_one_line_before_any_work(cli, line, message):
    status, out, err = cli(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize("content", ["", "[]", '{"results": [{"group": "m1"}]}'])
def test_a_file_that_is_no_report_is_refused(cli, content):
    pytest.importorskip("matplotlib")
    Path("run.json").write_text(content)
    status, _, err = cli("bench --from-json run.json --plot run.png")
    assert status == 2
    assert "not a report written by bench --json" in err
    assert not Path("run.png").exists()


def test_quickstart():
    out = python(str(Path(__file__).parents[2] / "examples" / "quickstart.py")).stdout
    errors = [float(error) for error in re.findall(r"against float64: (\S+)", out)]
    assert len(errors) == 2
    assert max(errors) < 5e-4
    assert "F.linear" in out
