"""`torch_fp4.nn.Experts`."""

import copy
import pickle

import pytest
import torch
from tiny_experts import GPT_OSS_GATE, exact_result, random_experts, random_inputs, relative_error
from torch.fx.experimental.proxy_tensor import make_fx
from vocabulary import assert_all, assert_equal, each_format

from torch_fp4._dispatch.experts.routing import route
from torch_fp4.nn import Experts

each_gate = pytest.mark.parametrize("gate", [{}, GPT_OSS_GATE], ids=["silu", "gpt_oss"])
# One token is not copied, a few are ranked by comparing, and many are sorted.
each_length = pytest.mark.parametrize("tokens", [1, 7, 200])


@pytest.mark.parametrize(
    ("tokens", "k", "experts"),
    [(0, 2, 4), (3, 0, 4), (3, 2, 0), (1, 4, 32), (128, 4, 5), (129, 4, 5), (2048, 8, 256)],
)
def test_routing_is_a_stable_sort(tokens, k, experts, device):
    index = torch.randint(-2, experts + 2, (tokens, k))
    index.view(-1)[5:7] += 2**32  # must not wrap round to an expert
    keys = [each if 0 <= each < experts else experts for each in index.flatten().tolist()]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    rows, offsets = route(index.to(device), experts)
    assert rows.flatten()[order].tolist() == list(range(len(keys)))
    assert offsets.dtype == torch.int32
    assert offsets.diff(prepend=offsets.new_zeros(1)).tolist() == list(
        map(keys.count, range(experts))
    )


@each_format
@each_gate
@each_length
@torch.no_grad()
def test_result(format, gate, tokens, device):
    experts = random_experts(format, device, bias=bool(gate), **gate)
    for dtype, tolerance in ((torch.float32, 4e-4), (torch.bfloat16, 1e-2), (torch.float16, 2e-3)):
        inputs = random_inputs(tokens, device, dtype)
        y = experts(*inputs)
        assert y.dtype == dtype
        assert relative_error(y, exact_result(experts, *inputs)) < tolerance
        assert_equal(experts(*inputs), y)


def ops_called(experts, *inputs):
    program = make_fx(experts, _allow_non_fake_inputs=True)(*inputs)
    return [str(node.target) for node in program.graph.nodes if str(node.target)[:4] == "fp4."]


@torch.no_grad()
def test_is_one_op_unless_a_projection_is_hooked():
    experts, inputs = random_experts("nvfp4", "cpu"), random_inputs(7, "cpu")
    assert ops_called(experts, *inputs) == ["fp4.experts.default"]
    whole = experts(*inputs)
    experts.down.register_forward_hook(lambda module, arguments, result: 2 * result)
    torch.testing.assert_close(experts(*inputs), 2 * whole)


@pytest.mark.parametrize("name", ["gelu", "gelu_new", "gelu_pytorch_tanh", "relu2"])
@torch.no_grad()
def test_transformers_activations_are_fused(name):
    activations = pytest.importorskip("transformers.activations")
    experts, inputs = random_experts("nvfp4", "cpu"), random_inputs(7, "cpu")
    experts.act_fn = activations.ACT2FN[name]
    if name == "relu2":
        experts._is_gated = False
        for tensor in experts.gate_up.state_dict(keep_vars=True).values():
            with torch._C.DisableTorchFunctionSubclass():
                tensor.data = tensor.data[:, :96]
    assert ops_called(experts, *inputs) == ["fp4.experts.default"]
    fused = experts(*inputs)
    experts.down.register_forward_hook(lambda *arguments: None)
    assert relative_error(fused, experts(*inputs)) < 1e-6


@torch.no_grad()
def test_the_sum_is_float32(device):
    experts = Experts(3, 32, 32, bias=True, format="mxfp4", device=device)
    experts.down.bias.copy_(torch.tensor([[256.0], [1.0], [-256.0]]))
    x, index = torch.zeros(1, 32).bfloat16(), torch.tensor([[0, 1, 2]], dtype=torch.int32)
    weights = torch.tensor([[1 + 2**-10, 0.5, 1]])
    assert_all(experts(x.to(device), index.to(device), weights.to(device)), 0.75)


@each_length
@torch.no_grad()
def test_an_index_out_of_range_adds_nothing(tokens, device):
    experts = random_experts("nvfp4", device, bias=True)
    x, index, weights = random_inputs(tokens, device)
    index[0, 0], index[0, 2] = -1, experts.num_experts
    expected = exact_result(experts, x, index, weights)
    weights[0, 0], weights[0, 2] = torch.nan, -torch.inf
    assert relative_error(experts(x, index, weights), expected) < 4e-4
    assert experts(x[:0], index[:0], weights[:0]).shape == (0, 64)


@each_gate
@each_length
def test_gradients(gate, tokens, device):
    experts = random_experts("nvfp4", device, bias=True, **gate)
    x, index, weights = random_inputs(tokens, device)
    index[0, 1] = -1
    leaves = [x.requires_grad_(), weights.requires_grad_(), experts.gate_up.bias, experts.down.bias]
    grad = torch.randn_like(x)
    actual, again = (
        torch.autograd.grad(experts(x, index, weights), leaves, grad) for _ in range(2)
    )
    expected = torch.autograd.grad(exact_result(experts, x, index, weights), leaves, grad.double())
    assert max(map(relative_error, actual, expected)) < 1e-3
    assert_equal(again, actual)


