"""norm_gemm, norm_swiglu and gemm_add against the float64 reference."""

import dataclasses
import random

import pytest
import torch
from gradient_checks import backpropagate
from vocabulary import FORMATS, assert_equal, check, each_format, each_m, each_of

import torch_fp4
from torch_fp4._testing import reference
from torch_fp4._testing.cases import FLOAT_KINDS, GATES, NORMS, Case

OPS = {
    "norm_gemm": {"norm": "plain"},
    "norm_swiglu": {"norm": "gemma", "gate": "gpt-oss"},
    "gemm_add": {"residual": "bfloat16"},
}
each_op = each_of(OPS)
each_dtype = pytest.mark.parametrize("x", FLOAT_KINDS)
EPILOGUE = {"w_global_scale": "row", "bias": "row"}


def neighbour(operands):
    return "norm_weight" if operands.case.norm else "residual"


def with_rows(operands, index):
    residual = None if operands.residual is None else operands.residual[index]
    return dataclasses.replace(operands, x=operands.x[index], residual=residual)


@each_op
@each_format
@each_m
@each_dtype
def test_values(device, kind, format, m, x):
    check(Case(format, m, 70, 1184, x=x, **EPILOGUE, **kind), device)


@pytest.mark.examples(60)
def test_random_calls(device, seed, examples):
    draw = random.Random(seed)
    for index in range(examples):
        format = draw.choice(FORMATS)
        k = reference.BLOCK_SIZE[format] * draw.choice([draw.randint(1, 40), draw.randint(1, 700)])
        options = draw.choice(
            [
                {"norm": draw.choice([*NORMS]), "gate": draw.choice([None, *GATES])},
                {"residual": draw.choice([*FLOAT_KINDS])},
            ]
        )
        case = Case(
            format,
            draw.choice([1, 1, draw.randint(2, 16), draw.randint(17, 70)]),
            draw.randint(1, 90) * (2 if options.get("gate") else 1),
            k,
            x=draw.choice(["bfloat16", *FLOAT_KINDS]),
            w_global_scale=draw.choice([None, "tensor", "row"]),
            bias=draw.choice([None, "row"]),
            out_dtype=draw.choice([None, *FLOAT_KINDS.values()]),
            seed=seed * examples + index,
            **options,
        )
        check(case, device)


@pytest.mark.parametrize("m", [1, 5])
@each_dtype
@pytest.mark.parametrize("other", FLOAT_KINDS.values(), ids=str)
def test_the_norm_is_rounded_once_to_the_dtype_of_x(device, m, x, other):
    """An identity reads it back."""
    operands = Case("mxfp4", m, 1056, 1056, x=x, norm="gemma").build(device)
    weight, norm = operands.norm_weight.to(other), NORMS["gemma"]
    w, w_scale = reference.quantize(torch.eye(1056, device=device), "mxfp4")
    result = operands.run(w=w, w_scale=w_scale, norm_weight=weight, out_dtype=torch.float32)
    error = (result - norm.apply(operands.x, weight)).abs()
    low, high = norm.extremes(operands.x, weight)
    assert (error <= (high - low).abs()).all()


@each_m
def test_the_residual_comes_before_the_rounding(device, m):
    operands = Case("nvfp4", m, 70, 96, residual="float32", **EPILOGUE).build(device)
    sums = operands.run(residual=torch.zeros_like(operands.residual))
    assert sums.dtype == torch.float32
    result = operands.run(out_dtype=torch.bfloat16)
    assert_equal(result, (sums + operands.residual).bfloat16())


@each_op
@pytest.mark.parametrize(("m", "n", "k"), [(0, 4, 32), (3, 0, 32), (3, 4, 0), (1, 4, 0)])
def test_empty_dimensions(device, kind, m, n, k):
    check(Case("nvfp4", m, n, k, bias="row", **kind), device)


@each_op
def test_leading_dimensions(device, kind):
    operands = Case("nvfp4", 6, 24, 64, **kind).build(device)
    for index in (4, torch.tensor([[4]]), torch.arange(6).view(3, 2)):
        rows = with_rows(operands, index)
        expected = with_rows(operands, torch.as_tensor(index).flatten()).run()
        assert_equal(rows.run(), expected.view(*rows.x.shape[:-1], -1))


@each_op
@pytest.mark.parametrize("m", [1, 9])
def test_strides_and_alignment(device, kind, m):
    operands = Case("nvfp4", m, 24, 64, **kind).build(device)
    for name in ("x", neighbour(operands)):
        tensor = getattr(operands, name)
        wide = tensor.new_full((*tensor.shape[:-1], 3 * tensor.shape[-1]), torch.nan)
        for view in (wide[..., ::3], wide.narrow(-1, 1, tensor.shape[-1]), wide.chunk(3, -1)[1]):
            assert_equal(operands.run(**{name: view.copy_(tensor)}), operands.run())


