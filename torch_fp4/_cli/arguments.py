"""Arguments that several commands take: numbers, the user's products, and a device."""

import argparse
import re
from collections.abc import Callable
from typing import Any

import torch

from torch_fp4 import _native
from torch_fp4._formats import PRECISIONS
from torch_fp4._testing import reference
from torch_fp4._testing.cases import FLOAT_KINDS, X_KINDS, Case


class UsageError(Exception):
    """The arguments ask for something impossible. The message is one line."""


def number(kind: type, wanted: str, is_valid: Callable[[Any], bool]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if is_valid(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {wanted}, got {text!r}")

    return parse


count = number(int, "a positive whole number", lambda value: value > 0)
whole = number(int, "a whole number from 0 to 2^63", lambda value: 0 <= value <= 2**63)


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9][0-9]{0,8}(x[1-9][0-9]{0,8}){2,3}", text):
        raise argparse.ArgumentTypeError(
            f"expected MxNxK or MxNxKxL with positive sizes, such as 1x4096x4096, got {text!r}"
        )
    return tuple(int(size) for size in text.split("x"))


def add_product_arguments(parser: argparse.ArgumentParser) -> None:
    products = parser.add_argument_group("your own products")
    products.add_argument(
        "--shape",
        type=_shape,
        nargs="+",
        action="extend",
        default=[],
        metavar="MxNxK[xL]",
        help="M rows of x times an N by K weight, in L slices",
    )
    products.add_argument("--format", choices=list(reference.BLOCK_SIZE), help="default: both")
    products.add_argument("--x", choices=X_KINDS, help="the kind of x; default: bfloat16")
    products.add_argument("--quantize-x", action="store_true", help="quantise x inside the call")
    products.add_argument(
        "--scale-layout", choices=reference.SCALE_LAYOUTS["mxfp4"], help="default: row"
    )
    products.add_argument(
        "--precision", choices=PRECISIONS, help="fp8 permits rounding; default: exact"
    )


def requested_products(arguments: argparse.Namespace) -> list[Case]:
    """One case for each `--shape` in each requested format."""
    options = (arguments.format, arguments.x, arguments.quantize_x, arguments.scale_layout)
    if (any(options) or arguments.precision) and not arguments.shape:
        raise UsageError(
            "--format, --x, --quantize-x, --scale-layout and --precision need a --shape"
        )
    x, layout = arguments.x or "bfloat16", arguments.scale_layout or "row"
    if arguments.quantize_x and x not in FLOAT_KINDS:
        raise UsageError(f"--quantize-x needs a float x, got --x {x}")

    cases = []
    for format in [arguments.format] if arguments.format else reference.BLOCK_SIZE:
        if layout not in reference.SCALE_LAYOUTS[format]:
            raise UsageError(f"--scale-layout {layout} needs --format mxfp4")
        block_size = reference.BLOCK_SIZE[format]
        for m, n, k, *batch in arguments.shape:
            if k % block_size:
                raise UsageError(f"K must be a multiple of {block_size} for {format}, got {k}")
            cases.append(
                Case(
                    format,
                    m,
                    n,
                    k,
                    slices=batch[0] if batch else None,
                    x=x,
                    quantize_x=arguments.quantize_x,
                    w_scale_layout=layout,
                    x_scale_layout=layout if x == "packed" else "row",
                    precision=arguments.precision or "exact",
                )
            )
    return cases


def usable_gpus() -> list[torch.device]:
    """The GPUs that both torch and this build can use."""
    build = _native.build_info()
    suits_torch = build.architectures and build.is_hip == bool(torch.version.hip)
    found = torch.cuda.device_count() if suits_torch else 0
    return [torch.device("cuda", index) for index in range(found)]


def device(text: str) -> torch.device:
    """The type of a `--device` argument."""
    devices = {str(device): device for device in (torch.device("cpu"), *usable_gpus())}
    if (found := devices.get("cuda:0" if text == "cuda" else text)) is None:
        raise argparse.ArgumentTypeError(
            f"this machine and build have {', '.join(devices)}, got {text!r}"
        )
    return found
