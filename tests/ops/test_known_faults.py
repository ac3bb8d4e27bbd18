"""Inputs on which other FP4 libraries have failed in public, with values worked out by hand.

Each test names the report, as a GitHub repository and a number. Unit operands hide permutations,
so a shape is also tried on random data.
"""

import hashlib
import itertools
import site

import pytest
import torch
from test_streams import capture
from vocabulary import (
    FORMATS,
    KINDS,
    SCALE_DTYPE,
    UNIT_CODES,
    assert_all,
    assert_equal,
    check,
    each_format,
    each_kind,
    each_m,
    unit,
)

import torch_fp4
from torch_fp4._testing import reference
from torch_fp4._testing.cases import Case

fp4 = torch.ops.fp4


def check_unit_and_random(case, device):
    # NVFP4 rounds 1 to the code 6 under the scale 11/64.
    one = 33 / 32 if case.quantize_x and case.format == "nvfp4" else 1
    assert_all(unit(case, device).run(), one * case.k)
    check(case, device)


def unit_layer(device):
    layer = torch_fp4.nn.Linear(64, 32, bias=False, format="nvfp4", device=device)
    layer.weight.fill_(UNIT_CODES)
    return layer


@pytest.mark.parametrize(
    ("format", "k"),
    [
        *((format, k) for format in FORMATS for k in (1664, 1824, 1856)),
        ("nvfp4", 16),
        ("nvfp4", 1040),
    ],
)
def test_k_that_256_does_not_divide(device, format, k):
    """ROCm/aiter 4176"""
    check_unit_and_random(Case(format, 4, 64, k), device)


def test_rows_of_90_scales(device):
    """flashinfer-ai/flashinfer 2122"""
    check_unit_and_random(Case("mxfp4", 4, 2880, 2880), device)


@each_format
@each_m
@pytest.mark.parametrize("n", [1, 160, 258])
def test_n_that_64_does_not_divide(device, format, m, n):
    """vllm-project/vllm 37296"""
    case = Case(format, m, n, 64)
    operands, octaves = unit(case, device), torch.arange(n, device=device) % 4
    bytes_per_octave = 8 if format == "nvfp4" else 1
    operands.w_scale.add_(bytes_per_octave * octaves[:, None].byte())
    assert_all(operands.run(), 64 * 2**octaves)
    check(case, device)


