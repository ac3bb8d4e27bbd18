"""Calibration's arithmetic against float64, and calibration of models that need only torch."""

import copy

import pytest
import torch
from torch import nn

import torch_fp4
from torch_fp4._formats import FORMATS
from torch_fp4._models.calibration import passes
from torch_fp4._models.calibration.rounding import round_weights
from torch_fp4._models.calibration.statistics import Correlations, Regression, Tokens
from torch_fp4._testing import reference

GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
STEPS = {"nvfp4": range(-2, 8), "mxfp4": range(-1, 2)}


def correlated(tokens, width):
    """The same distribution at every call."""
    fixed = torch.Generator().manual_seed(width)
    mixing = torch.randn(width, width, generator=fixed) * torch.logspace(0, -2, width)[:, None]
    return torch.randn(tokens, width) @ mixing * torch.rand(width, generator=fixed).add(0.2)


def textbook_row(row, hessian, format):
    """Optimal brain quantisation, which updates the inverse Hessian after every column."""
    size, energy = FORMATS[format].block_size, hessian.diagonal()
    inverse = hessian.inverse()
    for block in energy.view(-1, size).sum(1).argsort(descending=True):
        columns = block * size + energy.view(-1, size)[block].argsort(descending=True)
        default = torch.ops.fp4.quantize(row[columns].float()[None], format)[1]
        trials = []
        for step in STEPS[format]:
            scale = torch.tensor(int(default) + step, dtype=torch.uint8)
            scale = scale.view(FORMATS[format].scale_dtype).double()
            values, left, loss = row.clone(), inverse.clone(), 0.0
            for j in columns.tolist():
                nearest = GRID[(values[j].abs() / scale - GRID).abs().argmin()]
                error = values[j] - nearest * scale * values[j].sign()
                loss += float(error**2 / left[j, j])
                values -= error / left[j, j] * left[j]
                left -= torch.outer(left[:, j], left[j]) / left[j, j]
            trials.append((loss, values, left))
        _, row, inverse = min(trials, key=lambda trial: trial[0])
    return row


@pytest.mark.parametrize("format", FORMATS)
def test_rounding_is_the_textbook_algorithm(format, device):
    weights = torch.randn(2, 3, 64) * torch.tensor([1.0, 9.0, 40.0])[:, None]
    inputs = [correlated(200, 64), correlated(200, 64).flip(1)]
    hessians = torch.stack([x.T @ x + 20 * torch.eye(64) for x in inputs])
    codes, scales = round_weights(weights.to(device), hessians.to(device), FORMATS[format])
    expected = [
        textbook_row(row.double(), hessian.double(), format)
        for matrix, hessian in zip(weights, hessians, strict=True)
        for row in matrix
    ]
    actual = reference.dequantize(codes.cpu(), scales.cpu(), format, None)
    torch.testing.assert_close(actual.flatten(0, 1), torch.stack(expected), rtol=0, atol=1e-9)


@pytest.mark.parametrize("format", FORMATS)
def test_zeros_and_extremes_get_valid_scales(format):
    weights = torch.randn(1, 4, 64) * torch.tensor([0, 1e-30, 1, 1e4])[:, None]
    codes, scales = round_weights(weights, torch.eye(64)[None], FORMATS[format])
    values = reference.dequantize(codes, scales, format, None)
    assert values.isfinite().all()
    assert not values[0, 0].any()
    assert (values[0, 2] - weights[0, 2]).norm() < 0.15 * weights[0, 2].norm()


def test_few_tokens_draw_the_hessian_towards_the_identity():
    def distance(tokens):
        statistics = Correlations("layer", 64, "cpu")
        statistics.add(Tokens(correlated(tokens, 64)))
        hessian = statistics.problem(None)[1]
        return float((hessian / hessian.diagonal().mean() - torch.eye(64)).norm())

    assert distance(2) < distance(16) < distance(512)


def test_a_real_drift_is_undone_and_noise_is_not():
    weight, x = torch.randn(32, 64), torch.randn(2048, 64)
    change = 0.1 * torch.randn(16, 64)
    drift = torch.cat([x @ change.T, torch.randn(2048, 16)], 1)
    statistics = Regression("layer", weight, [16, 16])
    statistics.add(Tokens(x, x, drift))
    moves = statistics.problem(weight)[0] - weight
    torch.testing.assert_close(moves[:16], change / 1.1, rtol=0, atol=0.02)  # 1.1 is the damping
    assert moves[16:].norm() < 0.25 * torch.linalg.lstsq(x, drift[:, 16:]).solution.norm()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.drop, self.down = nn.Linear(64, 96), nn.Dropout(), nn.Linear(96, 64)

    def forward(self, hidden_states):
        hidden_states += self.down(self.drop(self.up(hidden_states).relu()))
        return hidden_states


class Network(nn.Module):
    def __init__(self, has_long_skips=False):
        super().__init__()
        self.first, self.unused = nn.Linear(64, 64), nn.Linear(64, 64)
        self.blocks, self.has_long_skips = nn.ModuleList([Block(), Block()]), has_long_skips

    def forward(self, x):
        hidden = self.first(x)
        for block in self.blocks:
            hidden = block(hidden + x if self.has_long_skips else hidden)
        return hidden


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 96, batch_first=True), 2)


