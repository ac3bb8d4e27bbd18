"""Quantise weights to NVFP4, multiply, check against float64, and time it beside plain torch."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional as F

import torch_fp4

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
DTYPE = torch.bfloat16 if ON_GPU else torch.float32  # few CPUs are fast in bfloat16
# On a GPU the packed weights have to exceed the L2 cache for the times to mean anything.
SLICES, N, K = (8, 4096, 7168) if ON_GPU else (4, 1024, 4096)
TOKENS = 16
CALLS = 10

Product = Callable[[], torch.Tensor]


def microseconds(product: Product) -> float:
    """The median time of one call. On a GPU a CUDA graph keeps Python out of it."""

    def run() -> None:
        for _ in range(CALLS):
            product()

    run()
    graph = torch.cuda.CUDAGraph() if ON_GPU else None
    if graph:
        with torch.cuda.graph(graph):
            run()
    samples = []
    for _ in range(5):
        start = time.perf_counter()
        if graph:
            graph.replay()
            torch.cuda.synchronize()
        else:
            run()
        samples.append(time.perf_counter() - start)
    return 1e6 * statistics.median(samples) / CALLS


def report(title: str, fp4: Product, exact: torch.Tensor, dense_name: str, dense: Product) -> None:
    error = float((fp4() - exact).norm() / exact.norm())
    if not error < 5e-4:
        raise SystemExit(f"{title}: wrong result, with a relative error of {error:.1e}")
    fp4_us, dense_us = microseconds(fp4), microseconds(dense)
    print(f"\n{title}")
    print(f"  relative error against float64: {error:.1e}")
    print(f"  torch_fp4 {fp4_us:.1f} us, {dense_name} {dense_us:.1f} us: {dense_us / fp4_us:.1f}x")


def batched_gemv(weights: torch.Tensor) -> None:
    """One NVFP4 vector for each NVFP4 matrix."""
    vectors = torch.randn(SLICES, K, dtype=DTYPE, device=DEVICE)
    w = torch_fp4.quantize(weights, "nvfp4")
    x = torch_fp4.quantize(vectors, "nvfp4")
    scales = (w.scale, x.scale, w.global_scale, x.global_scale)
    fp4 = partial(torch.ops.fp4.gemv, x.codes, w.codes, *scales, out_dtype=torch.float32)

    exact = torch.einsum("lk,lnk->ln", values(x), values(w))
    title = f"gemv: {SLICES} NVFP4 vectors times {SLICES} NVFP4 matrices of {N} x {K}"
    report(title, fp4, exact, "torch.bmm", lambda: torch.bmm(vectors[:, None], weights.mT))


def gemm(weight: torch.Tensor) -> None:
    """A linear layer with an NVFP4 weight and unquantised activations."""
    x = torch.randn(TOKENS, K, dtype=DTYPE, device=DEVICE)
    w = torch_fp4.quantize(weight, "nvfp4")
    options = {"w_global_scale": w.global_scale, "out_dtype": torch.float32}
    fp4 = partial(torch.ops.fp4.gemm, x, w.codes, w.scale, **options)

    exact = F.linear(x.double(), values(w))
    title = f"gemm: {TOKENS} rows of x times an NVFP4 weight of {len(weight)} x {K}"
    report(title, fp4, exact, "F.linear", lambda: F.linear(x, weight))


def values(quantized: torch_fp4.Quantized) -> torch.Tensor:
    return quantized.dequantize(torch.float32).double()


if __name__ == "__main__":
    torch.manual_seed(0)
    print(f"Running on {torch.cuda.get_device_name() if ON_GPU else 'the CPU'}, beside {DTYPE}")
    weights = torch.randn(SLICES, N, K, dtype=DTYPE, device=DEVICE)
    batched_gemv(weights)
    gemm(weights.flatten(end_dim=1))
