"""The ops under opcheck, torch.compile and torch.export."""

import io

import pytest
import torch
from expecttest import assert_expected_inline
from torch._dynamo.testing import CompileCounterWithBackend
from vocabulary import KINDS, SCALE_DTYPE, assert_equal, each_format, each_of

import torch_fp4
from torch_fp4._testing import reference
from torch_fp4._testing.cases import Case

fp4 = torch.ops.fp4
# On both sides of every size at which a kernel, or the padding of a layout, changes.
ROW_COUNTS = (2, 3, 8, 16, 17, 64, 128, 129, 257, 600)
# torch's schema test compares tensors, which it cannot do for the narrow dtypes.
ALL_BUT_SCHEMA = ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


def opcheck(op, *inputs, **options):
    is_narrow = any(
        torch.is_tensor(input) and input.is_floating_point() and input.element_size() == 1
        for input in inputs
    )
    chosen = {"test_utils": ALL_BUT_SCHEMA} if is_narrow else {}
    report = torch.library.opcheck(op, inputs, options, **chosen)
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("overload", ["default", "out"])
@pytest.mark.parametrize(
    "case",
    [
        Case("nvfp4", 5, 24, 64, w_global_scale="tensor", bias="row"),
        Case("mxfp4", 5, 16, 64, 3, quantize_x=True, w_layout="aiter", w_scale_layout="aiter"),
        Case("mxfp4", 5, 24, 64, x="fp8", x_global_scale="row", out_dtype=torch.float32),
        Case("mxfp4", 1, 24, 64, op="gemv", x="float16"),
        Case("nvfp4", 1, 24, 64, 3, op="gemv", x="packed", x_scale_layout="blocked"),
    ],
    ids=str,
)
def test_opcheck_products(device, case, overload):
    operands = case.build(device)
    options = operands.arguments()
    inputs = [options.pop(name) for name in list(options)[:7]]
    if overload == "out":
        del options["out_dtype"]
        options["out"] = torch.zeros_like(operands.run())
    opcheck(getattr(getattr(fp4, case.op), overload), *inputs, **options)


@pytest.mark.parametrize(
    ("format", "layout"), [("nvfp4", "row"), ("nvfp4", "blocked"), ("mxfp4", "aiter")]
)
def test_opcheck_conversions(device, format, layout):
    x, global_scale = torch.randn(3, 5, 64, device=device), torch.rand(3, 1, device=device) + 1
    opcheck(fp4.quantize.default, x, format, global_scale, scale_layout=layout)
    codes, scale = fp4.quantize(x, format, global_scale, scale_layout=layout)
    opcheck(fp4.dequantize.default, codes, scale, global_scale, format=format, scale_layout=layout)


@each_format
def test_opcheck_typed_operands(device, format):
    operands = Case(format, 5, 24, 64).build(device)
    w = operands.w.view(torch.float4_e2m1fn_x2), operands.w_scale.view(SCALE_DTYPE[format])
    opcheck(fp4.gemm.default, operands.x, *w)
    opcheck(fp4.dequantize.default, *w)


@pytest.mark.parametrize(
    "case",
    [
        Case("nvfp4", 5, 24, 64, w_global_scale="tensor", bias="row"),
        Case("mxfp4", 1, 16, 64, 3, op="gemv", bias="row", w_layout="aiter", quantize_x=True),
    ],
    ids=str,
)
def test_opcheck_inputs_that_require_a_gradient(device, case):
    operands = case.build(device)
    operands.x.requires_grad_()
    operands.bias.requires_grad_()
    options = operands.arguments()
    inputs = [options.pop(name) for name in list(options)[:7]]
    opcheck(getattr(fp4, case.op).default, *inputs, **options)


def returned(x, w, w_scale, x_scale, **options):
    return fp4.gemm(x, w, w_scale, x_scale, **options)


def written(x, w, w_scale, x_scale, **options):
    out = x.new_empty(x.shape[0], w.shape[0], dtype=torch.bfloat16)
    fp4.gemm.out(x, w, w_scale, x_scale, **options, out=out)
    return out


def quantized_first(x, w, w_scale, x_scale, quantize_x):
    codes, scale = fp4.quantize(x, "nvfp4", scale_layout="blocked")
    return fp4.gemm(codes, w, w_scale, scale, x_scale_layout="blocked")


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        *((returned, kind) for kind in ("bfloat16", "quantize_x", "packed", "fp8")),
        (written, "bfloat16"),
        (quantized_first, "quantize_x"),
    ],
)
def test_one_graph_serves_every_m(device, function, kind):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    for m in ROW_COUNTS:
        operands = Case("nvfp4", m, 40, 96, **KINDS[kind]).build(device)
        inputs = operands.x, operands.w, operands.w_scale, operands.x_scale
        operands.assert_close(compiled(*inputs, quantize_x=operands.case.quantize_x))
    assert counter.frame_count == 1


