"""Say what was built, which devices it can use, and which kernel a shape gets."""

import argparse
import contextlib
import importlib.metadata
import platform
import re
from pathlib import Path

import torch

import torch_fp4
from torch_fp4 import _native
from torch_fp4._bench.plans import describe_plan
from torch_fp4._cli import arguments as shared
from torch_fp4._dispatch import routes
from torch_fp4._native import cpu, planner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--card",
        choices=list(planner.CARDS),
        help="plan for this GPU, which need not be present; default: this machine's",
    )
    shared.add_product_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    cases = shared.requested_products(arguments)
    gpus = shared.usable_gpus()
    facts = versions() | {"build": str(_native.build_info())}
    facts |= {str(device): describe_device(device) for device in (torch.device("cpu"), *gpus)}
    if not gpus:
        facts["cuda"] = _why_no_gpu()
    for name, fact in facts.items():
        print(f"{name:<16} {fact}")

    card = (
        planner.CARDS[arguments.card]
        if arguments.card
        else planner.current_card()
        if gpus
        else None
    )
    print(f"\nKernels on {arguments.card or (gpus[0] if gpus else 'cpu')}:")
    for case in cases:
        print(f"  {case}: {describe_plan(case, card) if card else cpu.isa()}")
    if not cases:
        for kernel in planner.kernels(card) if card else cpu.isas():
            print(f"  {kernel}")
        for route in routes.names(card.hardware_capability) if card else ():
            print(f"  {route} route")
    return 0


def versions() -> dict[str, str]:
    found = {
        "torch_fp4": torch_fp4.__version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }
    for package in ("humming-kernels", "amd-aiter"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def describe_device(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{_cpu_name()}, {cpu.isa()}, {torch.get_num_threads()} threads"
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return f"{card.name}, {card.gcnArchName}, {card.multi_processor_count} CUs"
    return f"{card.name}, sm_{card.major}{card.minor}, {card.multi_processor_count} SMs"


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return match[1].strip()
    return platform.machine()


def _why_no_gpu() -> str:
    if torch.version.cuda is None and torch.version.hip is None:
        return "none: this torch has no CUDA or ROCm support"
    if not torch.cuda.is_available():
        return "none: torch finds no GPU"
    if torch.version.hip:
        return "none: torch_fp4 was built without ROCm; set ROCM_PATH and install it again"
    return "none: torch_fp4 was built without CUDA; put nvcc on the PATH and install it again"
