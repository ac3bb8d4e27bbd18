"""Test the GEMM kernels, routes and conversions that this machine can run against float64."""

import argparse
import contextlib
import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import torch

from torch_fp4._bench.plans import route_of
from torch_fp4._cli import arguments as shared
from torch_fp4._dispatch import routes
from torch_fp4._native import cpu, planner, route_mode
from torch_fp4._testing import fp8_weights, reference
from torch_fp4._testing.cases import FLOAT_KINDS, Case, Operands
from torch_fp4._testing.experts import ACTIVATIONS, ExpertsCase
from torch_fp4.nn import _fp8_linear

_Checks = dict[str, Callable[[], None]]
_Selection = contextlib.AbstractContextManager[object]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=shared.device, help="cpu or cuda[:N]; default: all")


def run(arguments: argparse.Namespace) -> int:
    all_devices = [torch.device("cpu"), *shared.usable_gpus()]
    failures = 0
    for device in [arguments.device] if arguments.device else all_devices:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            checks = _product_checks(device) | _conversion_checks(device)
            for kernel, selection in _kernels(device):
                with selection:
                    failures += _run_checks(f"{device} {kernel}", checks)
            failures += _check_routes(device)
            failures += _run_checks(f"{device} experts and FP8 layers", _layer_checks(device))
    print(f"{failures} checks FAILED" if failures else "All checks passed")
    return 1 if failures else 0


def _kernels(device: torch.device) -> Iterator[tuple[str, _Selection]]:
    """The name of each kernel on the device, and a context that selects it."""
    if device.type == "cpu":
        for isa in cpu.isas():
            yield isa, cpu.force_isa(isa)
    else:
        yield "as planned", contextlib.nullcontext()
        card = planner.current_card()
        for plan in planner.kernels(card):
            yield plan, planner.force(plan)
        if card.is_amd:
            split = f"{planner.kernels(card)[-1]} k_split=2"
            yield split, planner.force(split)


def _check_routes(device: torch.device) -> int:
    """Runs each route that is not turned off on the cases it can serve, at any M."""
    capability, failures = routes.capability_of(device), 0
    for route in routes.names(capability):
        with route_mode.force("always"):
            cases = [case for case in _route_cases() if route_of(case, capability) == route]
            checks: _Checks = {
                str(case): partial(_check_route, case.build(device)) for case in cases
            }
            failures += _run_checks(f"{device} {route} route", checks)
    return failures


def _run_checks(label: str, checks: _Checks) -> int:
    """Prints the outcome and returns the number of failures."""
    failures = 0
    for name, check in checks.items():
        try:
            check()
        except (AssertionError, RuntimeError, ValueError) as error:
            failures += 1
            reason = str(error).removeprefix(f"{name}: ").partition("\n")[0]
            print(f"FAILED {label}: {name}: {reason}")
    print(f"{label}: {len(checks) - failures} of {len(checks)} passed", flush=True)
    return failures


def _cases() -> Iterator[Case]:
    """Every op and kind of x, on shapes from one row to several tiles, aligned and ragged."""
    shapes = [(1, 256, 1024, None), (1, 72, 2880, 3), (13, 131, 608, None), (150, 272, 512, 2)]
    for format, layouts in reference.SCALE_LAYOUTS.items():
        for (m, n, k, slices), layout in zip(shapes, itertools.cycle(layouts)):
            plain = Case(format, m, n, k, slices, op="gemv" if m == 1 else "gemm")
            vary = partial(dataclasses.replace, plain)
            yield plain
            yield vary(x="float16", w_global_scale="tensor", w_scale_layout=layout)
            yield vary(x="float32", w_global_scale="row", bias="row")
            yield vary(x="fp8", x_global_scale="row", out_dtype=torch.float32)
            yield vary(quantize_x=True, w_scale_layout=layouts[-1], out_dtype=torch.float32)
            yield vary(x="packed", w_scale_layout=layout, x_scale_layout=layout)
            yield vary(precision="fp8", w_global_scale="tensor", out_dtype=torch.float32)
        for gate, sizes in [(None, (2, 0, 1)), ("gpt-oss", (1, 0, 140, 13))]:
            rows = sum(sizes) + 2
            yield Case(format, rows, 138, 608, group_sizes=sizes, gate=gate, bias="row")
        yield Case(format, 13, 138, 608, gate="halves", w_global_scale="row")
        yield Case(format, 1, 138, 2880, gate="halves", norm="gemma")
        yield Case(format, 13, 131, 608, norm="plain")
        yield Case(format, 13, 131, 608, residual="bfloat16")
    yield Case("nvfp4", 150, 272, 592)
    yield Case("mxfp4", 8, 64, 192, quantize_x=True, w_layout="aiter", w_scale_layout="aiter")


