"""The vendors' routes, from the native op's choice to its result, with the CPU playing the card."""

import contextlib
import dataclasses
import importlib.metadata
import math
import sys
import types

import pytest
import stand_ins
import torch
from test_contest import gemv_problem
from vocabulary import FLOAT_DTYPES, NARROW_KINDS, assert_all, each_of, run_into, unit

from torch_fp4 import _native, batch_invariant, contest
from torch_fp4._cli import main
from torch_fp4._dispatch import routes
from torch_fp4._dispatch.routes.product import Product
from torch_fp4._formats import BLOCKED, NVFP4
from torch_fp4._native import planner, route_mode
from torch_fp4._testing import reference
from torch_fp4._testing.cases import Case

pytestmark = pytest.mark.filterwarnings("error::torch_fp4._dispatch.routes.RouteWarning")
each_w4a4 = each_of({name: NARROW_KINDS[name] for name in ("quantize_x", "packed")})


@pytest.fixture
def play(monkeypatch):
    """Gives the CPU the routes of a card of this capability."""

    def start(capability):
        monkeypatch.setattr(routes, "capability_of", lambda device: capability)
        _native.library.torch_fp4_forget_routes()

    with route_mode.force("auto"):
        yield start


@pytest.fixture
def blackwell(play, monkeypatch):
    kernels = stand_ins.TorchKernels()
    monkeypatch.setattr(torch, "_scaled_mm", kernels.nvfp4)
    monkeypatch.setattr(torch, "_scaled_mm_v2", kernels.mxfp4)
    monkeypatch.setattr(routes.scaled_mm, "has_mxfp4", lambda: True)
    play(100)
    return kernels


@pytest.fixture(params=[False, True], ids=["takes_out", "returns_result"])
def aiter(request, play, monkeypatch):
    folder = stand_ins.find_aiter() or pytest.skip("aiter's source is not here; see .ci/rocm")
    library = stand_ins.Aiter(folder)
    monkeypatch.setitem(sys.modules, "aiter.ops.gemm_op_a4w4", library.module(request.param))
    monkeypatch.setattr(routes.aiter, "is_installed", lambda: True)
    play(950)
    return library


def calls_for(case, library, **overrides):
    """Checks the product, and returns how many calls the library got for it."""
    operands = case.build()
    library.calls.clear()
    operands.assert_close(operands.run(**overrides))
    return len(library.calls)


@each_w4a4
@pytest.mark.parametrize(
    ("format", "layout"),
    [(format, layout) for format, each in reference.SCALE_LAYOUTS.items() for layout in each],
)
@pytest.mark.parametrize(("m", "n", "k", "slices"), [(33, 16, 32, None), (130, 144, 352, 3)])
def test_scaled_mm(blackwell, kind, format, layout, m, n, k, slices):
    """The scales' padding holds NaN."""
    case = Case(format, m, n, k, slices, w_scale_layout=layout, x_scale_layout=layout, **kind)
    assert calls_for(case, blackwell) == (slices or 1)


@each_w4a4
@pytest.mark.parametrize("w_global_scale", [None, "tensor", "row", "slice", "shared_row"])
@pytest.mark.parametrize("x_global_scale", [None, "tensor", "row", "shared_row"])
@pytest.mark.parametrize("bias", [None, "row", "shared_row"])
def test_scaled_mm_epilogue(blackwell, kind, w_global_scale, x_global_scale, bias):
    epilogue = {"w_global_scale": w_global_scale, "x_global_scale": x_global_scale, "bias": bias}
    assert calls_for(Case("nvfp4", 40, 32, 64, 2, **epilogue, **kind), blackwell) == 2


def test_batch_invariance_takes_no_route(blackwell):
    case = Case("nvfp4", 40, 32, 64, x="packed")
    with batch_invariant():
        assert calls_for(case, blackwell) == 0
    assert calls_for(case, blackwell) == 1


def test_scaled_mm_rounds_once(blackwell):
    """The sum, 257, lies between two bfloat16 values; rounded first, it would give 0."""
    operands = unit(Case("nvfp4", 40, 16, 256, x="packed"), "cpu")
    operands.x[:, 0] = 0x24
    assert_all(operands.run(bias=torch.full((16,), -256.0, dtype=torch.bfloat16)), 1)
    assert blackwell.calls


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("bias", [None, "row"])
def test_scaled_mm_with_any_strides(blackwell, dtype, bias):
    operands = Case("nvfp4", 42, 32, 64, x="packed", bias=bias, out_dtype=dtype).build()
    x = operands.x.t().contiguous().t().unflatten(0, (6, 7))
    misaligned_w = torch.cat([operands.w.new_zeros(8), operands.w.flatten()])[8:].view(32, 32)
    out = torch.full((32, 7, 6), math.nan, dtype=dtype).permute(2, 1, 0)
    run_into(out, operands, x=x, w=misaligned_w, x_scale=operands.x_scale.view(6, 7, -1))
    operands.assert_close(out.reshape(42, 32))
    assert blackwell.calls


