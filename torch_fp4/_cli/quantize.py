"""Quantise a float model, and save it with its tokenizer."""

import argparse
import os
import sys
from pathlib import Path

from torch_fp4 import _checks
from torch_fp4._cli import models
from torch_fp4._conversion import quantize_model
from torch_fp4._formats import FORMATS, NVFP4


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
        "--share-global-scales",
        action="store_true",
        help="one NVFP4 global scale for q/k/v and one for gate/up, as vLLM expects",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace a checkpoint in OUT")


@models.refusals_as_usage_errors()
def run(arguments: argparse.Namespace) -> int:
    format = FORMATS[arguments.format]
    _checks.check_choice("--rule", arguments.rule, format.rules, f" for {format.name}")

    from torch_fp4.integrations._transformers import loading, saving

    # isort: split
    from torch_fp4._checkpoints.folder import Folder
    from torch_fp4._checkpoints.staging import staged

    source, out = (
        Folder.open(arguments.model, arguments.revision),
        os.path.expanduser(arguments.out),
    )
    if Path(out).resolve() == source.path.resolve():
        raise ValueError(
            "OUT must not be the model's own folder, whose float weights would be lost"
        )
    if loading.is_quantized(source):
        raise ValueError(f"{source.name} is already quantised")

    # A folder that cannot be written is refused here, before the long work.
    with staged(out, overwrite=arguments.overwrite) as staging:
        if not source.copy_tokenizer(staging, with_code=arguments.trust_remote_code):
            print(f"{source.name} has no tokenizer to copy", file=sys.stderr)
        model = loading.load_model(source, trust_remote_code=arguments.trust_remote_code)
        before = models.weight_bytes(model)
        quantize_model(
            model,
            format.name,
            rule=arguments.rule,
            skip=arguments.skip,
            share_global_scales=arguments.share_global_scales,
            progress=True,
        )
        layers = len(models.packed_modules(model))
        if not layers:
            raise ValueError(f"{source.name} has no layer that can be quantised")
        saving.write_model(model, staging)

    after = models.weight_bytes(model)
    print(f"Saved {out}: {layers} layers in {format.name}, by the {arguments.rule} rule")
    print(
        f"Weights: {models.describe_size(before)} before, {models.describe_size(after)} after "
        f"({after / before:.0%})"
    )
    return 0