def _route_cases() -> Iterator[Case]:
    shapes = [(1, 256, 1024, 3), (37, 144, 608, None), (300, 384, 512, 2)]
    for format, w_layout in (("nvfp4", "row"), ("mxfp4", "row"), ("mxfp4", "aiter")):
        for shape, layout in itertools.product(shapes, reference.SCALE_LAYOUTS[format]):
            vary = partial(Case, format, *shape, w_layout=w_layout, w_scale_layout=layout)
            yield vary(quantize_x=True)
            yield vary(x="packed", x_scale_layout=layout)
            yield vary(x="packed", out_dtype=torch.float16)
            yield vary(quantize_x=True, w_global_scale="row", x_global_scale="tensor", bias="row")


def _product_checks(device: torch.device) -> _Checks:
    return {str(case): partial(_check_product, case.build(device)) for case in _cases()}


def _check_product(operands: Operands) -> None:
    result = operands.run()
    operands.assert_close(result)
    if not torch.equal(operands.run(), result):
        raise AssertionError("a second call gave other bits")
    if operands.case.slices:
        operands.assert_close(operands.run(streams=2))


def _check_route(operands: Operands) -> None:
    # A route that fails only warns, and the result then comes from our own kernels.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", routes.RouteWarning)
        _check_product(operands)
    for warning in caught:
        if warning.category is routes.RouteWarning:
            raise AssertionError(str(warning.message))


def _layer_checks(device: torch.device) -> _Checks:
    """The numbers of tokens reach each kernel for experts."""
    checks: _Checks = {}
    tokens, activations = (1, 9, 150), itertools.cycle(ACTIVATIONS)
    for format, m, x in itertools.product(reference.RULES, tokens, ("bfloat16", "float16")):
        layer = ExpertsCase(format, m, 12, 800, 224, 3, x, next(activations), "row", "row")
        checks[f"experts-{format}-{layer.shape}-{x}"] = partial(_check_experts, layer, device)
    for format in reference.RULES:
        layer = ExpertsCase(format, 300, 12, 800, 544, 3, precision="fp8")
        checks[f"experts-{format}-{layer.shape}-fp8"] = partial(_check_experts, layer, device)
    for format, m in itertools.product(fp8_weights.FORMATS, tokens):
        checks[f"{format}-{m}x139x608"] = partial(_check_fp8_layer, format, m, 139, 608, device)
    return checks


def _check_experts(layer: ExpertsCase, device: torch.device) -> None:
    operands = layer.build(device)
    operands.assert_close(operands.run())


def _check_fp8_layer(format: str, m: int, n: int, k: int, device: torch.device) -> None:
    weight = fp8_weights.draw(format, n, k, str(device))
    x = torch.randn(m, k, dtype=torch.bfloat16, device=device)
    weight.assert_close(_fp8_linear.linear(x, weight.codes, weight.scale, format, None), x)


def _conversion_checks(device: torch.device) -> _Checks:
    checks: _Checks = {}
    for format, (name, dtype) in itertools.product(reference.RULES, FLOAT_KINDS.items()):
        x = Case(format, 133, 1, 352, x=name).build(device).x
        x[0], x[1, 5], x[2, 40] = 0, math.nan, math.inf
        if device.type != "cpu":
            checks[f"quantize-{format}-{name}-search"] = partial(_check_search, x, format)
        for layout in reference.SCALE_LAYOUTS[format]:
            for rule in reference.RULES[format]:
                check = partial(_check_quantize, x, format, layout, rule)
                checks[f"quantize-{format}-{name}-{layout}-{rule}"] = check
            operands = Case(format, 1, 133, 352, w_scale_layout=layout).build(device)
            check = partial(_check_dequantize, operands, dtype)
            checks[f"dequantize-{format}-{name}-{layout}"] = check
    return checks


def _check_quantize(x: torch.Tensor, format: str, layout: str, rule: str) -> None:
    global_scale = reference.nvfp4_global_scale(x) if format == "nvfp4" else None
    actual = torch.ops.fp4.quantize(x, format, global_scale, rule=rule, scale_layout=layout)
    reference.assert_quantized(actual, x, format, global_scale, rule, layout)


def _check_search(x: torch.Tensor, format: str) -> None:
    here, on_cpu = (torch.ops.fp4.quantize(each, format, rule="search") for each in (x, x.cpu()))
    if not all(torch.equal(ours.cpu(), theirs) for ours, theirs in zip(here, on_cpu, strict=True)):
        raise AssertionError("the bytes differ from the CPU's")


def _check_dequantize(operands: Operands, dtype: torch.dtype) -> None:
    format, layout = operands.case.format, operands.case.w_scale_layout
    scale = operands.arguments()["w_scale"]
    actual = torch.ops.fp4.dequantize(
        operands.w, scale, format=format, scale_layout=layout, dtype=dtype
    )
    expected = reference.dequantize(operands.w, operands.w_scale, format).to(dtype)
    if not torch.equal(actual, expected):
        raise AssertionError("the values differ from the reference")
