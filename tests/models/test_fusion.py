"""`fuse_projections`, and the model benchmark that is built on it."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from tiny_models import TOKENS, assert_same_logits, llama, logits, packed_names
from vocabulary import UNIT_CODES, assert_all, assert_equal, each_format

from torch_fp4 import fuse_projections, quantize_model
from torch_fp4.nn import Linear

CLOSE = {"rtol": 1e-3, "atol": 1e-4}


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


def with_a_break(_):
    def run(layers, x):
        q = layers.q_proj(x)
        torch._dynamo.graph_break()
        x.mul_(2)
        torch._dynamo.graph_break()
        return q, layers.k_proj(x), layers.v_proj(x)

    return torch.compile(run, backend="aot_eager")


@pytest.mark.parametrize(
    "prepare",
    [
        lambda project: project,
        lambda project: torch.compile(project, backend="eager", fullgraph=True),
        lambda project: torch.compile(project, backend="aot_eager", fullgraph=True),
        with_a_break,
    ],
    ids=["eager", "traced", "compiled", "graph_break"],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_x_changes_between_the_projections(mode, prepare, device):
    def project(layers, x):
        q = layers.q_proj(x)
        x[:].mul_(2)
        return q, layers.k_proj(x), layers.v_proj(x)

    torch.compiler.reset()
    apart = attention().to(device)
    fused, run = fuse_projections(copy.deepcopy(apart)), prepare(project)
    with mode():
        for _ in range(2):
            x = torch.randn(3, 32, device=device)
            torch.testing.assert_close(run(fused, x.clone()), project(apart, x), **CLOSE)


def test_other_things_change_between_the_projections():
    apart, x = attention(), torch.randn(3, 32, requires_grad=True)
    fused = fuse_projections(attention())
    fused.q_proj(x)
    fused.load_state_dict(fuse_projections(copy.deepcopy(apart)).state_dict())
    torch.testing.assert_close(fused.k_proj(x), apart.k_proj(x))
    with torch.no_grad():
        fused.q_proj(x)
    assert fused.k_proj(x).requires_grad
    with torch.autocast("cpu"):
        fused.q_proj(x)
    assert fused.k_proj(x).dtype == torch.float32
    torch.testing.assert_close(copy.deepcopy(fused).v_proj(x), apart.v_proj(x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_offloaded_fused_model(mode):
    accelerate = pytest.importorskip("accelerate")
    model = quantize_model(llama(), "nvfp4")
    fused = accelerate.cpu_offload(fuse_projections(copy.deepcopy(model)), "cpu")
    with mode():
        torch.testing.assert_close(fused(TOKENS).logits, logits(model), **CLOSE)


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


class MLP(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = torch.nn.Linear(32, 64), torch.nn.Linear(32, 64, bias=False)
        self.down_proj, self.act = torch.nn.Linear(64, 32), torch.nn.SiLU()

    def forward(self, hidden):
        return self.down_proj(self.up_proj(hidden) * self.act(self.gate_proj(hidden)))


def apart_and_fused(mlp, device="cpu"):
    apart = quantize_model(mlp.to(device), "nvfp4")
    return apart, fuse_projections(copy.deepcopy(apart))


class OpNames(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.add(str(function))
        return function(*args, **kwargs or {})


def assert_same_results(apart, fused, *, uses_swiglu):
    x = torch.randn(2, 3, 32, device=apart.down_proj.weight.device, requires_grad=True)
    with OpNames() as names:
        actual = fused(x)
    expected = apart(x)
    assert ("fp4.swiglu.default" in names.seen) == uses_swiglu
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
    gradients = (torch.autograd.grad(y.sum(), x) for y in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_a_silu_mlp_is_gated_within_the_product(device):
    apart, fused = apart_and_fused(MLP(), device)
    for twin in (fused, copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert_same_results(apart, twin, uses_swiglu=True)
        assert isinstance(twin, MLP)
    x = torch.randn(32, device=device)
    assert_equal(fused(hidden=x), fused(x))


def test_silu_as_a_function():
    def forward(self, x):
        """A docstring is no constant."""
        gate = F.silu(self.gate_proj(x))
        return self.down_proj(gate * self.up_proj(x))

    mlp = type("Functional", (MLP,), {"forward": forward})()
    assert_same_results(*apart_and_fused(mlp), uses_swiglu=True)


def test_a_fused_mlp_takes_fp8():
    apart, fused = apart_and_fused(MLP())
    x = torch.randn(3, 32).to(torch.float8_e4m3fn)
    assert_equal(fused(x), apart(x))


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.down_proj(m.gate_proj(x) * m.act(m.up_proj(x))),
        lambda m, x: m.down_proj(F.gelu(m.gate_proj(x)) * m.up_proj(x)),
        lambda m, x: m.down_proj(m.act(m.gate_proj(x)) * m.up_proj(x)) * 2,
        lambda m, x: m.down_proj(m.act(m.gate_proj(x)) * m.up_proj(x)) if m.training else x,
        lambda m, x, more=None: more or m.down_proj(m.act(m.gate_proj(x)) * m.up_proj(x)),
        lambda m, x: m.down_proj(m.act(m.gate_proj(x)) * m.up_proj(x)) if len(x) > 2 else x,
        lambda m, x: m.down_proj(m.act(m.gate_proj(x)).clamp(max=1e9) * m.up_proj(x)),
        lambda m, x: m.down_proj(m.act(m.gate_proj(x)) + m.up_proj(x)),
    ],
    ids=["swapped", "gelu", "scaled", "setting", "argument", "shape", "clamped", "added"],
)
def test_any_other_mlp_keeps_its_forward(forward):
    assert_same_results(
        *apart_and_fused(type("Other", (MLP,), {"forward": forward})()), uses_swiglu=False
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda mlp: mlp.up_proj.register_forward_hook(lambda module, x, y: y + 1),
        lambda mlp: mlp.act.register_forward_hook(lambda module, x, y: y + 1),
        lambda mlp: mlp.set_submodule("act", torch.nn.Tanh()),
        lambda mlp: [
            setattr(m, "quantize_x", True) for n, m in mlp.named_children() if "down" not in n
        ],
    ],
    ids=["hook", "hook_on_silu", "replaced", "w4a4"],
)
def test_a_change_after_fusing_counts(change):
    apart, fused = apart_and_fused(MLP())
    change(apart)
    change(fused)
    assert_same_results(apart, fused, uses_swiglu=False)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_compiles_with_one_product_for_each_group(mode):
    torch.compiler.reset()
    model, products = fuse_projections(quantize_model(llama(num_hidden_layers=1), "nvfp4")), []

    def backend(graph, _):
        products.extend(str(n.target) for n in graph.graph.nodes if "fp4." in str(n.target))
        return graph

    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for tokens in (TOKENS, TOKENS + 1):
        expected = model(tokens).logits
        with mode():
            assert_equal(compiled(tokens).logits, expected)
    assert products == [f"fp4.{op}.default" for op in ("gemm", "gemm", "swiglu", "gemm")]
