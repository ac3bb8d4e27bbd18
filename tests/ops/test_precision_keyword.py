"""`precision` reaches the kernels by every path, and changes nothing where it gains nothing."""

import io
from dataclasses import replace

import pytest
import torch
from precisions import precisions_of, products_of
from vocabulary import assert_equal

from torch_fp4._testing.cases import Case
from torch_fp4._testing.experts import ExpertsCase

_PLAIN = Case("nvfp4", 5, 24, 64, bias="row", precision="fp8")
_GROUPED = replace(_PLAIN, format="mxfp4", group_sizes=(2, 3))
EXPERTS = ExpertsCase("nvfp4", 5, 3, 64, 32, 2, precision="fp8")
PRODUCTS = [
    _PLAIN,
    replace(_PLAIN, m=1, op="gemv"),
    replace(_PLAIN, gate="halves"),
    replace(_PLAIN, norm="plain"),
    replace(_PLAIN, norm="plain", gate="halves"),
    replace(_PLAIN, residual="bfloat16"),
    _GROUPED,
    replace(_GROUPED, gate="gpt-oss"),
]
each_op = pytest.mark.parametrize(
    "case", [*PRODUCTS, EXPERTS], ids=[*(each.op_name for each in PRODUCTS), "experts"]
)


@each_op
def test_the_cpu_computes_the_exact_product(case):
    operands = case.build()
    assert precisions_of(operands.run) == {"fp8"}
    assert_equal(operands.run(), operands.run(precision="exact"))


@each_op
def test_autocast_and_vmap_pass_it_on(case):
    operands = case.build()
    with torch.autocast("cpu"):
        assert precisions_of(operands.run) == {"fp8"}
    batched = torch.vmap(lambda x: operands.run(x=x))
    assert precisions_of(batched, torch.stack([operands.x] * 2)) == {"fp8"}


@each_op
def test_gradients_are_those_of_the_exact_product(case):
    operands = case.build()
    x = operands.x.requires_grad_()
    assert precisions_of(operands.run) == {"fp8"}
    y, grad = operands.run(), torch.randn_like(operands.run())
    assert "fp8" not in precisions_of(y.backward, grad)
    assert_equal(x.grad, torch.autograd.grad(operands.run(precision="exact"), x, grad)[0])


@pytest.mark.parametrize(
    ("activation", "first"), [("halves", "grouped_swiglu"), ("relu2", "grouped_gemm")]
)
def test_composed_experts_pass_it_to_both_projections(activation, first):
    operands = replace(EXPERTS, activation=activation).build()
    operands.x.requires_grad_()
    assert products_of(operands.run) == {(first, "fp8"), ("grouped_gemm", "fp8")}


@pytest.mark.parametrize("case", PRODUCTS[:2], ids=["gemm", "gemv"])
def test_writing_into_a_tensor(case):
    operands = case.build()
    arguments, out = operands.arguments(), torch.zeros_like(operands.run())
    del arguments["out_dtype"]
    assert precisions_of(operands.op.out, **arguments, out=out) == {"fp8"}
    operands.assert_close(out)


@pytest.mark.parametrize("case", [_PLAIN, _GROUPED, EXPERTS], ids=["gemm", "grouped", "experts"])
def test_opcheck(case, device):
    operands = case.build(device)
    report = torch.library.opcheck(operands.op.default, (), operands.arguments())
    assert set(report.values()) == {"SUCCESS"}


def test_an_exported_program_keeps_it():
    operands, file = _PLAIN.build(), io.BytesIO()

    class Product(torch.nn.Module):
        def forward(self, x):
            return operands.run(x=x)

    torch.export.save(torch.export.export(Product(), (operands.x,)), file)
    file.seek(0)
    assert precisions_of(torch.export.load(file).module(), operands.x) == {"fp8"}
