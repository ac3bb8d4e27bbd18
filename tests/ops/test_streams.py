"""Calls follow the current stream, keep no state, and can be captured in CUDA graphs."""

import ctypes
import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from vocabulary import KINDS, assert_equal, each_kind, each_m, each_of, run_into

from torch_fp4._testing import reference
from torch_fp4._testing.cases import Case

fp4 = torch.ops.fp4
each_schedule = pytest.mark.parametrize("streams", [0, 3])
some_kinds = each_of({name: KINDS[name] for name in ("bfloat16", "quantize_x", "packed")})


def long_product(m, kind, device="cuda", seed=0):
    """A long K and few rows invite splitting K, and with it scratch memory."""
    return Case("nvfp4", m, 136, 4096, slices=5, bias="row", seed=seed, **kind).build(device)


def capture(call, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        result = call()
    return graph, result


def refill(operands, seed):
    """Overwrites the operands' memory with new values, and returns operands that hold those."""
    new = dataclasses.replace(operands.case, seed=seed).build(operands.x.device)
    for name, tensor in vars(new).items():
        if torch.is_tensor(tensor):
            getattr(operands, name).copy_(tensor)
    return new


@each_kind
@each_m
def test_nothing_is_remembered_by_address(device, kind, m):
    operands = Case("nvfp4", m, 24, 128, w_global_scale="row", **kind).build(device)
    operands.run()
    refill(operands, seed=1).assert_close(operands.run())


@pytest.mark.cuda
def test_side_streams_wait_for_torch_to_fill_new_memory():
    operands = long_product(40, {"x": "float32"})
    torch.use_deterministic_algorithms(True)
    try:
        # In a graph, nothing but a dependency orders the fill.
        graph, result = capture(lambda: operands.run(streams=3))
    finally:
        torch.use_deterministic_algorithms(False)
    for _ in range(20):
        graph.replay()
        operands.assert_close(result)


@pytest.mark.cuda
def test_slices_on_one_stream_share_their_scratch_memory():
    def peak(slices):
        operands = Case("nvfp4", 64, 8, 4096, slices, "float32").build("cuda")
        torch.cuda.reset_peak_memory_stats()
        result = operands.run(streams=2)
        peak = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        operands.assert_close(result)
        return peak

    assert peak(16) == peak(2)


@some_kinds
@each_schedule
def test_threads_call_at_once(device, kind, streams):
    problems = [long_product(m, kind, device, seed=m) for m in (1, 2, 16, 40)]
    if device == "cuda":
        torch.cuda.synchronize()

    def work(operands):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            return [operands.run(streams=streams).cpu() for _ in range(5)]

    with ThreadPoolExecutor(len(problems)) as pool:
        results = list(pool.map(work, problems))
    for operands, (first, *others) in zip(problems, results, strict=True):
        operands.assert_close(first)
        assert_equal(others, [first] * len(others))


@pytest.mark.cuda
@some_kinds
@each_m
@each_schedule
def test_work_is_ordered_on_the_current_stream(kind, m, streams):
    """The inputs arrive late and are wiped at once, so work that strays reads the wrong ones."""
    operands = long_product(m, kind)
    operands.run(streams=streams)  # loading a kernel waits for the device
    w = torch.zeros_like(operands.w)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        w.copy_(operands.w)
        result = operands.run(w=w, streams=streams).clone()
        w.zero_()
    torch.cuda.synchronize()
    operands.assert_close(result)


@pytest.mark.cuda
@each_kind
@each_m
@each_schedule
def test_replay_reads_new_inputs(kind, m, streams):
    operands = long_product(m, kind)
    graph, result = capture(lambda: operands.run(streams=streams))
    for seed in (1, 2):
        new = refill(operands, seed)
        graph.replay()
        new.assert_close(result)


@pytest.mark.cuda
def test_copies_and_conversions_are_captured():
    operands = Case("mxfp4", 6, 24, 128, x="float32").build("cuda")
    x = operands.x.t().contiguous().t()
    out = torch.empty(3, 2, 24, device="cuda").transpose(0, 1)

    def calls():
        run_into(out, operands, x=x.unflatten(0, (2, 3)))
        codes, scale = fp4.quantize(x, "mxfp4")
        return codes, scale, fp4.dequantize(codes, scale)

    graph, (codes, scale, values) = capture(calls)
    graph.replay()
    operands.assert_close(out.reshape(6, 24))
    reference.assert_quantized((codes, scale), x, "mxfp4")
    assert_equal(values.double(), reference.dequantize(codes, scale, "mxfp4"))


@pytest.mark.cuda
@pytest.mark.parametrize(("streams", "branches"), [(0, 1), (1, 1), (3, 3), (8, 5)])
def test_side_streams_become_branches_of_the_graph(streams, branches):
    operands = long_product(1, KINDS["packed"])
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        operands.run(streams=streams)
    handle, roots = ctypes.c_void_p(graph.raw_cuda_graph()), ctypes.c_size_t()
    assert ctypes.CDLL("libcuda.so.1").cuGraphGetRootNodes(handle, None, ctypes.byref(roots)) == 0
    assert roots.value == branches


@pytest.mark.cuda
@each_schedule
def test_the_very_first_calls_are_captured(fresh_python, streams):
    program = f"""
        import torch
        from torch_fp4._testing.cases import Case

        kinds = {list(KINDS.values())}
        problems = [
            Case(format, m, 256, 2048, slices=4, **kind).build("cuda")
            for format in ("nvfp4", "mxfp4") for kind in kinds for m in (1, 16, 256)
        ]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = [operands.run(streams={streams}) for operands in problems]
        graph.replay()
        for operands, result in zip(problems, results):
            operands.assert_close(result)
        print(len(results))
    """
    assert fresh_python(program) == str(2 * len(KINDS) * 3)


@pytest.mark.cuda
@some_kinds
@each_m
@each_schedule
def test_two_graphs_replay_side_by_side(kind, m, streams):
    problems = [long_product(m, kind, seed=seed) for seed in (1, 2)]
    graphs = [
        capture(lambda each=each: torch.stack([each.run(streams=streams) for _ in range(8)]))
        for each in problems
    ]
    lanes = [torch.cuda.Stream() for _ in graphs]
    replays = [[] for _ in graphs]
    for lane in lanes:
        with torch.cuda.stream(lane):
            torch.cuda._sleep(20_000_000)  # so that both have work queued when they start
    for _ in range(5):
        for lane, (graph, results), kept in zip(lanes, graphs, replays, strict=True):
            with torch.cuda.stream(lane):
                results.fill_(math.nan)
                graph.replay()
                kept.append(results.clone())
    torch.cuda.synchronize()
    for operands, kept in zip(problems, replays, strict=True):
        results = torch.cat(kept)
        operands.assert_close(results[0])
        assert_equal(results, results[0].expand_as(results))


@pytest.mark.cuda
def test_another_thread_calls_during_a_capture():
    """Its side streams must not be ones that the capture has drawn in."""
    captured, eager = (long_product(16, KINDS["packed"], seed=seed) for seed in (1, 2))
    capturing, other = torch.cuda.Stream(), torch.cuda.Stream()

    def call_eagerly():
        with torch.cuda.stream(other):
            return eager.run(streams=4).cpu()

    with ThreadPoolExecutor(1) as pool:

        def calls():
            return captured.run(streams=4), pool.submit(call_eagerly).result()

        graph, results = capture(calls, stream=capturing, capture_error_mode="thread_local")
    graph.replay()
    captured.assert_close(results[0])
    eager.assert_close(results[1])


@pytest.mark.cuda
@each_kind
@pytest.mark.parametrize("m", [1, 16])
def test_small_products_never_expand_the_weight(kind, m):
    operands = Case("nvfp4", m, 4096, 8192, **kind).build("cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    operands.run()
    assert torch.cuda.max_memory_allocated() - before < operands.w.nbytes
    assert torch.cuda.memory_allocated() <= before