def test_blocked_operands_are_not_copied(blackwell):
    layouts = {"w_scale_layout": "blocked", "x_scale_layout": "blocked"}
    arguments = Case("nvfp4", 40, 48, 128, x="packed", **layouts).build().arguments()
    torch.ops.fp4.gemm(**arguments)
    (given,) = blackwell.calls
    assert [each.data_ptr() for each in given] == [
        arguments[name].data_ptr() for name in ("x", "w", "x_scale", "w_scale")
    ]


SERVED = Case("nvfp4", 33, 32, 64, quantize_x=True)


@pytest.mark.parametrize(
    "change",
    [
        {"m": 32},
        {"n": 40},
        {"k": 48},
        {"k": 0},
        {"w_layout": "aiter"},
        {"quantize_x": False},
        {"quantize_x": False, "x": "fp8"},
        {"format": "mxfp4", "bias": "row"},
        {"format": "mxfp4", "x_global_scale": "tensor"},
        {"format": "mxfp4", "out_dtype": torch.float32},
    ],
    ids=str,
)
def test_what_scaled_mm_cannot_serve_stays_here(blackwell, change):
    assert calls_for(SERVED, blackwell) == 1
    assert calls_for(dataclasses.replace(SERVED, **change), blackwell) == 0


@pytest.mark.parametrize(
    ("capability", "mslk", "formats"),
    [
        (90, True, []),
        (100, True, ["nvfp4", "mxfp4"]),
        (100, False, ["nvfp4"]),
        (110, True, ["nvfp4"]),
        (120, True, ["nvfp4"]),
        (121, True, ["nvfp4"]),
    ],
)
def test_what_each_card_offers(blackwell, play, monkeypatch, capability, mslk, formats):
    monkeypatch.setattr(routes.scaled_mm, "has_mxfp4", lambda: mslk)
    play(capability)
    cases = [dataclasses.replace(SERVED, format=format) for format in ("nvfp4", "mxfp4")]
    assert [case.format for case in cases if calls_for(case, blackwell)] == formats


@pytest.mark.parametrize(
    ("capability", "version", "served"),
    [
        (100, (13, 1, 0), [48, 64]),
        (103, (12, 9, 1), [64]),
        (103, (13, 2, 2), [64]),
        (103, (13, 3, 0), [48, 64]),
        (103, (13, 5, 1), []),
        (103, (13, 6, 2), [48, 64]),
        (103, (13, 7, 0), []),
        (103, (13, 8, 0), [48, 64]),
        (103, None, []),
    ],
)
def test_cublas_gets_no_shape_that_it_is_wrong_for(
    blackwell, play, monkeypatch, capability, version, served
):
    monkeypatch.setattr(routes.cublas, "version", lambda: version)
    play(capability)
    cases = [dataclasses.replace(SERVED, n=n) for n in (48, 64)]
    assert [case.n for case in cases if calls_for(case, blackwell)] == served
    assert calls_for(dataclasses.replace(cases[0], format="mxfp4"), blackwell) == 1


@pytest.mark.parametrize(
    ("capability", "version", "overlaps"),
    [
        *((100, version, False) for version in [None, (12, 9, 1), (13, 1, 0), (13, 2, 1)]),
        *((100, version, True) for version in [(12, 9, 2), (13, 1, 1), (13, 2, 2), (13, 3, 0)]),
        (110, (13, 0, 2), False),
        (120, (13, 0, 2), True),
    ],
)
def test_cublas_calls_overlap_only_where_that_is_safe(
    blackwell, play, monkeypatch, capability, version, overlaps
):
    asked, for_each_slice = [], Product.for_each_slice
    monkeypatch.setattr(routes.cublas, "version", lambda: version)
    monkeypatch.setattr(
        Product,
        "for_each_slice",
        lambda *both: asked.append(both[0].streams) or for_each_slice(*both),
    )
    play(capability)
    assert calls_for(dataclasses.replace(SERVED, slices=3), blackwell, streams=2) == 3
    assert asked == [2 if overlaps else 0]