@pytest.mark.parametrize("tokens", [1, 200])
def test_compiles_whole(tokens, device):
    torch.compiler.reset()
    experts = random_experts("mxfp4", device, bias=True, **GPT_OSS_GATE).requires_grad_(False)
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        x, index, weights = random_inputs(tokens, device)
        leaves = x.requires_grad_(), weights.requires_grad_()
        actual, expected = (each(x, index, weights) for each in (compiled, experts))
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(y.sum(), leaves) for y in (actual, expected))
        )


@pytest.mark.cuda
@each_length
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "inductor"])
@torch.no_grad()
def test_one_graph_serves_any_routing_and_weights(tokens, compiled):
    torch.compiler.reset()
    experts, inputs = random_experts("nvfp4", "cuda"), random_inputs(tokens, "cuda", torch.bfloat16)
    run = torch.compile(experts, fullgraph=True) if compiled else experts
    run(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = run(*inputs)
    experts.load_state_dict(random_experts("nvfp4", "cuda").state_dict())
    for held, new in zip(inputs, random_inputs(tokens, "cuda", torch.bfloat16), strict=True):
        held.copy_(new)
    graph.replay()
    assert relative_error(y, exact_result(experts, *inputs)) < 1e-2


@pytest.mark.parametrize("strict", [False, True])
@torch.no_grad()
def test_exports_for_any_number_of_tokens(strict):
    experts, shapes = random_experts("nvfp4", "cpu"), [{0: torch.export.Dim("tokens")}] * 3
    example = tuple(random_inputs(7, "cpu"))
    exported = torch.export.export(experts, example, dynamic_shapes=shapes, strict=strict).module()
    for tokens in (1, 2, 200):
        inputs = random_inputs(tokens, "cpu")
        assert relative_error(exported(*inputs), exact_result(experts, *inputs)) < 4e-4


def test_state():
    def state(experts):
        return {name: (*each.shape, each.dtype) for name, each in experts.state_dict().items()}

    assert state(Experts(3, 64, 32, bias=True, format="nvfp4", dtype=torch.float16)) == {
        "gate_up.weight": (3, 64, 32, torch.uint8),
        "gate_up.weight_scale": (3, 64, 4, torch.uint8),
        "gate_up.weight_global_scale": (3, 64, torch.float32),
        "gate_up.bias": (3, 64, torch.float16),
        "down.weight": (3, 64, 16, torch.uint8),
        "down.weight_scale": (3, 64, 2, torch.uint8),
        "down.weight_global_scale": (3, 64, torch.float32),
        "down.bias": (3, 64, torch.float16),
    }
    assert len(state(Experts(3, 64, 32, format="mxfp4"))) == 4


@each_format
@torch.no_grad()
def test_is_an_ordinary_module(format, device):
    experts, inputs = random_experts(format, "cpu", limit=2.0), random_inputs(7, device)
    empty = Experts(5, 64, 96, format=format, limit=2.0, device="meta")
    assert empty(*random_inputs(7, "meta")).shape == (7, 64)
    assigned = copy.deepcopy(empty)
    assigned.load_state_dict(experts.state_dict(), assign=True)
    empty.to_empty(device=device).load_state_dict(experts.state_dict())
    twins = [
        copy.deepcopy(experts).bfloat16(),
        pickle.loads(pickle.dumps(experts)),
        assigned,
        empty,
    ]
    for twin in twins:
        assert_equal(twin.to(device)(*inputs), experts.to(device)(*inputs))


def test_loads_a_global_scale_for_each_expert():
    experts = Experts(2, 32, 16, format="nvfp4")
    scales = {"gate_up": torch.tensor([[2.0], [3.0]]), "down": torch.tensor(4.0).half()}
    experts.load_state_dict(
        {f"{name}.weight_global_scale": each for name, each in scales.items()}, False, assign=True
    )
    assert_equal(experts.gate_up.weight_global_scale, scales["gate_up"].expand(2, 32))
    assert_equal(experts.down.weight_global_scale, torch.full((2, 32), 4.0))


def test_refusals():
    with pytest.raises(ValueError, match="intermediate_size must be a multiple of 32 for mxfp4"):
        Experts(2, 32, 48, format="mxfp4")
    with pytest.raises(ValueError, match="num_experts must not be negative"):
        Experts(-1, 32, 32, format="mxfp4")
    with pytest.raises(ValueError, match="limit must be"):
        Experts(5, 64, 32, format="mxfp4", limit=0)(*random_inputs(7, "cpu"))
    with pytest.raises(ValueError, match="Linear does not follow transformers' interface"):
        Experts.from_float(torch.nn.Linear(32, 32), "mxfp4")
    experts, (x, index, weights) = random_experts("mxfp4", "cpu"), random_inputs(7, "cpu")
    for inputs, message in (
        ((x[None], index, weights), r"hidden_states must be \[tokens, 64\], got \[1, 7, 64\]"),
        ((x, index[1:], weights), r"top_k_index must be \[7, k\], got \[6, 3\]"),
        ((x, weights, index), "top_k_index must hold integers, got float32"),
        ((x, index, weights[:, :1]), r"top_k_weights must be \[7, 3\]"),
    ):
        with pytest.raises(ValueError, match=message):
            experts(*inputs)
