"""A layer's `precision` reaches its products, whatever has been done to the layer."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from precisions import precisions_of, products_of
from stored_modules import Attention, Mlp
from tiny_experts import random_inputs
from vocabulary import assert_equal

from torch_fp4 import fuse_projections, nn, quantize_model

STORED = Path(__file__).parents[1] / "release" / "format1"


def linear(**options):
    return nn.Linear(64, 32, format="nvfp4", **options), [torch.randn(3, 64)]


def experts(**options):
    return nn.Experts(5, 64, 32, format="mxfp4", **options), random_inputs(3, "cpu")


def hooked_experts(**options):
    """Its projections are then called one by one."""
    module, inputs = experts(**options)
    module.down.register_forward_hook(do_nothing)
    return module, inputs


def do_nothing(*_):
    pass


each_layer = pytest.mark.parametrize("make", [linear, experts, hooked_experts])


@each_layer
def test_the_option_and_the_attribute(make):
    (usual, inputs), (layer, _) = make(), make(precision="fp8")
    assert (usual.precision, layer.precision) == ("exact", "fp8")
    assert precisions_of(usual, *inputs) == {"exact"}
    assert precisions_of(layer, *inputs) == {"fp8"}
    assert repr(layer).replace(", precision='fp8'", "") == repr(usual) != repr(layer)
    assert_equal(layer.state_dict(), usual.state_dict())
    usual.precision, layer.precision = "fp8", "exact"
    assert precisions_of(usual, *inputs) == {"fp8"}
    assert precisions_of(layer, *inputs) == {"exact"}


@each_layer
def test_copies_casts_and_loading_keep_it(make):
    layer, inputs = make(precision="fp8")
    layer.half().float().load_state_dict(make()[0].state_dict())
    for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert precisions_of(each, *inputs) == {"fp8"}


@pytest.mark.parametrize("make", [linear, experts])
@pytest.mark.parametrize("value", ["FP8", None, torch.float8_e4m3fn], ids=str)
def test_a_bad_value(make, value):
    message = f"^precision must be 'exact' or 'fp8', got '{value}'$"
    with pytest.raises(ValueError, match=message):
        make(precision=value)
    layer, _ = make(precision="fp8")
    with pytest.raises(ValueError, match=message):
        layer.precision = value
    assert layer.precision == "fp8"


@pytest.mark.parametrize("name", ["linear", "experts", "fused_mlp", "fused_attention"])
def test_a_compiled_older_pickle_follows_the_attribute(name):
    module = torch.load(STORED / f"{name}.pickle.pt", weights_only=False)
    inputs = random_inputs(3, "cpu", count=2) if name == "experts" else [torch.randn(3, 64)]
    traced = []

    def backend(graph, _):
        calls = [node for node in graph.graph.nodes if str(node.target).startswith("fp4.")]
        traced.append({node.kwargs.get("precision") for node in calls})
        return graph

    torch.compiler.reset()
    compiled = torch.compile(module, backend=backend, fullgraph=True)
    compiled(*inputs)
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Experts):
            assert layer.precision == "exact"
            layer.precision = "fp8"
    compiled(*inputs)
    assert traced == [{None}, {"fp8"}]  # the default is not passed, which saves host time


@pytest.mark.parametrize("calibration", [None, [torch.ones(4, 64)]], ids=["plain", "calibrated"])
def test_quantize_model_sets_it_on_the_layers_that_it_packs(calibration):
    model = Mlp()
    usual = quantize_model(copy.deepcopy(model), "nvfp4", skip="down_proj", calibration=calibration)
    quantize_model(model, "nvfp4", skip="down_proj", calibration=calibration, precision="fp8")
    assert_equal(model.state_dict(), usual.state_dict())
    quantize_model(model, "nvfp4")
    layers = model.gate_proj, model.up_proj, model.down_proj
    assert [each.precision for each in layers] == ["fp8", "fp8", "exact"]


def test_quantize_model_refuses_a_bad_value_before_any_change():
    with pytest.raises(ValueError, match="precision must be 'exact' or 'fp8', got 'fast'"):
        quantize_model(model := Mlp(), "nvfp4", precision="fast")
    assert type(model.up_proj) is torch.nn.Linear


def test_a_gated_mlp():
    mlp, x = fuse_projections(quantize_model(Mlp(), "nvfp4", precision="fp8")), torch.randn(3, 64)
    assert products_of(mlp, x) == {("swiglu", "fp8"), ("gemm", "fp8")}
    mlp.gate_up_proj.precision = "exact"
    assert products_of(mlp, x) == {("swiglu", "exact"), ("gemm", "fp8")}


def test_fused_parts_share_their_layers_precision():
    model, x = quantize_model(Attention(), "nvfp4", precision="fp8"), torch.randn(3, 64)
    fuse_projections(model)
    assert precisions_of(model, x) == precisions_of(model.v_proj, x) == {"fp8"}
    model.k_proj.precision = "exact"
    assert precisions_of(model, x) == {model.q_proj.precision} == {"exact"}


def test_siblings_that_differ_stay_apart():
    model = quantize_model(Attention(), "nvfp4", precision="fp8")
    model.k_proj.precision = "exact"
    assert precisions_of(fuse_projections(model), torch.randn(3, 64)) == {"exact", "fp8"}
