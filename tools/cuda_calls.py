"""Calls every CUDA kernel on ragged shapes, for tools/sanitize.py to watch.

Inputs are made on the CPU and results copied back, so the only kernels that run are ours, and
initcheck sees any byte of a result that was not written.
"""

import argparse
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_fp4._bench.plans import serves
from torch_fp4._native import planner
from torch_fp4._testing import fp8_cores, fp8_weights, reference
from torch_fp4._testing.cases import FLOAT_KINDS, X_KINDS, Case
from torch_fp4._testing.experts import ACTIVATIONS, ExpertsCase
from torch_fp4.nn import _fp8_linear

# Longer than a ring of stages, and ends inside a stage and inside a warp's share.
K = 1184
TINY_K = 416  # every tile of that kernel serves it
FORMATS = tuple(reference.SCALE_LAYOUTS)
KINDS: list[dict[str, Any]] = [
    *({"x": x, "quantize_x": False} for x in X_KINDS),
    *({"x": x, "quantize_x": True} for x in FLOAT_KINDS),
]

Product = tuple[str, Case]  # the plan to force, if any


def ragged_case(kernel: str, format: str) -> Case:
    """One tile and a little more, in both directions."""
    tile = dict(word.split("=") for word in kernel.split()[1:])
    m = 1 if kernel == "gemv" else int(tile.get("tokens", 10)) + 3
    k = TINY_K if kernel.startswith("tiny") else K
    case = Case(format, m, int(tile.get("rows", 128)) + 6, k, w_global_scale="row", bias="row")
    return dataclasses.replace(case, **fp8_cores.options_for(kernel))


def plain_products(kernel: str, in_depth: bool) -> Iterator[Product]:
    """The kernel may not serve them all. `in_depth` adds those that no tile treats differently."""
    for format in FORMATS:
        vary = partial(dataclasses.replace, ragged_case(kernel, format))
        layouts = itertools.cycle(reference.SCALE_LAYOUTS[format])
        layouts_per_kind = len(reference.SCALE_LAYOUTS[format]) if kernel == "gemv" else 1
        # A kernel that reads x by itself is compiled for each kind.
        for x_pass, kind in itertools.product((0, 1) if in_depth else (0,), KINDS):
            for layout in itertools.islice(layouts, layouts_per_kind):
                case = vary(w_scale_layout=layout, x_scale_layout=layout, **kind)
                yield f"{kernel} x_pass={x_pass}", case
        yield f"{kernel} k_split=1 x_pass=1", vary(out_dtype=torch.float32)
        yield f"{kernel} k_split={8 if format == 'nvfp4' else 3}", vary(n=vary().n - 1)
        if format == "mxfp4":
            yield f"{kernel} share_x=1", vary(w_scale_layout="blocked")
        if format == "mxfp4" and in_depth:  # more tiles than multiprocessors
            yield kernel, vary(m=max(1, vary().m - 6), k=288, slices=70)


def grouped_and_gated(kernel: str, formats: Sequence[str]) -> Iterator[Product]:
    """The groups: one of over a tile, an empty one, a short one, and rows that belong to none."""
    first, second = (ragged_case(kernel, format) for format in formats)
    m, vary = first.m, dataclasses.replace
    yield kernel, vary(first, m=m + 3, n=first.n - 1, group_sizes=(m, 0, 1))
    # A gate follows either the main loop or the sum over a split, so the tiles take turns.
    split = (
        f" k_split={3 if formats == FORMATS else 1}" if kernel.startswith(("wgmma", "mma_")) else ""
    )
    yield kernel + split, vary(first, gate="halves")
    yield kernel, vary(second, m=m + 3, group_sizes=(1, 0, m), gate="gpt-oss")
    yield kernel + split, vary(second, n=second.n - 1, residual="bfloat16")


def products(card: planner.Card) -> Iterator[Product]:
    kernels = planner.kernels(card)
    last_of_each_family = {kernel.split()[0]: kernel for kernel in kernels}.values()
    for kernel, formats in zip(kernels, itertools.cycle([FORMATS, FORMATS[::-1]])):
        plain = plain_products(kernel, kernel in last_of_each_family)
        yield from ((plan, case) for plan, case in plain if serves(plan, case, card))
        if "fp8" not in kernel:
            yield from grouped_and_gated(kernel, formats)
    # Rows that end inside a piece of 32 codes, shuffled codes, and no sum at all.
    for kind in KINDS:
        yield "", Case("nvfp4", 5, 21, K - 16, 2, **kind)
        yield "w_pass=1", Case("nvfp4", 5, 21, K - 16, 2, **kind)
    yield "matmul", Case("nvfp4", 5, 21, K - 16, 2)
    yield "wgmma_direct w_pass=1", Case("nvfp4", 5, 21, K - 16, 2)
    yield "w_pass=1", Case("mxfp4", 5, 48, 192, w_layout="aiter", w_scale_layout="aiter")
    for k in (K, 16384 + K):  # a row that the first pass keeps in registers, and one that it cannot
        yield "wgmma_lossy k_split=1", Case("nvfp4", 3, 21, k, norm="plain", precision="fp8")
    yield "", Case("mxfp4", 5, 48, 192, quantize_x=True, w_layout="aiter", w_scale_layout="aiter")
    yield "", Case("mxfp4", 5, 21, 0, bias="row")
    yield "tiny", Case("nvfp4", 3, 21, K)
    # The norm inside `gemv`, and as a pass of its own.
    for m, k, x in (
        (1, K, "bfloat16"),
        (1, 5152, "bfloat16"),
        (3, 5136, "float16"),
        (70, K, "float32"),
    ):
        yield "gemv", Case("nvfp4", m, 70, k, x=x, norm="plain", gate="halves")
    # Sums carried over spans of k, and groups of an x that has parts.
    yield "skinny", Case("nvfp4", 11, 2200, 4128)
    for family in ("gemv", "mma", "wgmma"):
        yield family, Case("mxfp4", 45, 70, K, x="float16", group_sizes=(3, 0, 37))