def test_shards_of_k_end_at_blocks(device):
    """vllm-project/vllm 49949"""

    def shard(operands, begin, end):
        w, w_scale = (
            operands.w[:, begin // 2 : end // 2],
            operands.w_scale[:, begin // 16 : end // 16],
        )
        return operands.run(x=operands.x[:, begin:end], w=w, w_scale=w_scale)

    def in_eight_shards(operands):
        edges = [0, 240, 480, 720, 960, 1184, 1408, 1632, 1856]
        return sum(shard(operands, *ends) for ends in itertools.pairwise(edges))

    case = Case("nvfp4", 4, 24, 1856, out_dtype=torch.float32)
    assert_all(in_eight_shards(unit(case, device)), 1856)
    operands = case.build(device)
    operands.assert_close(in_eight_shards(operands))
    with pytest.raises(ValueError, match=r"multiple of 16.*232"):
        shard(operands, 0, 232)


@each_kind
def test_nan_in_the_padding_of_scales(device, kind):
    """vllm-project/vllm 38148"""
    case = Case("nvfp4", 3, 130, 80, w_scale_layout="blocked", x_scale_layout="blocked", **kind)
    assert (unit(case, device).arguments()["w_scale"] == 0x7F).sum() == 256 * 8 - 130 * 5
    check_unit_and_random(case, device)


@each_m
def test_float16_sum_that_fits_only_after_the_global_scale(device, m):
    """vllm-project/vllm 33972"""
    operands = unit(Case("nvfp4", m, 8, 4096, x="float16"), device)
    operands.w.fill_(0x77)
    operands.w_scale.fill_(0x7E)
    assert_all(operands.run(w_global_scale=torch.tensor(2.0**-12, device=device)), 2688)


@pytest.mark.parametrize("rule", ["max", "search"])
@each_format
def test_blocks_of_zeros_get_finite_scales(device, format, rule):
    """NVIDIA/Model-Optimizer 1397"""
    rule = None if (format, rule) == ("mxfp4", "max") else rule
    mixed = torch.tensor([0.0] * 16 + [0.001] * 16, device=device)
    for x in (mixed, torch.zeros_like(mixed)):
        quantized = torch_fp4.quantize(x, format, rule=rule)
        assert (quantized.scale < reference.NAN_SCALE[format]).all()
        torch.testing.assert_close(quantized.dequantize(), x, rtol=0.03, atol=0)


@each_format
def test_no_tokens(device, format):
    """sgl-project/sglang 38773"""
    assert unit(Case(format, 0, 24, 2880), device).run().shape == (0, 24)
    experts = Case(format, 4, 24, 64, group_sizes=(0, 3, 0, 1))
    check_unit_and_random(experts, device)


@each_format
@pytest.mark.parametrize("k", [32, 128, 544])
@pytest.mark.parametrize("m", [1, 2, 3, 4])
def test_batch_of_few_rows_in_memory_that_held_nan(device, format, m, k):
    """ROCm/aiter 3737"""
    case = Case(format, m, 72, k, slices=3)
    ones, random = unit(case, device), case.build(device)

    def run(operands):
        sizes = [2**exponent for exponent in range(6, 20)] * 4
        freed = [torch.full((size,), 0xFF, dtype=torch.uint8, device=device) for size in sizes]
        freed.clear()
        return operands.run()

    assert_all(run(ones), k)
    random.assert_close(run(random))


def test_another_process_gets_the_same_bits(device, fresh_python):
    """sgl-project/sglang 39455"""
    case = Case("nvfp4", 16, 512, 3584, out_dtype=torch.float32)
    program = f"""
        import hashlib, torch
        from torch_fp4._testing.cases import Case

        operands = {case!r}.build({device!r})
        print(*{{hashlib.sha256(operands.run().cpu().numpy()).hexdigest() for _ in range(100)}})
    """
    operands = case.build(device)
    digests = {hashlib.sha256(operands.run().cpu().numpy()).hexdigest() for _ in range(100)}
    assert digests == {fresh_python(program)}
    operands.assert_close(operands.run())


@pytest.mark.cuda
@each_kind
def test_replay_after_a_larger_eager_call(kind):
    """flashinfer-ai/flashinfer 4553"""
    small, large = (Case("mxfp4", m, 256, 4096, **kind).build("cuda") for m in (1, 4096))
    graph, y = capture(small.run)
    large.run()
    sentinels = [
        torch.full((2**size,), 7, device="cuda") for size in range(6, 22) for _ in range(3)
    ]
    graph.replay()
    small.assert_close(y)
    assert_all(torch.cat(sentinels), 7)


@pytest.mark.cuda
@pytest.mark.parametrize("m", [1, 16])
def test_a_thousand_replays_of_a_long_sum_on_two_streams(m):
    """ROCm/aiter 4916"""
    operands = unit(Case("nvfp4", m, 64, 16384), "cuda")

    def count_errors(errors):
        errors += (operands.run() != 16384).sum()

    errors = torch.zeros(2, dtype=torch.int64, device="cuda")
    count_errors(errors[0])
    graphs = [capture(lambda own=own: count_errors(own))[0] for own in errors]
    lanes = [torch.cuda.Stream() for _ in graphs]
    torch.cuda.synchronize()
    for _ in range(1000):
        for lane, graph in zip(lanes, graphs, strict=True):
            with torch.cuda.stream(lane):
                graph.replay()
    torch.cuda.synchronize()
    assert errors.tolist() == [0, 0]


@pytest.mark.cuda
@torch.no_grad()
def test_replay_after_loading_a_global_scale():
    """sgl-project/sglang 18085"""
    layer, x = unit_layer("cuda"), torch.ones(3, 64, device="cuda")
    graph, y = capture(lambda: layer(x))
    for global_scale in (2.0, 1.0):
        layer.load_state_dict({"weight_global_scale": torch.tensor(global_scale)}, strict=False)
        graph.replay()
        assert_all(y, 64 * global_scale)


@each_format
@pytest.mark.parametrize("quantize_x", [False, True])
def test_images_cropped_from_a_batch(device, format, quantize_x):
    """pytorch/ao 3783"""
    operands = Case(format, 40, 24, 64, quantize_x=quantize_x).build(device)
    big = operands.x.view(4, 10, 64)
    shifted = big.flatten()[1:1921].view(3, 10, 64)
    for x in (big[:, 3:], big.transpose(0, 1), big[:1].expand(4, 10, 64), shifted):
        assert_equal(
            operands.run(x=x), operands.run(x=x.clone(memory_format=torch.contiguous_format))
        )
    operands.assert_close(operands.run(x=big).view(40, 24))


def test_compiled_code_counts_the_scales_of_packed_k(device):
    """pytorch/pytorch 172627"""
    layouts = {"w_scale_layout": "blocked", "x_scale_layout": "blocked"}
    arguments = unit(Case("mxfp4", 128, 128, 256, x="packed", **layouts), device).arguments()
    inputs = [arguments[name] for name in ("x", "w", "w_scale", "x_scale")]

    def product(*inputs):
        return fp4.gemm(*inputs, format="mxfp4", **layouts)

    assert_all(product(*inputs), 256)
    assert_all(torch.compile(product, fullgraph=True, backend="aot_eager")(*inputs), 256)
    torch.library.opcheck(fp4.gemm.default, tuple(inputs), {"format": "mxfp4", **layouts})


def test_the_very_first_call_is_compiled(device, fresh_python):
    """flashinfer-ai/flashinfer 2999"""
    program = f"""
        import torch, torch_fp4

        graphs = []
        product = torch.compile(
            lambda *inputs: torch.ops.fp4.gemm(*inputs),
            backend=lambda graph, _: graphs.append(graph) or graph,
            fullgraph=True,
            dynamic=True,
        )
        w = torch.randint(256, (40, 48), dtype=torch.uint8, device={device!r})
        w_scale = torch.randint(0x30, 0x40, (40, 6), dtype=torch.uint8, device={device!r})
        for m in range(2, 301):
            x = torch.randn(m, 96, device={device!r})
            assert torch.equal(product(x, w, w_scale), torch.ops.fp4.gemm(x, w, w_scale)), m
        print(len(graphs))
    """
    assert fresh_python(program) == "1"


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.uint8, SCALE_DTYPE["nvfp4"]], ids=str)
def test_no_fp8_pointer_reaches_triton(dtype):
    """pytorch/pytorch 187723: before sm_89, Triton cannot compile a kernel that has one."""
    from torch._inductor.utils import run_and_get_code

    operands = unit(Case("nvfp4", 5, 24, 64), "cuda")
    compiled = torch.compile(lambda *inputs: fp4.gemm(*inputs).sqrt(), fullgraph=True)
    y, (code,) = run_and_get_code(compiled, operands.x, operands.w, operands.w_scale.view(dtype))
    assert_all(y, 8)
    assert "'*bf16'" in code
    assert "'*fp8" not in code


