"""`fp4::experts`. On a GPU, the sizes here reach each of its kernels."""

import dataclasses
import random

import pytest
import torch
from vocabulary import FORMATS, assert_all, assert_equal, check, each_format

import torch_fp4
from torch_fp4._dispatch.experts import composed
from torch_fp4._testing import reference
from torch_fp4._testing.cases import FLOAT_KINDS
from torch_fp4._testing.experts import ACTIVATIONS, ExpertsCase

# With no sort; sorted, with a few tokens to an expert; and with many.
each_length = pytest.mark.parametrize("tokens", [2, 20, 300])


def layer(tokens, format="nvfp4", **options):
    return ExpertsCase(format, tokens, 12, 224, 96, 3, **{"routing": "any"} | options)


@each_format
@each_length
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_result(format, tokens, activation, device):
    options = {"global_scale": "row", "bias": "row", "activation": activation}
    for x in FLOAT_KINDS:
        check(layer(tokens, format, x=x, **options), device)


@pytest.mark.examples(40)
def test_random_layers(seed, examples, device):
    draw = random.Random(seed)
    most_blocks, most_tokens = (8, 60) if device == "cpu" else (100, 900)
    for example in range(examples):
        format, experts = draw.choice(FORMATS), draw.choice([1, 2, 7, 40, 40])
        block = 16 if format == "nvfp4" and draw.random() < 0.1 else 32
        case = ExpertsCase(
            format,
            round(most_tokens ** draw.random() ** 1.5),
            experts,
            *(block * round(most_blocks ** draw.random()) for _ in range(2)),
            top_k=draw.randint(1, min(experts, 9)),
            x=draw.choice([*FLOAT_KINDS, "bfloat16", "bfloat16", "bfloat16"]),
            activation=draw.choice(list(ACTIVATIONS)),
            global_scale=draw.choice([None, "tensor", "slice", "row", "shared_row"]),
            bias=draw.choice([None, "row", "shared_row"]),
            routing=draw.choice(["even", "skewed", "any"]),
            out_dtype=draw.choice([None, None, *FLOAT_KINDS.values()]),
            seed=seed * examples + example,
        )
        operands = case.build(device)
        index = operands.top_k_index.to(draw.choice([torch.int32, torch.int64]))
        weights = operands.top_k_weights.to(draw.choice(list(FLOAT_KINDS.values())))
        operands = dataclasses.replace(operands, top_k_index=index, top_k_weights=weights)
        with torch_fp4.batch_invariant(draw.random() < 0.15):
            result = operands.run()
            operands.assert_close(result)
            assert_equal(operands.run(), result)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 40, 64, 64, 40),  # more choices than a warp has lanes
        (16, 2, 64, 64, 2),  # 16 tokens to an expert
        (2, 40, 7168, 256, 4),
        (1, 32, 96, 1024, 32),  # the largest block of the gemv kernel
        (30, 64, 9216, 64, 4),  # few tokens fit in shared memory
        (40, 64, 64, 14336, 4),
        (700, 2048, 64, 32, 8),  # the most experts that the sort takes
        (700, 2049, 64, 32, 8),
        (9000, 40, 64, 32, 9),  # two chunks
    ],
    ids=str,
)
@pytest.mark.parametrize("routing", ["skewed", "any"])
def test_corners_of_the_kernels(sizes, routing):
    check(ExpertsCase("nvfp4", *sizes, global_scale="row", routing=routing), "cuda")


def test_the_check_notices_a_wrong_expert_or_weight():
    operands = layer(20, routing="even").build()
    index, weights = operands.top_k_index.clone(), operands.top_k_weights.clone()
    index[7, 1] = (index[7, 1] + 1) % 12
    weights[7] *= 1.02
    for change in ({"top_k_index": index}, {"top_k_weights": weights}):
        with pytest.raises(AssertionError, match=r"wrong; the first, at \[7, "):
            operands.assert_close(operands.run(**change))


@each_length
def test_an_index_that_names_no_expert_adds_nothing(tokens, device):
    operands = layer(tokens, bias="row").build(device)
    operands.top_k_index[0] = torch.tensor([-1, 12, 2**32 + 1])
    operands.top_k_weights[0] = torch.tensor([torch.nan, torch.inf, 1])
    result = operands.run()
    operands.assert_close(result)
    assert_all(result[0], 0)
    assert_all(operands.run(top_k_index=torch.full_like(operands.top_k_index, -1)), 0)


@each_format
@each_length
@pytest.mark.parametrize("activation", ["gpt-oss", "geglu", "geglu_tanh", "relu2"])
def test_a_nan_reaches_what_depends_on_it(format, tokens, activation, device):
    operands = layer(tokens, format, activation=activation, routing="even").build(device)
    operands.x[1, 200] = torch.nan
    operands.down.w_scale[operands.top_k_index[0, 0], 5, -1] = reference.NAN_SCALE[format]
    expected = (operands.top_k_index == operands.top_k_index[0, 0]).any(1, keepdim=True)
    expected = expected & (torch.arange(224, device=device) == 5)
    expected[1] = True
    assert_equal(operands.run().isnan(), expected)


@pytest.mark.parametrize(
    "sizes", [(0, 4, 64, 32, 2), (3, 0, 64, 32, 2), (3, 4, 0, 32, 2), (3, 4, 64, 32, 0)], ids=str
)
def test_empty_sizes(sizes, device):
    result = ExpertsCase("mxfp4", *sizes, routing="any").build(device).run()
    assert result.shape == (sizes[0], sizes[2])
    assert_all(result, 0)


