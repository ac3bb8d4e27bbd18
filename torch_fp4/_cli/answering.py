"""What `generate` and `chat` share: their options, the loading of a model, and the report."""

import argparse
import math
import sys
from typing import TYPE_CHECKING, Any

import torch

from torch_fp4._cli import arguments as shared
from torch_fp4._cli import models
from torch_fp4._whole_models import prepare_for_generation

if TYPE_CHECKING:
    from torch_fp4._checkpoints.folder import Folder
    from torch_fp4.integrations._transformers.text import Speaker

_share = shared.number(float, "a number above 0 and up to 1", lambda value: 0 < value <= 1)
# Dividing the logits by much less would overflow.
_temperature = shared.number(
    float, "0, or a number of at least 1e-5", lambda value: value == 0 or 1e-5 <= value < math.inf
)


def add_arguments(parser: argparse.ArgumentParser, max_new_tokens: int) -> None:
    models.add_model_arguments(parser)
    parser.add_argument("--adapter", help="a PEFT adapter's folder, or its name on the hub")
    parser.add_argument("--device", type=shared.device, help="default: a GPU if there is one")
    models.add_precision_option(parser)
    parser.add_argument("--max-new-tokens", type=shared.count, default=max_new_tokens, metavar="N")
    sampling = parser.add_argument_group("sampling")
    sampling.add_argument("--temperature", type=_temperature, metavar="T", help="0 is greedy")
    sampling.add_argument(
        "--top-k", type=shared.whole, metavar="K", help="keep the K likeliest tokens; 0 keeps all"
    )
    sampling.add_argument(
        "--top-p", type=_share, metavar="P", help="keep the likeliest tokens, up to a total of P"
    )
    sampling.add_argument(
        "--seed", type=shared.whole, metavar="N", help="make the samples repeatable"
    )


def open_model(arguments: argparse.Namespace) -> tuple["Folder", Any]:
    """The folder and its tokenizer, by which a bad prompt is refused before weights are read."""
    from torch_fp4.integrations._transformers import text

    # isort: split
    from torch_fp4._checkpoints.folder import Folder

    folder = Folder.open(arguments.model, revision=arguments.revision)
    return folder, text.load_tokenizer(folder, arguments.trust_remote_code)


def load_speaker(
    arguments: argparse.Namespace, folder: "Folder", tokenizer: Any, defaults: dict[str, Any]
) -> "Speaker":
    """`defaults` are the options of `generate` where no flag asks for sampling."""
    from torch_fp4.integrations._transformers import config, loading, text

    device = torch.device(arguments.device or next(iter(shared.usable_gpus()), "cpu"))
    request, is_trusted = config.Request(precision=arguments.precision), arguments.trust_remote_code
    model = loading.load_model(folder, request, device=device, trust_remote_code=is_trusted)
    formats = sorted({module.format for module in models.packed_modules(model)})
    size = models.describe_size(models.weight_bytes(model))
    print(f"{size} on {device}, {' and '.join(formats) or 'not quantised'}", file=sys.stderr)
    if arguments.adapter is not None:
        model = text.load_adapter(model, arguments.adapter)
    speaker = text.Speaker(model, tokenizer, _sampling_options(arguments) or defaults)
    if device.type != "cpu":  # there it would only say that it does not apply
        prepare_for_generation(model)
    if arguments.seed is None:
        torch.seed()
    else:
        torch.manual_seed(arguments.seed)
    return speaker


def _sampling_options(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.temperature == 0:
        return {"do_sample": False}
    options = {name: getattr(arguments, name) for name in ("temperature", "top_k", "top_p")}
    given = {name: value for name, value in options.items() if value is not None}
    return given and {"do_sample": True, **given}


def report(prompt: list[int], arrivals: list[float]) -> None:
    summary = f"{len(prompt)} tokens in and {len(arrivals)} out"
    summary += f"; the first after {arrivals[0]:.2f} s"
    if len(arrivals) > 1:
        summary += f", then {(len(arrivals) - 1) / (arrivals[-1] - arrivals[0]):.1f} tokens/s"
    print(summary, file=sys.stderr)
