"""Humming (`humming-kernels`), the fastest other FP4 library on Hopper, at its best settings.

It gets the row's shape and format with bfloat16 activations, whatever x the row has, and its own
repacked weight. In `fp8_trials` its call first rounds each row of x to FP8, which only MXFP4
allows. Written against version 0.1.21.
"""

import contextlib
import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from typing import Any

import torch
from tqdm import tqdm

from torch_fp4._bench.groups import Row
from torch_fp4._bench.timing import Trial, rotation
from torch_fp4._bench.trials import assert_roughly
from torch_fp4._testing.cases import Case

_WEIGHT_CONFIGS = {
    "nvfp4": {"group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
    "mxfp4": {"group_size": 32, "scale_dtype": "float8e8m0"},
}
_BF16, _FP8 = "bfloat16", "float8e4m3"
# Humming adds partial sums in bfloat16, and rounding x to FP8 costs 0.027.
_MAX_RELATIVE_ERROR = {_BF16: 0.02, _FP8: 0.05}


def _weight_only(case: Case) -> Case:
    """The product that Humming runs: a batch is equal groups, with no gate, norm or residual."""
    sizes = (case.m,) * case.slices if case.slices and case.slices > 1 else case.group_sizes
    return Case(case.format, sum(sizes) if sizes else case.m, case.n, case.k, group_sizes=sizes)


def _empty_layer(case: Case, x_type: str, device: torch.device) -> Any:
    from humming.layer import HummingLayer

    with device:
        return HummingLayer(
            shape_n=case.n,
            shape_k=case.k,
            weight_config={"dtype": "float4e2m1", **_WEIGHT_CONFIGS[case.format]},
            input_config={"dtype": x_type},
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            num_experts=len(case.group_sizes) if case.group_sizes else None,
            torch_dtype=torch.bfloat16,
        )


def _configs(case: Case, layer: Any) -> list[tuple[str, str]]:
    """The compute and tuning configs to try. Naming M compiles one kernel instead of all."""
    from humming.tune import get_heuristics_config

    gemm_type = "grouped_contiguous" if case.group_sizes else "dense"
    tuning = dict(get_heuristics_config(layer.humming_config, shape_m=case.m, gemm_type=gemm_type))
    has_pdl = layer.humming_config.sm_version >= 90
    return [
        (json.dumps({"gemm_type": gemm_type}), json.dumps(tuning | {"use_pdl": use_pdl}))
        for use_pdl in ((False, True) if has_pdl else (False,))
    ]


def compile_kernels(rows: Iterable[Row], fp8_rows: Iterable[Row], device: torch.device) -> None:
    """Compiles on all cores what `trials` would compile on one, which also reports any failure."""
    kernels: set[tuple[str, str, str]] = set()
    products = {(_weight_only(row.case), _BF16) for row in rows}
    products |= {(_weight_only(row.case), _FP8) for row in fp8_rows}
    for case, x_type in products:
        with contextlib.suppress(Exception):
            layer = _empty_layer(case, x_type, device)
            layer.transform()
            kernels |= {(layer.humming_config.to_str(), *pair) for pair in _configs(case, layer)}
    if not kernels:
        return

    from humming.kernel.humming import HummingKernel

    # Threads are enough: each waits for a compiler process.
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        jobs = [pool.submit(HummingKernel.prepare_kernels, *kernel, device) for kernel in kernels]
        for _ in tqdm(
            as_completed(jobs), "compiling Humming", len(jobs), unit="kernel", disable=None
        ):
            pass
    finally:
        pool.shutdown(cancel_futures=True)


def fp8_trials(row: Row, device: torch.device) -> list[Trial]:
    return trials(row, device, _FP8)


def trials(row: Row, device: torch.device, x_type: str = _BF16) -> list[Trial]:
    from humming.forward import humming_forward

    case = _weight_only(row.case)
    operands = case.build(device)
    layer = _empty_layer(case, x_type, device)
    layer.weight.data.copy_(operands.w.view(torch.int32))
    layer.weight_scale.data.view(torch.uint8).copy_(operands.w_scale)
    if case.format == "nvfp4":
        layer.weight_scale_2.data.fill_(1)
    layer.transform()

    offsets = (
        torch.tensor([0, *case.group_sizes], device=device).cumsum(0) if case.group_sizes else None
    )
    forward = partial(
        humming_forward,
        layer.humming_config,
        operands.x,
        weight_scale_2=getattr(layer, "weight_scale_2", None),
        expert_layout=offsets,
        locks=layer.locks,
    )

    def check(result: torch.Tensor) -> None:
        assert_roughly(result, operands.expected, _MAX_RELATIVE_ERROR[x_type])

    weights = rotation(layer.weight.data, layer.weight_scale.data)
    return [
        Trial(
            [partial(forward, *w, compute_config=compute, tuning_config=tuning) for w in weights],
            check,
        )
        for compute, tuning in _configs(case, layer)
    ]
