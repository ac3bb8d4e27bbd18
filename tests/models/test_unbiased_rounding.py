"""An update that is added to packed weights is kept on average, whatever its size."""

import pytest
import torch
from vocabulary import assert_equal, each_format

from torch_fp4 import quantize
from torch_fp4._checkpoints import fp8
from torch_fp4._models import merging
from torch_fp4._models.expansion import matrix_of
from torch_fp4._testing import reference
from torch_fp4.nn import Linear
from torch_fp4.nn._fp8_linear import Fp8Linear
from torch_fp4.nn._scaled_linear import ScaledLinear

ROWS, COLUMNS = 200, 288


def fp4_layer(format, device="cpu", rule="search"):
    weight = torch.randn(ROWS, COLUMNS) * torch.logspace(-1, 0, ROWS)[:, None]
    return Linear.from_quantized(quantize(weight, format, rule=rule)).to(device)


def values_of(layer):
    return reference.dequantize(
        layer.weight, layer.weight_scale, layer.format, layer.weight_global_scale
    ).cpu()


def merge(layer, update, read=values_of):
    """The share of the update that is kept, and the error relative to the wanted weight."""
    before = read(layer).double()
    merging.add_to_layer(layer, update.to(layer.weight.device))
    change, update = read(layer) - before, update.double()
    kept = (change * update).sum() / update.square().sum()
    return float(kept), float((change - update).norm() / (before + update).norm())


@each_format
@pytest.mark.parametrize("size", [0.01, 0.1, 0.3, 1, 300])
def test_updates_of_any_size(format, size, device, monkeypatch):
    monkeypatch.setattr(merging, "_SLAB_VALUES", 64 * COLUMNS)
    layer = fp4_layer(format, device)
    rms = values_of(layer).square().mean(1, keepdim=True).sqrt().float()
    kept, error = merge(layer, size * rms * torch.randn(ROWS, COLUMNS))
    assert 0.87 < kept < 1.07
    assert error < (0.07 if size == 0.01 else 0.17)


@each_format
def test_no_update_changes_nothing_and_zeros_can_move(format):
    layer = fp4_layer(format)
    layer.weight_scale[:8] = 0
    before, scale = values_of(layer), layer.weight_scale.clone()
    merging.add_to_layer(layer, torch.zeros(ROWS, COLUMNS))
    assert_equal((values_of(layer), layer.weight_scale), (before, scale))
    update = torch.zeros(ROWS, COLUMNS)
    update[:8].normal_()
    assert merge(layer, update)[0] > 0.97


def test_a_global_scale_with_no_headroom_stays_under_a_small_update():
    layer = fp4_layer("nvfp4", rule="max")
    shared = layer.weight_global_scale.clone()
    merge(layer, 0.05 * values_of(layer).float())
    assert_equal(layer.weight_global_scale, shared)


def test_a_global_scale_for_each_row():
    layer = fp4_layer("nvfp4")
    layer.weight_global_scale = layer.weight_global_scale * torch.logspace(1, 0, ROWS)
    assert 0.87 < merge(layer, 0.03 * torch.randn(ROWS, COLUMNS))[0] < 1.07


def test_many_small_merges_add_up():
    """With the same draws each time, a few weights would take all the steps."""
    layer, update = fp4_layer("nvfp4"), 1e-3 * torch.randn(ROWS, COLUMNS)
    wanted = values_of(layer) + 16 * update
    for step in range(16):
        merging.add_to_layer(layer, update * (1 + 1e-4 * step))
    assert (values_of(layer) - wanted).norm() < 0.1 * wanted.norm()


def test_awq():
    layer = ScaledLinear(COLUMNS, ROWS, bias=False, format="nvfp4")
    factors = torch.logspace(-0.5, 0.5, COLUMNS)
    layer.load_state_dict(fp4_layer("nvfp4").state_dict() | {"pre_quant_scale": factors})
    update = 0.02 * torch.randn(ROWS, COLUMNS)
    assert 0.87 < merge(layer, update, lambda layer: layer(torch.eye(COLUMNS)).T)[0] < 1.07


@pytest.mark.parametrize("format", [fp8.PER_TENSOR, fp8.PER_CHANNEL, fp8.PER_BLOCK, fp8.MXFP8])
@pytest.mark.parametrize("size", [0.005, 30])
def test_fp8(format, size, device):
    layer = Fp8Linear(COLUMNS, ROWS, bias=False, format=format)
    codes = (100 * torch.randn(ROWS, COLUMNS)).clamp(-448, 448).to(torch.float8_e4m3fn)
    layer.weight.copy_(codes.view(torch.uint8))
    if format == fp8.MXFP8:
        layer.weight_scale.random_(120, 122)
    else:
        layer.weight_scale.uniform_(0.01, 0.02)
    update = size * torch.randn(ROWS, COLUMNS)
    kept, error = merge(layer.to(device), update, lambda layer: matrix_of(layer).cpu())
    assert 0.93 < kept < 1.07
    assert error < 0.05