def test_a_broadcast_residual(device):
    operands = Case("nvfp4", 5, 24, 64, residual="bfloat16").build(device)
    operands = dataclasses.replace(operands, residual=operands.residual[:1].expand(5, 24))
    operands.assert_close(operands.run())


@each_m
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
def test_a_row_that_cannot_be_normalised_is_nan(device, m, value):
    operands = Case("nvfp4", m, 24, 1056, norm="plain").build(device)
    expected = operands.run()
    operands.x[-1, 1050], expected[-1] = value, torch.nan
    assert_equal(operands.run(), expected)


@each_m
def test_nan_in_the_residual_reaches_one_result(device, m):
    operands = Case("nvfp4", m, 25, 64, residual="bfloat16").build(device)
    expected = operands.run()
    operands.residual[-1, 7] = expected[-1, 7] = torch.nan
    assert_equal(operands.run(), expected)


@each_op
@each_dtype
def test_batch_invariance(device, kind, x):
    operands = Case("nvfp4", 300, 70, 4640, x=x, out_dtype=torch.float32, **kind).build(device)
    with torch_fp4.batch_invariant():
        expected = operands.run()[-1]
        for m in (1, 2, 17):
            assert_equal(with_rows(operands, slice(-m, None)).run()[-1], expected)


@each_op
def test_autocast_casts_only_x(device, kind):
    kind = kind | ({"residual": "float32"} if "residual" in kind else {})
    operands = Case("nvfp4", 5, 24, 64, x="float32", **kind).build(device)
    with torch.autocast(device, torch.bfloat16):
        result = operands.run()
    assert_equal(result, operands.run(x=operands.x.bfloat16()))


@each_op
def test_opcheck(device, kind):
    operands = Case("nvfp4", 5, 24, 64, **EPILOGUE, **kind).build(device)
    for name in ("x", "bias", neighbour(operands)):
        getattr(operands, name).requires_grad_()
    options = operands.arguments()
    inputs = [options.pop(name) for name in list(options)[:6]]
    report = torch.library.opcheck(operands.op.default, inputs, options)
    assert set(report.values()) == {"SUCCESS"}


def by_torch(operands):
    """In float64, and with no rounding."""
    case, x = operands.case, operands.x
    if case.norm:
        x = NORMS[case.norm].unrounded(x, operands.norm_weight)
    w = reference.dequantize(operands.w, operands.w_scale, case.format, operands.w_global_scale)
    y = x.double() @ w.T + operands.bias + (operands.residual if case.residual else 0)
    return GATES[case.gate].apply(y) if case.gate else y


@each_op
@pytest.mark.parametrize("wanted", ["x", "bias", "neighbour", "x bias neighbour"])
@pytest.mark.parametrize("rows", [3, torch.arange(6).view(2, 3)], ids=["one", "many"])
def test_gradients(device, kind, wanted, rows):
    operands = Case("nvfp4", 6, 24, 64, x="float32", **EPILOGUE, **kind).build(device)
    operands = with_rows(operands, rows)
    names = wanted.replace("neighbour", neighbour(operands)).split()
    leaves = [getattr(operands, name).requires_grad_() for name in names]
    grad = backpropagate(operands, lambda each: each.run())
    expected = torch.autograd.grad(by_torch(operands), leaves, grad.double())
    for leaf, exact in zip(leaves, expected, strict=True):
        torch.testing.assert_close(leaf.grad, exact, rtol=0, atol=1e-5 * float(exact.abs().max()))


@each_op
def test_no_gradient_in_the_global_scale(kind):
    operands = Case("nvfp4", 5, 24, 64, **EPILOGUE, **kind).build()
    operands.w_global_scale.requires_grad_()
    with pytest.raises(NotImplementedError, match="in w_global_scale"):
        operands.run().sum().backward()


@pytest.mark.cuda
@each_m
@pytest.mark.parametrize("hidden", [1024, 4096])
def test_a_graph_of_layers_waits_for_each_input(m, hidden):
    """Each launch starts while the one before still writes its x, residual or norm_weight."""
    up = Case("nvfp4", m, 4096, hidden, norm="plain", gate="halves").build("cuda")
    down = Case("nvfp4", m, hidden, 2048, residual="bfloat16").build("cuda")
    scale, up_scale = torch.tensor([1e-3, 1e-2], device="cuda")

    def layers(between):
        x, weight = up.x, up.norm_weight
        for _ in range(6):
            gated = up.run(x=x, norm_weight=weight, w_global_scale=up_scale)
            between()
            x = down.run(x=gated, residual=x, w_global_scale=scale)
            between()
            x = down.run(x=gated, residual=x, w_global_scale=scale)
            weight = x[0]
            between()
        return x

    expected, graph = layers(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = layers(lambda: None)
    for _ in range(20):
        graph.replay()
    assert expected.isfinite().all()
    assert_equal(result, expected)