@pytest.mark.cuda
@each_m
def test_tensors_on_a_gpu_that_is_not_the_current_one(m):
    """huggingface/transformers 39940"""
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    with torch.cuda.device(0):
        for kind in KINDS.values():
            check_unit_and_random(Case("mxfp4", m, 136, 1024, **kind), "cuda:1")
        assert torch.cuda.current_device() == 0
        operands = Case("mxfp4", m, 136, 1024).build("cuda:1")
        with pytest.raises(ValueError, match="w must be on the device of x, cuda:1, got cuda:0"):
            operands.run(w=operands.w.to("cuda:0"))


def test_first_answers_need_no_compiler_and_no_cache(device, fresh_python, tmp_path):
    """flashinfer-ai/flashinfer 3634"""
    program = f"""
        import os, sys, torch

        def refuse(event, arguments):
            writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            assert not writes and event not in ("subprocess.Popen", "os.mkdir"), arguments

        w = torch.full((8, 16), 0x22, dtype=torch.uint8, device={device!r})
        w_scale = torch.full((8, 1), 127, dtype=torch.uint8, device={device!r})
        xs = [torch.ones(m, 32, device={device!r}) for m in (1, 17, 300, 5000)]
        sys.addaudithook(refuse)
        import torch_fp4

        print(*{{y for x in xs for y in torch.ops.fp4.gemm(x, w, w_scale).flatten().tolist()}})
    """
    tmp_path.chmod(0o500)
    bare = {"PATH": "", "CUDA_HOME": "", "HOME": str(tmp_path)}
    python = {"PYTHONUSERBASE": site.getuserbase(), "PYTHONDONTWRITEBYTECODE": "1"}
    assert fresh_python(program, **bare, **python) == "32.0"


def test_gradient_through_a_packed_layer(device):
    """huggingface/transformers 39969"""
    x = torch.ones(3, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
    unit_layer(device)(x).sum().backward()
    assert_all(x.grad, 32)


@each_format
@each_m
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_ties_go_to_the_even_code(device, format, m, dtype):
    """ROCm/aiter 3992. The 6 makes the scale 1; an identity reads back a product's own rounding."""
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6], dtype=dtype, device=device)
    even = torch.tensor([0, 1, 1, 2, 2, 4, 4, 6], device=device)
    x, expected = (torch.cat([each, -each]).repeat(m, 2) for each in (ties, even))
    assert_all(fp4.dequantize(*fp4.quantize(x, format), format=format), expected)
    identity = fp4.quantize(6 * torch.eye(32, device=device), format)
    assert_all(fp4.gemm(x, *identity, format=format, quantize_x=True), 6 * expected)


@pytest.mark.parametrize(
    ("rule", "scales"), [("floor", [127, 127]), ("even", [127, 128]), ("rceil", [128, 128])]
)
def test_where_the_scale_rules_differ(device, rule, scales):
    """ROCm/aiter 3212"""
    x = torch.tensor([6.5] * 32 + [7.5] * 32, device=device)
    assert fp4.quantize(x, "mxfp4", rule=rule)[1].tolist() == scales


@each_format
@each_kind
@each_m
def test_every_kind_of_x_is_served(device, format, kind, m):
    """NVIDIA/TensorRT-LLM 12558"""
    check_unit_and_random(Case(format, m, 24, 64, **kind), device)