def test_one_graph_serves_every_batch_of_gemv(device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(
        lambda *inputs: fp4.gemv(*inputs, streams=2), backend=counter, fullgraph=True, dynamic=True
    )
    for slices in (2, 5, 9):
        operands = Case("mxfp4", 1, 40, 96, slices, x="packed", op="gemv").build(device)
        operands.assert_close(compiled(operands.x, operands.w, operands.w_scale, operands.x_scale))
    assert counter.frame_count == 1


def test_out_is_a_view_of_an_input_of_the_graph(device):
    operands = Case("nvfp4", 5, 24, 64).build(device)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def fill_lower_half(x, both):
        fp4.gemm.out(x, operands.w, operands.w_scale, out=both[5:])

    both = operands.x.new_zeros(10, 24)
    fill_lower_half(operands.x, both)
    operands.assert_close(both[5:])
    assert not both[:5].any()


@each_format
def test_quantize_function_compiles(device, format):
    def round_trip(x):
        return torch_fp4.quantize(x, format).dequantize()

    x = torch.randn(5, 64, device=device)
    global_scale = reference.nvfp4_global_scale(x) if format == "nvfp4" else None
    expected = reference.dequantize(
        *reference.quantize(x, format, global_scale), format, global_scale
    )
    compiled = torch.compile(round_trip, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), expected.float())


def test_autocast_is_traced(device):
    operands = Case("nvfp4", 5, 24, 64).build(device)
    compiled = torch.compile(returned, backend="aot_eager", fullgraph=True)
    with torch.autocast(device, torch.bfloat16):
        operands.assert_close(compiled(operands.x.float(), operands.w, operands.w_scale, None))


def test_compiled_forward_works_and_a_missing_gradient_raises():
    operands = Case("nvfp4", 5, 24, 64).build()
    compiled = torch.compile(returned, backend="aot_eager", fullgraph=True)
    global_scale = torch.ones(1, requires_grad=True)
    y = compiled(operands.x, operands.w, operands.w_scale, None, w_global_scale=global_scale)
    operands.assert_close(y.detach())
    with pytest.raises(NotImplementedError, match="derivative of fp4::gemm"):
        y.sum().backward()


@pytest.mark.cuda
@each_of({name: KINDS[name] for name in ("bfloat16", "packed")})
@pytest.mark.parametrize("streams", [0, 3])
def test_reduce_overhead(monkeypatch, kind, streams):
    """The first call warms up, the second records, and the rest replay."""
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    compiled = torch.compile(returned, mode="reduce-overhead", fullgraph=True)
    for seed in range(5):
        operands = Case("nvfp4", 8, 136, 4096, slices=4, seed=seed, **kind).build("cuda")
        inputs = operands.x, operands.w, operands.w_scale, operands.x_scale
        torch.compiler.cudagraph_mark_step_begin()
        operands.assert_close(compiled(*inputs, streams=streams))
    assert len(replays) >= 3


class Layer(torch.nn.Module):
    def __init__(self, operands, function):
        super().__init__()
        self.function = function
        self.w = torch.nn.Buffer(operands.w)
        self.w_scale = torch.nn.Buffer(operands.w_scale)

    def forward(self, x):
        return self.function(x, self.w, self.w_scale, None, quantize_x=True)


def export(function, device):
    operands = Case("nvfp4", 600, 40, 96, quantize_x=True).build(device)
    rows = {"x": {0: torch.export.Dim("m", min=2)}}
    example = (operands.x[:5].clone(),)
    return operands, torch.export.export(Layer(operands, function), example, dynamic_shapes=rows)


@pytest.mark.parametrize("function", [returned, written])
def test_export_save_and_load(device, function):
    operands, program = export(function, device)
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    for each in (torch.export.load(file), program.run_decompositions()):
        operands.assert_close(each.module()(operands.x))
        assert_equal(each.module()(operands.x[:2]), operands.run(x=operands.x[:2]))


def test_exported_graph_is_the_op_alone():
    _, program = export(returned, "cpu")
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    assert_expected_inline(
        "\n".join(f"{node.target} {node.args} {node.kwargs}" for node in calls),
        """fp4.gemm.default (x, b_w, b_w_scale) {'quantize_x': True}""",
    )
