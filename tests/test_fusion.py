"""`fuse_projections`, and the model benchmark that is built on it."""

import copy
import json

import pytest
import torch
from tiny_models import TOKENS, assert_same_logits, llama, logits, packed_names
from vocabulary import UNIT_CODES, assert_all, assert_equal, each_format

from benchmarks import model_speed
from torch_fp4 import fuse_projections, quantize_model
from torch_fp4.nn import Linear


def attention(**options):
    names = ("q_proj", "k_proj", "v_proj")
    floats = {name: torch.nn.Linear(32, 8, bias=name != "k_proj") for name in names}
    return quantize_model(torch.nn.ModuleDict(floats), "nvfp4", **options)


@each_format
def test_same_logits_from_fewer_products(format, device):
    model = quantize_model(llama(attention_bias=True).to(device), format)
    fused, calls = fuse_projections(copy.deepcopy(model)), []
    for name in packed_names(fused):
        short_name = name.rpartition(".")[2]
        fused.get_submodule(name).register_forward_hook(lambda *_, n=short_name: calls.append(n))
    assert_same_logits(fused, model)
    assert calls == ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"] * 2


def test_each_part_keeps_its_global_scale(device):
    mlp = torch.nn.ModuleDict({n: Linear(64, 2, format="nvfp4") for n in ("gate_proj", "up_proj")})
    for layer in mlp.values():
        layer.weight.fill_(UNIT_CODES)
    mlp.up_proj.weight_global_scale.fill_(2)
    fused = fuse_projections(mlp.to(device))
    assert_all(fused.gate_up_proj(torch.ones(64, device=device)), [64, 64, 128, 128])


@pytest.mark.parametrize("quantize_x", [False, True])
def test_any_inputs_in_any_order(quantize_x):
    apart = attention(quantize_x=quantize_x)
    fused, (x, y) = fuse_projections(copy.deepcopy(apart)), torch.randn(2, 3, 32)
    for name, input in zip("vqkvkqqk", (x, x, y, x, x, x, y, x), strict=True):
        torch.testing.assert_close(fused[f"{name}_proj"](input), apart[f"{name}_proj"](input))


def test_siblings_that_differ_stay_apart():
    partly_float, calibrated = attention(skip="k_proj"), attention(quantize_x=True)
    for layer, scale in zip(calibrated.values(), (1.0, 1.0, 2.0), strict=True):
        layer.input_global_scale = torch.tensor(scale)
    assert "qkv_proj" not in fuse_projections(partly_float)
    assert "qkv_proj" not in fuse_projections(calibrated)
    calibrated.v_proj.input_global_scale.fill_(1)
    assert fuse_projections(calibrated).qkv_proj.input_global_scale == 1


def test_a_fused_model_is_an_ordinary_module():
    model, other = (fuse_projections(quantize_model(llama(), "nvfp4")) for _ in range(2))
    expected, twin = logits(model), copy.deepcopy(model)
    assert not [name for name in model.state_dict() if ".k_proj." in name]
    model.load_state_dict(other.state_dict())
    assert_equal(logits(fuse_projections(model)), logits(other))
    assert_equal(logits(twin), expected)


@torch.no_grad()
def test_compiles_with_one_product_for_each_group():
    torch.compiler.reset()
    model, products = fuse_projections(quantize_model(llama(num_hidden_layers=1), "nvfp4")), []

    def backend(graph, _):
        products.extend(
            graph.graph.find_nodes(op="call_function", target=torch.ops.fp4.gemm.default)
        )
        return graph

    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for tokens in (TOKENS, TOKENS + 1):
        assert_equal(compiled(tokens).logits, model(tokens).logits)
    assert len(products) == 4


def test_benchmark_runs_in_miniature(tmp_path):
    variants, path = ["bf16-fused", "nvfp4-fused", "mxfp4"], tmp_path / "run.json"
    # Its three layers must share one graph for decoding and one for prefill.
    with torch._dynamo.config.patch(recompile_limit=2):
        model_speed.main(["--tiny", "--json", str(path), "--variants", *variants])
    results = json.loads(path.read_text())["results"]
    assert [result["variant"] for result in results] == variants
    assert results[1]["weights_gb"] < results[0]["weights_gb"] / 2
    assert max(max(each["decode_error"], each["prefill_error"]) for each in results) < 0.01