def test_the_version_of_cublas():
    packages = {each.name: each.version for each in importlib.metadata.distributions()}
    major = (torch.version.cuda or "").partition(".")[0]
    wheel = packages.get("nvidia-cublas-cu12" if major == "12" else "nvidia-cublas")
    if major and not wheel:
        pytest.skip("this torch has cuBLAS from elsewhere than NVIDIA's wheel")
    assert routes.cublas.version() == (tuple(map(int, wheel.split(".")[:3])) if major else None)


def test_a_device_is_asked_once(play, monkeypatch):
    asked = []
    play(90)
    monkeypatch.setattr(routes, "capability_of", lambda device: asked.append(device) or 90)
    for _ in range(3):
        SERVED.build().run()
    assert asked == [torch.device("cpu")]


def test_an_answer_from_before_a_change_of_mode_is_not_kept(blackwell, monkeypatch):
    offers, block = routes.offers, contextlib.ExitStack()

    def answer_as_the_mode_changes(capability):
        monkeypatch.setattr(routes, "offers", offers)
        answer = offers(capability)
        block.enter_context(route_mode.force("off"))
        return answer

    monkeypatch.setattr(routes, "offers", answer_as_the_mode_changes)
    with block:
        assert [calls_for(SERVED, blackwell) for _ in range(2)] == [1, 0]


def test_any_m_on_request(blackwell):
    operands, data = gemv_problem(128, 256, 2, "cpu")
    with route_mode.force("always"):
        operands.assert_close(contest.nvfp4_gemv(data)[:, 0].t())
    assert len(blackwell.calls) == 2


def test_turned_off_or_overruled_by_a_plan(blackwell):
    for context in (
        route_mode.force("off"),
        planner.force(planner.kernels(planner.CARDS["b200"])[0]),
    ):
        with context:
            assert calls_for(SERVED, blackwell) == 0
        assert calls_for(SERVED, blackwell) == 1


@pytest.mark.parametrize(
    ("setting", "printed"),
    [("off", "[]"), ("0", "must be auto, always or off, got '0'")],
)
def test_the_environment_variable(fresh_python, setting, printed):
    program = """
        try:
            from torch_fp4._dispatch import routes
            print(routes.names(100))
        except ValueError as error:
            print(error)
    """
    assert fresh_python(program, TORCH_FP4_ROUTES=setting).endswith(printed)


def test_inputs_that_require_a_gradient(blackwell):
    operands = dataclasses.replace(SERVED, bias="row").build()
    result = operands.run(x=operands.x.clone().requires_grad_())
    assert result.requires_grad
    operands.assert_close(result.detach())
    assert blackwell.calls


def refuse(*arguments, **options):
    raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")


def test_a_refusal_falls_back_and_says_so(blackwell, monkeypatch):
    monkeypatch.setattr(torch, "_scaled_mm", refuse)
    with pytest.warns(routes.RouteWarning, match="scaled_mm route failed.*=off.*NOT_SUPPORTED"):
        assert calls_for(SERVED, blackwell) == 0


@pytest.mark.parametrize(("streams", "used"), [(1, [1, 1, 1]), (2, [1, 2, 1]), (9, [1, 2, 3])])
def test_slices_run_between_a_fork_and_a_join(monkeypatch, streams, used):
    log, numbers = [], iter(range(9))

    class Stream:
        def __init__(self, device):
            self.number = next(numbers)

        def wait_stream(self, other):
            log.append(f"{self.number} waits for {other.number}")

    @contextlib.contextmanager
    def on(stream):
        log.append(f"on {stream.number}")
        yield

    for name, fake in {"current_stream": Stream, "Stream": Stream, "stream": on}.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    w = torch.empty(3, 16, 16)
    out = torch.empty(3, 1, 16).as_subclass(type("OnGpu", (torch.Tensor,), {"is_cuda": True}))
    Product(w, w, w, *[None] * 4, out, NVFP4, BLOCKED, BLOCKED, streams).for_each_slice(log.append)
    assert log == [
        *(f"{side} waits for 0" for side in sorted(set(used))),
        *(entry for index, side in enumerate(used) for entry in (f"on {side}", index)),
        *(f"0 waits for {side}" for side in sorted(set(used))),
    ]


LARGE = Case("mxfp4", 257, 128, 256, quantize_x=True, w_layout="aiter", w_scale_layout="aiter")


@each_w4a4
@pytest.mark.parametrize("layout", reference.SCALE_LAYOUTS["mxfp4"])
@pytest.mark.parametrize("slices", [None, 2])
def test_aiter(aiter, kind, layout, slices):
    layouts = {"w_scale_layout": layout, "x_scale_layout": layout}
    case = Case("mxfp4", 290, 128, 512, slices, w_layout="aiter", **layouts, **kind)
    assert calls_for(case, aiter) == (slices or 1)


