"""Quantise a float or FP8 model, and save it with its tokenizer."""

import argparse
import contextlib
import dataclasses
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from torch_fp4 import _checks
from torch_fp4._cli import arguments as shared
from torch_fp4._cli import models
from torch_fp4._formats import FORMATS, NVFP4
from torch_fp4._models.calibration import sampling
from torch_fp4._models.quantization import Recipe
from torch_fp4._whole_models import quantize_model

if TYPE_CHECKING:
    from torch_fp4._checkpoints.folder import Folder

_LEAST_CALIBRATION_TOKENS = 2048


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_model_arguments(parser)
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    parser.add_argument("--format", choices=list(FORMATS), default=NVFP4.name)
    parser.add_argument("--rule", default="search", help="how block scales are chosen")
    parser.add_argument(
        "--calibrate",
        nargs="?",
        const=True,
        metavar="FILE",
        help="fit each layer to its inputs, on plain text or JSON Lines; "
        "with no FILE, on text that the model samples",
    )
    parser.add_argument(
        "--seed", type=shared.whole, default=0, metavar="N", help="picks the calibration text"
    )
    parser.add_argument(
        "--quantize-x",
        action="store_true",
        help="save a W4A4 model; for NVFP4, --calibrate must record the input scales",
    )
    parser.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="NAME",
        help="modules to leave in float, such as down_proj or 'layers.*.mlp'; may be repeated",
    )
    parser.add_argument(
        "--vision",
        action="store_true",
        help="quantise the vision tower too, and all else outside the language model",
    )
    parser.add_argument(
        "--share-global-scales",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="one NVFP4 global scale for q/k/v and one for gate/up, as vLLM needs",
    )
    parser.add_argument(
        "--device", type=shared.device, help="where to quantise; default: a GPU if there is one"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace a checkpoint in OUT")


@contextlib.contextmanager
def _unwinding_when_terminated() -> Iterator[None]:
    """By default these signals end Python at once, which would leave the unfinished folder."""
    # One that is ignored, as under nohup, stays so.
    usual = (signal.SIGTERM, signal.SIGHUP)
    numbers = [each for each in usual if signal.getsignal(each) == signal.SIG_DFL]

    def handle_with(handler: Any) -> None:
        for each in numbers:
            signal.signal(each, handler)

    def unwind(number: int, _: object) -> NoReturn:
        handle_with(signal.SIG_IGN)  # `timeout` signals twice, which would cut the clean-up short
        sys.exit(128 + number)

    handle_with(unwind)
    try:
        yield
    finally:
        handle_with(signal.SIG_DFL)


@_unwinding_when_terminated()
@models.refusals_as_usage_errors()
def run(arguments: argparse.Namespace) -> int:
    format = FORMATS[arguments.format]
    _checks.check_choice("--rule", arguments.rule, format.rules, f" for {format.name}")
    is_calibrated = arguments.calibrate is not None
    if is_calibrated and arguments.rule != "search":
        raise ValueError(f"--rule must be search with --calibrate, got {arguments.rule}")
    if arguments.quantize_x and format is NVFP4 and not is_calibrated:
        raise ValueError("--quantize-x needs --calibrate for nvfp4, to record the input scales")

    from torch_fp4.integrations._transformers import architecture, config, loading, saving

    # isort: split
    from torch_fp4._checkpoints.checkpoint import Checkpoint, read_convention
    from torch_fp4._checkpoints.folder import Folder
    from torch_fp4._checkpoints.staging import staged

    source = Folder.open(arguments.model, revision=arguments.revision)
    out, is_trusted = os.path.expanduser(arguments.out), arguments.trust_remote_code
    if Path(out).resolve() == source.path.resolve():
        raise ValueError(
            "OUT must not be the model's own folder, whose float weights would be lost"
        )
    if (convention := read_convention(source)) and convention.is_fp4:
        raise ValueError(f"{source.name} is already quantised")

    # A folder that cannot be written is refused here, before the long work.
    with staged(out, overwrite=arguments.overwrite, with_tokenizer=True) as staging:
        if not source.copy_tokenizer(staging, with_code=is_trusted):
            print(f"{source.name} has no tokenizer to copy", file=sys.stderr)
        skip = arguments.skip
        if not arguments.vision and (towers := architecture.towers_of(source, is_trusted)):
            print(f"{', '.join(towers)} stay in float without --vision", file=sys.stderr)
            skip = [*skip, *towers]
        checkpoint = Checkpoint.open(source)
        recipe = Recipe.of(
            format.name, arguments.rule, arguments.quantize_x, skip, arguments.share_global_scales
        )
        device = arguments.device or next(iter(shared.usable_gpus()), None)
        if is_calibrated:
            model = _calibrated(source, recipe, device, arguments)
        else:
            request = config.Request(recipe=recipe, checkpoint=checkpoint, quantizing_device=device)
            model = loading.load_model(source, request, trust_remote_code=is_trusted)
        layers = len(models.packed_modules(model))
        if not layers:
            raise ValueError(f"{source.name} has no layer that can be quantised")
        saving.write_model(model, staging)

    before = sum(path.stat().st_size for path in {each.path for each in checkpoint.tensors})
    after = models.weight_bytes(model)
    method = "calibrated" if is_calibrated else f"by the {arguments.rule} rule"
    print(f"Saved {out}: {layers} layers in {format.name}, {method}")
    print(
        f"Weights: {models.describe_size(before)} before, {models.describe_size(after)} after "
        f"({after / before:.0%})"
    )
    return 0


def _calibrated(
    source: "Folder", recipe: Recipe, device: torch.device | None, arguments: argparse.Namespace
) -> Any:
    """The float model waits on the host. What can be refused is, before its weights are read."""
    from torch_fp4.integrations._transformers import architecture, corpus, text

    is_trusted = arguments.trust_remote_code
    calibration: Any = "auto"
    blank = architecture.blank_model(*architecture.read_architecture(source, is_trusted)[:2])
    if not sampling.is_language_model(blank):
        raise ValueError(
            f"--calibrate needs a causal language model, got a {type(blank).__name__}; "
            "give batches of its arguments to torch_fp4.quantize_model instead"
        )
    wanted = sampling.tokens_wanted(map(blank.get_submodule, recipe.select(blank).chosen))
    if arguments.calibrate is not True:
        sequences = corpus.Corpus.read(arguments.calibrate).sequences(
            text.load_tokenizer(source, is_trusted),
            sampling.calibration_length(blank.config, wanted),
            _LEAST_CALIBRATION_TOKENS,
            max(_LEAST_CALIBRATION_TOKENS, wanted),
            arguments.seed,
        )
        ids = torch.stack([each for each in sequences if len(each) == len(sequences[0])])
        calibration = sampling.batched(ids)
        advice = f"; {wanted} would suit this model better" if ids.numel() < wanted else ""
        print(f"Calibrating on {ids.numel()} tokens{advice}", file=sys.stderr)
    return quantize_model(
        models.load_float_model(source, is_trusted),
        **dataclasses.asdict(recipe),
        calibration=calibration,
        device=device,
        seed=arguments.seed,
        progress=True,
    )
