"""The ops and the layers under `torch.func`, against ordinary autograd on float64 twins."""

import dataclasses
from functools import partial

import pytest
import torch
from tiny_experts import GPT_OSS_GATE, exact_result, random_experts, random_inputs
from torch import func
from torch.autograd.functional import jacobian
from vocabulary import assert_equal, each_format, run_into

import torch_fp4
from torch_fp4._testing import reference
from torch_fp4._testing.cases import Case

fp4 = torch.ops.fp4
# Torch warns when it has to loop over an op for want of a batching rule.
pytestmark = pytest.mark.filterwarnings("error:.*batching rule for fp4")

PLAIN = Case("nvfp4", 5, 6, 32, x="float32", w_global_scale="row", bias="row")
vary = partial(dataclasses.replace, PLAIN)
CASES = [
    PLAIN,
    vary(slices=2),
    vary(m=1, op="gemv"),
    vary(m=1, op="gemv", slices=2),
    vary(gate="gpt-oss"),
    vary(group_sizes=(1, 0, 3)),
    vary(group_sizes=(1, 0, 3), gate="halves"),
    vary(norm="plain"),
    vary(norm="gemma", gate="halves"),
    vary(residual="float32"),
]
each_case = pytest.mark.parametrize("case", CASES, ids=str)


def op_and_twin(case, device):
    """Two functions of x and the bias, and values for those."""
    operands = case.build(device)

    def op(x, bias):
        return operands.run(x=x, bias=bias)

    def twin(x, bias):
        return dataclasses.replace(operands, x=x, bias=bias).expected

    return op, twin, (operands.x, operands.bias)


def assert_close(actual, expected):
    for ours, exact in zip(actual, expected, strict=True):
        tolerance = 1e-4 * exact.abs().max().item()
        torch.testing.assert_close(ours.double(), exact.double(), rtol=0, atol=tolerance)


def loss_of(function):
    return lambda *inputs: function(*inputs).square().sum()


@each_case
def test_grad_and_vjp(device, case):
    op, twin, inputs = op_and_twin(case, device)
    expected = jacobian(loss_of(twin), inputs)
    assert_close(func.grad(loss_of(op), argnums=(0, 1))(*inputs), expected)
    result, pull_back = func.vjp(op, *inputs)
    assert_close(pull_back(2 * result), expected)


@each_case
def test_jacrev(device, case):
    op, twin, inputs = op_and_twin(case, device)
    assert_close(func.jacrev(op, argnums=(0, 1))(*inputs), jacobian(twin, inputs))


@each_case
def test_per_sample_gradients(device, case):
    op, twin, (x, bias) = op_and_twin(case, device)
    samples = torch.stack([x, x.flip(-1), x / 2], dim=1)
    actual = func.vmap(func.grad(loss_of(op), argnums=(0, 1)), in_dims=(1, None))(samples, bias)
    expected = [jacobian(loss_of(twin), (sample, bias)) for sample in samples.unbind(1)]
    assert_close(actual, map(torch.stack, zip(*expected, strict=True)))


@pytest.mark.parametrize(
    "case", [*CASES, vary(x="packed"), vary(quantize_x=True, x_global_scale="row")], ids=str
)
def test_vmap_of_any_tensor(device, case):
    first, second = (dataclasses.replace(case, seed=seed).build(device) for seed in (1, 2))
    for name, value in first.arguments().items():
        if not torch.is_tensor(value):
            continue
        samples = torch.stack([value, value - 1 if name == "offsets" else getattr(second, name)])
        results = func.vmap(lambda sample, name=name: first.run(**{name: sample}))(samples)
        for sample, result in zip(samples, results, strict=True):
            dataclasses.replace(first, **{name: sample}).assert_close(result)


def test_vmap_clamps_offsets(device):
    operands = vary(group_sizes=(1, 0, 3)).build(device)
    operands.offsets.copy_(torch.tensor([2, -(2**31), 2**31 - 1]))
    for result in func.vmap(lambda x: operands.run(x=x))(operands.x.expand(3, -1, -1)):
        operands.assert_close(result)