def same_state(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(torch.equal(a.cpu(), b.cpu()) for a, b in pairs)


@pytest.mark.parametrize(
    ("make", "is_in_order"),
    [
        (Network, True),
        (encoder, True),
        (lambda: Network(has_long_skips=True), False),
        (lambda: nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 64)), False),
    ],
)
def test_any_module_is_calibrated(make, is_in_order, caplog):
    model, (x, *batches) = make(), correlated(4 * 256, 64).view(4, 4, 64, 64)
    calibrated = torch_fp4.quantize_model(copy.deepcopy(model), "nvfp4", calibration=batches)
    assert ("cannot be run one at a time" in caplog.text) != is_in_order
    assert all(module.training for module in calibrated.modules())
    plain = torch_fp4.quantize_model(copy.deepcopy(model), "nvfp4")
    with torch.no_grad():
        expected, ours, theirs = (each.eval()(x) for each in (model, calibrated, plain))
    assert (ours - expected).norm() < 0.8 * (theirs - expected).norm()


def test_a_layer_that_no_batch_reaches_gets_the_data_free_rule(caplog):
    model = Network()
    expected = torch_fp4.nn.Linear.from_float(model.unused, "nvfp4")
    torch_fp4.quantize_model(model, "nvfp4", calibration=[correlated(64, 64)])
    assert same_state(model.unused, expected)
    assert "without calibration (no batch reached it): unused" in caplog.text


def test_a_model_that_writes_to_its_input_leaves_the_batches_alone():
    batch = correlated(64, 64)
    before = batch.clone()
    torch_fp4.quantize_model(Block(), "nvfp4", calibration=[batch])
    assert torch.equal(batch, before)


def test_the_number_of_passes_changes_nothing(monkeypatch):
    model, batches = Network(has_long_skips=True), [correlated(64, 64)]
    expected = torch_fp4.quantize_model(copy.deepcopy(model), "mxfp4", calibration=batches)
    monkeypatch.setattr(passes, "_ELEMENTS_PER_PASS", 1)
    assert same_state(torch_fp4.quantize_model(model, "mxfp4", calibration=batches), expected)


def test_input_scales_are_recorded_for_w4a4():
    batches = [correlated(64, 64), 3 * correlated(64, 64)]
    model = torch_fp4.quantize_model(Network(), "nvfp4", quantize_x=True, calibration=batches)
    assert model.first.input_global_scale == batches[1].abs().max() / (6 * 256)
    assert model.blocks[1].down.input_global_scale > 0
    weight_only = torch_fp4.quantize_model(Network(), "nvfp4", calibration=batches)
    assert weight_only.first.input_global_scale is None


def test_an_interruption_at_any_call_leaves_the_model_as_it_was(monkeypatch):
    def snapshot():
        return [
            (each, set(vars(each)), each.training, *each._forward_pre_hooks, *each._forward_hooks)
            for each in model.modules()
        ]

    def counted(function):
        def call(*args, **kwargs):
            if next(countdown, None) is None:
                raise KeyboardInterrupt
            return function(*args, **kwargs)

        return call

    model, batches = Network(), [correlated(8, 64)]
    before, twin = snapshot(), copy.deepcopy(model)
    for owner, name in ((Block, "forward"), (Network, "forward"), (torch.linalg, "cholesky")):
        monkeypatch.setattr(owner, name, counted(getattr(owner, name)))
    for calls in range(100):
        countdown = iter(range(calls))
        try:
            torch_fp4.quantize_model(model, "mxfp4", calibration=batches)
            break
        except KeyboardInterrupt:
            assert snapshot() == before
            assert same_state(model, twin)
    assert 20 < calls < 99


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"calibration": "auto"}, "needs a causal language model, got Network"),
        ({"calibration": "notes.txt"}, "must be 'auto', or an iterable"),
        ({"calibration": True}, "must be 'auto', or an iterable"),
        ({"calibration": iter([])}, "at least one batch"),
        ({"calibration": ["Some text"]}, "batch 0 of calibration .* tokenise text first"),
        ({"calibration": [[[1, 2], [3]]]}, "token ids of one length"),
        ({"calibration": [torch.ones(0, 64)]}, r"got shape \[0, 64\]"),
        ({"calibration": [torch.full((4, 64), torch.inf)]}, "input of first has NaN or Inf"),
        ({"calibration": [torch.ones(4, 64)], "rule": "max"}, "rule must be 'search'"),
        ({"calibration": [torch.ones(4, 64)], "device": "abacus"}, "device must be one that"),
        ({"calibration": [torch.ones(4, 64)], "seed": 0.5}, "seed must be an int"),
        ({"device": "cpu"}, "device must be None without calibration"),
    ],
)
def test_refusals(options, words):
    model = Network()
    with pytest.raises((ValueError, TypeError), match=words):
        torch_fp4.quantize_model(model, "nvfp4", **options)
    assert type(model.first) is nn.Linear
