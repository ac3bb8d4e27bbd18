"""Autocast, and what the ops owe to autograd: no missing gradient and no unnoticed write."""

import dataclasses

import pytest
import torch
from torch.autograd import forward_ad
from vocabulary import FLOAT_DTYPES, KINDS, SCALE_DTYPE, assert_equal, each_of, run_into

from torch_fp4._testing.cases import FLOAT_KINDS, Case

fp4 = torch.ops.fp4
each_op = pytest.mark.parametrize("op", ["gemm", "gemv"])


def small(op, device="cpu", **options):
    return Case("nvfp4", 1, 24, 64, op=op, **options).build(device)


@each_op
@pytest.mark.parametrize("source", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("target", ["bfloat16", "float16"])
@pytest.mark.parametrize("quantize_x", [False, True])
def test_autocast_casts_float_x(device, op, source, target, quantize_x):
    operands = small(op, device, x=target, quantize_x=quantize_x)
    x = torch.randn(operands.x.shape, dtype=source, device=device)
    with torch.autocast(device, FLOAT_KINDS[target]):
        y = operands.run(x=x)
    dataclasses.replace(operands, x=x.to(FLOAT_KINDS[target])).assert_close(y)


@each_of({name: KINDS[name] for name in ("float16", "packed", "fp8")})
def test_autocast_touches_nothing_else(device, kind):
    epilogue = {"w_global_scale": "row", "bias": "row", "out_dtype": torch.float32}
    operands = small("gemm", device, **epilogue, **kind)
    with torch.autocast(device, torch.float16):
        y = operands.run(w_scale=operands.w_scale.view(SCALE_DTYPE["nvfp4"]))
    assert_equal(y, operands.run())


@each_op
def test_autocast_with_out(device, op):
    operands = small(op, device, x="float32")
    out = torch.empty_like(operands.run())
    with torch.autocast(device, torch.bfloat16):
        run_into(out, operands)
    dataclasses.replace(operands, x=operands.x.bfloat16().float()).assert_close(out)


def test_autocast_leaves_the_conversions_alone(device):
    x = torch.randn(64, 64, device=device)
    with torch.autocast(device, torch.bfloat16):
        values = fp4.dequantize(*fp4.quantize(x, "nvfp4"))
    assert_equal(values, fp4.dequantize(*fp4.quantize(x, "nvfp4")))


@each_op
@pytest.mark.parametrize("name", ["x", "x_global_scale", "w_global_scale"])
def test_forward_works_and_a_missing_gradient_raises(device, op, name):
    operands = small(op, device, x="fp8", w_global_scale="row", x_global_scale="tensor")
    leaf = getattr(operands, name).clone().requires_grad_()
    y = operands.run(**{name: leaf})
    operands.assert_close(y.detach())
    with pytest.raises(NotImplementedError, match=f"of fp4::{op} in {name} is not implemented"):
        y.sum().backward()
    with torch.no_grad():
        assert not operands.run(**{name: leaf}).requires_grad


def test_a_second_derivative_raises():
    operands = small("gemm", x="float32")
    x = operands.x.requires_grad_()
    (first,) = torch.autograd.grad(operands.run().square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="The products have first derivatives"):
        first.sum().backward()


def test_backward_through_dequantize_raises():
    operands = small("gemm")
    values = fp4.dequantize(operands.w, operands.w_scale, torch.ones(1, requires_grad=True))
    with pytest.raises(NotImplementedError, match="derivative of fp4::dequantize"):
        values.sum().backward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # torch's own use of torch.jit
def test_forward_mode_raises():
    operands = small("gemm")
    out = operands.run()
    with forward_ad.dual_level():
        x = forward_ad.make_dual(operands.x, torch.ones_like(operands.x))
        for call in (lambda: operands.run(x=x), lambda: run_into(out, operands, x=x)):
            with pytest.raises(NotImplementedError, match="derivative of fp4::gemm"):
                call()


@each_op
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_writing_out_invalidates_a_saved_copy(device, op, mode):
    operands = small(op, device)
    out = operands.run()
    loss = (out * torch.ones_like(out, requires_grad=True)).sum()
    version = out._version
    with mode():
        run_into(out, operands)
    assert out._version == version + 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_made_in_inference_mode(device):
    operands = small("gemm", device)
    with torch.inference_mode():
        out = operands.x.new_empty(1, 24)
        run_into(out, operands)
    operands.assert_close(out)


def test_out_takes_inputs_that_require_a_gradient_under_no_grad():
    operands = small("gemm")
    out = operands.x.new_empty(1, 24)
    with torch.no_grad():
        run_into(out, operands, x=operands.x.clone().requires_grad_())
    operands.assert_close(out)
