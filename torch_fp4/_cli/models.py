"""What the commands that take a model share."""

import argparse
import contextlib
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from torch_fp4._cli.arguments import UsageError
from torch_fp4._formats import PRECISIONS
from torch_fp4._models.quantization import Recipe
from torch_fp4.nn import Experts, Linear

if TYPE_CHECKING:
    from torch_fp4._checkpoints.folder import Folder


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model's folder, or its name on the hub")
    add_source_options(parser)


def add_source_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the code that comes with the model"
    )


def add_precision_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--precision",
        choices=PRECISIONS,
        default="exact",
        help="fp8 lets the FP4 layers round to FP8 where that is faster; default: exact",
    )


@contextlib.contextmanager
def refusals_as_usage_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, ImportError) as error:
        raise UsageError(" ".join(str(error).split())) from error


def load_float_model(folder: "Folder", is_trusted: bool, device: torch.device | str = "cpu") -> Any:
    """FP8 weights are expanded: loading does that to each layer that a recipe skips."""
    from torch_fp4.integrations._transformers import config, loading

    request = config.Request(recipe=Recipe.of("nvfp4", None, False, "*", False))
    logger, quiet = logging.getLogger("torch_fp4"), logging.Filter("nothing")
    logger.addFilter(quiet)  # it would list every layer as skipped
    try:
        return loading.load_model(folder, request, device=device, trust_remote_code=is_trusted)
    finally:
        logger.removeFilter(quiet)


def packed_modules(model: torch.nn.Module) -> list[Linear | Experts]:
    return [module for module in model.modules() if isinstance(module, Linear | Experts)]


def weight_bytes(model: torch.nn.Module) -> int:
    """Tied weights count once."""
    return sum(tensor.nbytes for tensor in set(model.state_dict(keep_vars=True).values()))


def describe_size(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