def test_experts_with_no_intermediate_size_give_their_bias(device):
    check(ExpertsCase("mxfp4", 3, 4, 64, 0, 2, bias="row"), device)


@each_length
def test_strided_arguments(tokens, device):
    operands = layer(tokens, global_scale="row", bias="row").build(device)
    tensors = {name: each for name, each in operands.arguments().items() if torch.is_tensor(each)}
    for name, tensor in tensors.items():
        # Rows that are far apart, and then also unaligned; and columns that are.
        for before in (0, 1):
            padded = torch.nn.functional.pad(tensor, (before, 16 - before))
            operands.assert_close(operands.run(**{name: padded[..., before : before - 16]}))
        operands.assert_close(operands.run(**{name: tensor.mT.contiguous().mT}))


@each_format
def test_batch_invariance(format, device):
    operands = ExpertsCase(format, 300, 4, 1056, 544, 2, routing="skewed").build(device)
    by_token = ("x", "top_k_index", "top_k_weights")
    with torch_fp4.batch_invariant():
        whole = operands.run()
        for tokens in (slice(1), slice(5, 9), slice(100, 170)):
            part = {name: getattr(operands, name)[tokens] for name in by_token}
            assert_equal(operands.run(**part), whole[tokens])


def test_composing_in_chunks(monkeypatch):
    monkeypatch.setattr(composed, "_MOST_SCRATCH_BYTES", 200_000)
    check(layer(50), "cpu")


@pytest.mark.cuda
@pytest.mark.parametrize("x", FLOAT_KINDS)
def test_scratch_memory_is_bounded(x):
    operands = ExpertsCase("nvfp4", 20_000, 16, 4096, 256, 8, x=x).build("cuda")
    torch.cuda.reset_peak_memory_stats()
    result = operands.run()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 512e6
    last = {name: getattr(operands, name)[-99:] for name in ("x", "top_k_index", "top_k_weights")}
    dataclasses.replace(operands, **last).assert_close(result[-99:])


@pytest.mark.cuda
@each_length
def test_one_graph_serves_any_routing(tokens):
    operands, graph = layer(tokens).build("cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = operands.run()
    for routing in ("even", "skewed", "any"):
        operands.top_k_index.copy_(layer(tokens, routing=routing, seed=1).draw_index())
        graph.replay()
        dataclasses.replace(operands).assert_close(result)


@pytest.mark.cuda
@each_length
def test_layers_that_follow_each_other(tokens):
    """Launches overlap, and each call is given the last one's scratch memory."""
    operands, graph = layer(tokens, activation="gpt-oss").build("cuda"), torch.cuda.CUDAGraph()
    indices = [layer(tokens, seed=seed).draw_index().cuda() for seed in range(30)]

    def run_all(between):
        x = operands.x
        for index in indices:
            x = operands.run(x=x, top_k_index=index)
            between()
        return x

    with torch.cuda.graph(graph):
        result = run_all(lambda: None)
    graph.replay()
    assert_equal(result, run_all(torch.cuda.synchronize))


@pytest.mark.cuda
@pytest.mark.parametrize(("tokens", "launches"), [(1, 2), (20, 4)])
def test_number_of_launches(tokens, launches):
    operands = layer(tokens).build("cuda")
    operands.run()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        operands.run()
        torch.cuda.synchronize()
    on_gpu = [each for each in profile.events() if each.device_type.name == "CUDA"]
    assert len(on_gpu) == launches


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gradients(activation, device):
    operands = layer(20, x="float32", activation=activation, bias="row").build(device)
    leaves = [operands.x, operands.top_k_weights, operands.gate_up.bias, operands.down.bias]
    for leaf in leaves:
        leaf.requires_grad_()
    grad = torch.randn_like(operands.x)
    actual = torch.autograd.grad(operands.run(), leaves, grad)
    expected = torch.autograd.grad(operands.expected_and_bound[0], leaves, grad.double())
    for ours, exact in zip(actual, expected, strict=True):
        assert (ours - exact).norm() < 2e-4 * exact.norm()


def test_a_gradient_that_does_not_exist_raises():
    operands = layer(3, global_scale="row").build()
    operands.down.w_global_scale.requires_grad_()
    with pytest.raises(NotImplementedError, match="global_scale is not implemented"):
        operands.run().sum().backward()


@pytest.mark.parametrize("differentiates", [False, True])
def test_opcheck(differentiates, device):
    operands = layer(5, global_scale="row", bias="row", activation="gpt-oss").build(device)
    operands.x.requires_grad_(differentiates)
    arguments = operands.arguments()
    names = [argument.name for argument in torch.ops.fp4.experts.default._schema.arguments]
    tensors = tuple(arguments.pop(name) for name in names[:11])
    torch.library.opcheck(torch.ops.fp4.experts.default, tensors, arguments)


def test_vmap(device):
    operands = layer(5).build(device)
    samples = torch.stack([operands.x, -operands.x])
    results = torch.vmap(lambda x: operands.run(x=x))(samples)
    assert_equal(results[1], operands.run(x=samples[1]))


def test_autocast(device):
    operands = layer(5, x="float32").build(device)
    with torch.autocast(device, torch.bfloat16):
        result = operands.run()
    assert_equal(result, operands.run(x=operands.x.bfloat16()))