def layers_of_experts() -> Iterator[ExpertsCase]:
    """The tokens reach each kernel, and each of its widths."""
    activations = itertools.cycle(ACTIVATIONS)
    for format, tokens in itertools.product(FORMATS, (1, 2, 9, 45, 150, 400, 600)):
        for x in ("bfloat16", "float16") if tokens < 50 else ("bfloat16",):
            options: dict[str, Any] = {"global_scale": "row", "bias": "row", "routing": "any"}
            yield ExpertsCase(format, tokens, 12, 800, 224, 3, x, next(activations), **options)
    for format in FORMATS:
        yield ExpertsCase(format, 400, 12, 800, 544, 3, routing="any", precision="fp8")


def multiply(plan: str, case: Case | ExpertsCase, device: str) -> Tensor:
    operands = case.build()
    arguments = operands.arguments().items()
    moved = {name: each.to(device) if torch.is_tensor(each) else each for name, each in arguments}
    with planner.force(plan) if plan else nullcontext():
        result: Tensor = operands.op(**moved)
    return result.cpu()


def multiply_fp8(plan: str, format: str, m: int, dtype: torch.dtype, device: str) -> Tensor:
    codes, scale, _ = fp8_weights.draw(format, 262, K)
    x, bias = torch.randn(m, K).to(dtype).to(device), torch.randn(262).to(device)
    with planner.force(plan):
        return _fp8_linear.linear(x, codes.to(device), scale.to(device), format, bias).cpu()


def convert(format: str, dtype: torch.dtype, layout: str, rule: str | None, device: str) -> Tensor:
    x = torch.randn(2, 131, 11 * reference.BLOCK_SIZE[format]).to(dtype).to(device)
    global_scale = (torch.rand(2, 131) + 0.5).to(device)
    pair = torch.ops.fp4.quantize(x, format, global_scale, rule=rule, scale_layout=layout)
    options = {"format": format, "scale_layout": layout, "dtype": dtype}
    values: Tensor = torch.ops.fp4.dequantize(*pair, global_scale, **options)
    pair[1].cpu()  # dequantize does not read the padding of the scales
    return values.cpu()


def calls(card: planner.Card) -> Iterator[tuple[str, Callable[[str], Tensor]]]:
    for plan, case in products(card):
        yield f"{plan or 'as planned'}: {case}", partial(multiply, plan, case)
    for layer in layers_of_experts():
        yield f"experts: {layer}", partial(multiply, "", layer)
    splits = itertools.cycle([1, 3, 1])
    for kernel in planner.kernels(card, fp8_weights=True):
        dtypes = itertools.cycle([torch.bfloat16, torch.float16][: 1 + ("mma_" in kernel)])
        m = ragged_case(kernel, "mxfp4").m
        for format, dtype, split in zip(fp8_weights.FORMATS[1:], dtypes, splits, strict=False):
            plan = f"{kernel} k_split={split}"
            yield f"{plan}: {format} {dtype}", partial(multiply_fp8, plan, format, m, dtype)
    for format in FORMATS:
        choices = itertools.product(FLOAT_KINDS.values(), (None, "search"))
        layouts = itertools.cycle(reference.SCALE_LAYOUTS[format])
        for (dtype, rule), layout in zip(choices, layouts, strict=False):
            name = f"conversions: {format} {dtype} {layout} {rule or 'default'}"
            yield name, partial(convert, format, dtype, layout, rule)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", help="only the calls whose names contain this")
    parser.add_argument("--skip", help="leave out the calls whose names start with this")
    parser.add_argument("--part", type=int, nargs=2, default=(0, 1), metavar=("INDEX", "COUNT"))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    chosen = [each for each in calls(planner.current_card()) if arguments.match in each[0]]
    if arguments.skip:
        chosen = [each for each in chosen if not each[0].startswith(arguments.skip)]
    index, count = arguments.part
    for name, call in chosen[index::count]:
        # Before the call, so that a tool's report follows the name that it belongs to.
        print(f"call {name}", flush=True)
        call("cuda")


if __name__ == "__main__":
    main()
