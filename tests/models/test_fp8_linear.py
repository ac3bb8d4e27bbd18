"""The layer that holds a checkpoint's FP8 weight."""

import copy
import pickle

import pytest
import torch
from exporters import fp8

from torch_fp4.nn import _fp8_linear
from torch_fp4.nn._bytes import PackedBytesError

FORMATS = {"tensor": "fp8_tensor", "channel": "fp8_channel", "block": "fp8_block", "mx": "mxfp8"}
N, K = 300, 200  # neither is whole blocks


def layer_and_weight(scaling="block", device="cpu"):
    state, weight = fp8("weight", (N, K), scaling)
    layer = _fp8_linear.Fp8Linear(K, N, format=FORMATS[scaling], device=device)
    layer.load_state_dict(state | {"bias": torch.randn(N)})
    return layer, weight.double().to(device)


def assert_rounded_once(actual, expected):
    rounding = torch.finfo(actual.dtype).eps / 2
    torch.testing.assert_close(actual.double(), expected, rtol=rounding, atol=2e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scaling", FORMATS)
def test_values_and_gradients_over_several_slabs(scaling, dtype, device, monkeypatch):
    monkeypatch.setattr(_fp8_linear, "_SLAB_VALUES", 1)
    layer, weight = layer_and_weight(scaling, device)
    x = torch.randn(2, 3, K, dtype=dtype, device=device, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = layer.to(dtype)(x)
    assert y.dtype == dtype
    assert sum(each.nbytes for each in saved) == N * K + layer.weight_scale.nbytes
    assert_rounded_once(y, x.double() @ weight.T + layer.bias.double())
    y.backward(grad := torch.randn_like(y))
    assert_rounded_once(x.grad, grad.double() @ weight)
    assert_rounded_once(layer.bias.grad, grad.double().sum((0, 1)))
    assert layer(x[:0]).shape == (0, 3, N)


def test_lower_matmul_precision_changes_nothing(device):
    layer, weight = layer_and_weight(device=device)
    x, before = torch.randn(64, K, device=device), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        y = layer(x)
    finally:
        torch.set_float32_matmul_precision(before)
    assert_rounded_once(y, x.double() @ weight.T + layer.bias.double())


def test_compiled_under_autocast_and_transformed(device):
    layer, weight = layer_and_weight(device=device)
    x = torch.randn(5, K, device=device).bfloat16().float().requires_grad_()
    expected = x.double() @ weight.T + layer.bias.double()
    y = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    assert_rounded_once(y, expected)
    y.sum().backward()
    assert_rounded_once(x.grad, weight.sum(0).expand(5, K))
    assert_rounded_once(torch.func.grad(lambda row: layer(row)[7])(x[0].detach()), weight[7])
    with torch.autocast(device, torch.bfloat16):
        y = layer(x)
    assert y.dtype == torch.bfloat16
    assert_rounded_once(y, expected)


def test_the_bytes_are_guarded_in_copies_too():
    layer, weight = layer_and_weight()
    for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        with pytest.raises(PackedBytesError):
            each.weight.data += torch.randn(N, K)
        with pytest.raises(PackedBytesError):
            torch.nn.functional.linear(torch.ones(K), each.weight)
        with pytest.raises(ValueError, match="weight must be float8_e4m3fn, got float32"):
            each.load_state_dict({"weight": weight.float()}, strict=False)
        with pytest.raises(ValueError, match="weight has a NaN among its FP8 values"):
            each.load_state_dict({"weight": torch.full((N, K), 0xFF).byte()}, strict=False)
        with pytest.raises(ValueError, match="weight_scale_inv is a checkpoint's"):
            each.load_state_dict(fp8("weight", (N, K), "block", "weight_scale_inv")[0], False)
        with pytest.raises(ValueError, match=r"input must be \[\.\.\., 200\], got \[3\]"):
            each(torch.ones(3))
        assert_rounded_once(each(torch.eye(K)), weight.T + layer.bias.double())