def test_aiter_gets_the_weight_that_it_shuffled(aiter):
    operands = LARGE.build()
    w, scale = aiter.shuffle_weight(operands.w), aiter.shuffle_scales(operands.w_scale)
    operands.assert_close(operands.run(w=w, w_scale=scale))
    ((_, given_w, _, given_scale),) = aiter.calls
    assert (given_w.data_ptr(), given_scale.data_ptr()) == (w.data_ptr(), scale.data_ptr())


@pytest.mark.parametrize(
    "change",
    [
        {"m": 256},
        {"n": 192},
        {"k": 320},
        {"w_layout": "row"},
        {"quantize_x": False},
        {"format": "nvfp4", "w_scale_layout": "row"},
        {"w_global_scale": "tensor"},
        {"bias": "row"},
        {"out_dtype": torch.float16},
    ],
    ids=str,
)
def test_what_aiter_cannot_serve_stays_here(aiter, change):
    assert calls_for(dataclasses.replace(LARGE, **change), aiter) == 0


@pytest.mark.parametrize(
    "source",
    [
        "tried(); import no_such_module",
        "tried(); raise RuntimeError('rocminfo failed')",
        "def gemm_a4w4(*arguments, **options): tried(); raise SystemExit('build failed')",
    ],
)
def test_an_aiter_that_does_not_work_is_tried_once(play, monkeypatch, source):
    tries = []

    def import_module(name):
        module = types.ModuleType(name)
        module.tried = lambda: tries.append(name)
        exec(source, vars(module))
        return module

    operands = LARGE.build()
    monkeypatch.setattr(
        routes.aiter, "importlib", types.SimpleNamespace(import_module=import_module)
    )
    monkeypatch.setattr(routes.aiter, "is_installed", lambda: True)
    monkeypatch.setattr(routes, "_withdrawn", set())
    play(950)
    with pytest.warns(routes.RouteWarning, match="from now on.*(no_such_module|failed)"):
        operands.assert_close(operands.run())
    operands.assert_close(operands.run())
    assert (len(tries), routes.names(950)) == (1, [])


@pytest.mark.parametrize(
    ("file", "is_amds"),
    [("aiter.py", False), ("aiter/__init__.py", False), ("aiter/ops/gemm_op_a4w4.py", True)],
)
def test_another_package_named_aiter_is_left_alone(monkeypatch, tmp_path, file, is_amds):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("raise SystemExit")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.delitem(sys.modules, "aiter", raising=False)
    assert routes.names(950) == ["aiter"] * is_amds


@pytest.fixture
def check_routes(monkeypatch, capsys):
    """Runs `check` without the CPU's own kernels, and returns its status and its output."""
    monkeypatch.setattr("torch_fp4._cli.check._kernels", lambda device: [])
    return lambda: (main(["check", "--device", "cpu"]), capsys.readouterr().out)


def test_check_covers_scaled_mm(blackwell, check_routes, monkeypatch):
    status, out = check_routes()
    assert (status, out.splitlines()[0]) == (0, "cpu scaled_mm route: 42 of 42 passed")
    monkeypatch.setattr(torch, "_scaled_mm", refuse)
    status, out = check_routes()
    assert status == 1
    assert "FAILED cpu scaled_mm route: nvfp4-1x256x1024x3" in out


def test_check_covers_aiter(aiter, check_routes):
    status, out = check_routes()
    assert (status, out.splitlines()[0]) == (0, "cpu aiter route: 12 of 12 passed")


@pytest.mark.parametrize(("minor", "hardware"), [(0, 110), (3, 103)])
def test_a_card_keeps_its_routes_whichever_code_was_built(monkeypatch, minor, hardware):
    card = types.SimpleNamespace(major=hardware // 10, minor=minor, multi_processor_count=20)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(planner, "_memory_gb_per_s", lambda index: 0)
    assert planner.current_card().hardware_capability == hardware
    assert routes.capability_of(torch.device("cuda")) == hardware


def test_info_names_the_route(capsys):
    product = ["--format", "nvfp4", "--quantize-x", "--shape", "64x4096x4096", "1x4096x4096"]
    with route_mode.force("auto"):
        main(["info", "--card", "b200", *product])
    large, small = capsys.readouterr().out.splitlines()[-2:]
    assert large.endswith(": scaled_mm route")
    assert "route" not in small