def test_vmap_keeps_the_refusals():
    operands = PLAIN.build()
    with pytest.raises(ValueError, match="x must have"):
        func.vmap(lambda x: operands.run(x=x))(operands.x[0])
    with pytest.raises(ValueError, match="needs a sample"):
        func.vmap(lambda bias: operands.run(bias=bias))(torch.empty(0, 6))


@each_format
def test_vmap_of_the_conversions(device, format):
    x = torch.randn(3, 5, 64, device=device)
    codes, scale = func.vmap(lambda rows: fp4.quantize(rows, format))(x)
    reference.assert_quantized((codes, scale), x, format)
    values = func.vmap(partial(fp4.dequantize, format=format))(codes, scale)
    assert_equal(values.double(), reference.dequantize(codes, scale, format))


def test_autograd_sees_through_a_transform(device):
    op, twin, (x, bias) = op_and_twin(PLAIN, device)
    leaf = x.clone().requires_grad_()
    func.grad(loss_of(op), argnums=1)(leaf, bias).sum().backward()
    assert_close([leaf.grad], [jacobian(lambda x: 2 * twin(x, bias).sum(), x)])


def test_derivatives_that_do_not_exist_raise():
    op, _, (x, bias) = op_and_twin(PLAIN, "cpu")
    operands = PLAIN.build()

    def loss(x):
        return op(x, bias).square().sum()

    def of_scale(scale):
        return operands.run(w_global_scale=scale)

    for transformed, argument in [
        (func.jacfwd(loss), x),
        (func.hessian(loss), x),
        (func.jacrev(func.grad(loss)), x),
        (func.jacrev(of_scale), operands.w_global_scale),
    ]:
        with pytest.raises(NotImplementedError, match="the derivative of fp4::"):
            transformed(argument)


def test_out_is_refused():
    operands, out = PLAIN.build(), torch.empty(5, 6)
    with pytest.raises(ValueError, match="x must not require a gradient when out is given"):
        func.grad(lambda x: run_into(out.clone(), operands, x=x))(operands.x)
    with pytest.raises(RuntimeError, match=r"Batching rule not implemented for fp4::gemm\.out"):
        func.vmap(lambda x: run_into(out, operands, x=x))(operands.x[None])


def test_compiled(device):
    _, twin, inputs = op_and_twin(PLAIN, device)
    w = PLAIN.build(device)

    def loss(x, bias):
        return fp4.gemm(x, w.w, w.w_scale, None, w.w_global_scale, None, bias).square().sum()

    compiled = torch.compile(func.grad(loss, argnums=(0, 1)), fullgraph=True, backend="aot_eager")
    assert_close(compiled(*inputs), jacobian(loss_of(twin), inputs))


@each_format
@pytest.mark.parametrize("quantize_x", [False, True])
def test_linear(device, format, quantize_x):
    layer = torch_fp4.nn.Linear.from_float(torch.nn.Linear(64, 7, device=device), format)
    layer.quantize_x = quantize_x
    w = reference.dequantize(layer.weight, layer.weight_scale, format, layer.weight_global_scale)
    x = torch.randn(3, 64, device=device)

    def call(x, bias):
        return func.functional_call(layer, {"bias": bias}, x)

    of_x, of_bias = func.vmap(func.jacrev(call, argnums=(0, 1)), in_dims=(0, None))(x, layer.bias)
    assert_close([*of_x, *of_bias], [w] * 3 + [torch.eye(7, device=device)] * 3)
    assert_close([func.grad(lambda x: layer(x).sum())(x)], [w.sum(0).expand(3, -1)])


@pytest.mark.parametrize("tokens", [1, 7])
def test_experts(device, tokens):
    experts = random_experts("mxfp4", device, bias=True, **GPT_OSS_GATE)
    x, index, weights = random_inputs(tokens, device, torch.float32)

    def call(x, weights):
        return experts(x, index, weights)[:, :4]

    def twin(x, weights):
        return exact_result(experts, x, index, weights)[:, :4]

    inputs = x, weights
    assert_close(func.jacrev(call, argnums=(0, 1))(*inputs), jacobian(twin, inputs))
    assert_close(func.grad(loss_of(call), argnums=(0, 1))(*inputs), jacobian(loss_of(twin), inputs))
    each_token = func.vmap(experts)(x[:, None], index[:, None], weights[:, None])
    assert_close([each_token[:, 0]], [exact_result(experts, x, index, weights)])
