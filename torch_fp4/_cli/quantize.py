"""Quantise a float or FP8 model, and save it with its tokenizer."""

import argparse
import os
import sys
from pathlib import Path

from torch_fp4 import _checks
from torch_fp4._cli import arguments as shared
from torch_fp4._cli import models
from torch_fp4._formats import FORMATS, NVFP4
from torch_fp4._models.quantization import Recipe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_model_arguments(parser)
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    parser.add_argument("--format", choices=list(FORMATS), default=NVFP4.name)
    parser.add_argument("--rule", default="search", help="how block scales are chosen")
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


@models.refusals_as_usage_errors()
def run(arguments: argparse.Namespace) -> int:
    format = FORMATS[arguments.format]
    _checks.check_choice("--rule", arguments.rule, format.rules, f" for {format.name}")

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
        request = config.Request(
            recipe=Recipe.of(
                format.name, arguments.rule, False, skip, arguments.share_global_scales
            ),
            checkpoint=checkpoint,
            quantizing_device=arguments.device or next(iter(shared.usable_gpus()), None),
        )
        model = loading.load_model(source, request, trust_remote_code=is_trusted)
        layers = len(models.packed_modules(model))
        if not layers:
            raise ValueError(f"{source.name} has no layer that can be quantised")
        saving.write_model(model, staging)

    before = sum(path.stat().st_size for path in {each.path for each in checkpoint.tensors})
    after = models.weight_bytes(model)
    print(f"Saved {out}: {layers} layers in {format.name}, by the {arguments.rule} rule")
    print(
        f"Weights: {models.describe_size(before)} before, {models.describe_size(after)} after "
        f"({after / before:.0%})"
    )
    return 0
