"""Answer a prompt with a model, and say how fast it ran."""

import argparse
import sys
import time

from torch_fp4._cli import arguments as shared
from torch_fp4._cli import models


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_model_arguments(parser)
    parser.add_argument("prompt", metavar="PROMPT")
    parser.add_argument("--max-new-tokens", type=_count, default=128, metavar="N")
    parser.add_argument(
        "--raw", action="store_true", help="continue the prompt, without the chat template"
    )
    parser.add_argument("--device", type=shared.device, help="default: a GPU if there is one")


@models.refusals_as_usage_errors()
def run(arguments: argparse.Namespace) -> int:
    from torch_fp4.integrations._transformers import loading, text

    # isort: split
    from torch_fp4._checkpoints.folder import Folder

    device = arguments.device or next(iter(shared.usable_gpus()), "cpu")
    folder = Folder.open(arguments.model, arguments.revision)
    tokenizer = text.load_tokenizer(folder, arguments.trust_remote_code)
    prompt = text.encode(tokenizer, arguments.prompt, as_chat=not arguments.raw)
    model = loading.load_model(folder, device=device, trust_remote_code=arguments.trust_remote_code)
    formats = sorted({module.format for module in models.packed_modules(model)})
    size = models.describe_size(models.weight_bytes(model))
    print(f"{size} on {device}, {' and '.join(formats) or 'not quantised'}", file=sys.stderr)

    start = time.perf_counter()
    arrivals = text.print_continuation(model, tokenizer, prompt, arguments.max_new_tokens)
    summary = f"{prompt.shape[1]} tokens in and {len(arrivals)} out"
    summary += f"; the first after {arrivals[0] - start:.2f} s"
    if len(arrivals) > 1:
        summary += f", then {(len(arrivals) - 1) / (arrivals[-1] - arrivals[0]):.1f} tokens/s"
    print(summary, file=sys.stderr)
    return 0
