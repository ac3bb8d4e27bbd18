"""Times `model.generate` on one of transformers' models, in FP4 and in bfloat16.

    python -m benchmarks.model_speed

A variant is a format and a way to call the model: after `prepare_for_generation`, `compiled` by
transformers with a static cache, or `plain`. docs/generation.md has the method.

This times only the prefill, as the wait for the first token, with and without FP8:

    python -m benchmarks.model_speed --prompts 1x2048 --new-tokens 1 --precision exact fp8 \\
        --variants nvfp4-prepared mxfp4-prepared bf16-prepared
"""

import argparse
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.generation.streamers import BaseStreamer

import torch_fp4
from benchmarks import harness, models
from torch_fp4._formats import PRECISIONS

_VARIANTS = [
    f"{format}-{way}"
    for format in ("nvfp4", "mxfp4", "bf16")
    for way in ("prepared", "compiled", "plain")
]
_USUAL_VARIANTS = ["nvfp4-prepared", "mxfp4-prepared", "bf16-prepared", "bf16-compiled"]


@dataclass(frozen=True)
class Result:
    variant: str
    precision: str
    batch: int
    prompt: int
    weights_gb: float
    tokens_per_second: float | None  # of all sequences, from the first new token to the last
    first_token_ms: float
    call_seconds: float
    first_call_seconds: float  # with what it compiles, and for the first row the preparing

    def __str__(self) -> str:
        rate = f" | {self.tokens_per_second:6.1f} tokens/s" if self.tokens_per_second else ""
        return (
            f"{self.variant:<15} {self.precision:<5} {self.weights_gb:5.2f} GB"
            f" | {self.batch:2} x {self.prompt:4}{rate} | first token {self.first_token_ms:5.1f} ms"
            f" | call {self.call_seconds:.3f} s, at first {self.first_call_seconds:.1f} s"
        )


class _Clock(BaseStreamer):
    def __init__(self) -> None:
        self.start = time.perf_counter()
        self.arrivals: list[float] = []  # of the prompt, and then of each step's tokens

    def put(self, value: Tensor) -> None:
        self.arrivals.append(time.perf_counter() - self.start)

    def end(self) -> None:
        pass


def time_call(model: Any, prompt: Tensor, options: dict[str, Any]) -> tuple[float, float, float]:
    """Seconds to the first new token, from it to the last, and for the whole call."""
    clock = _Clock()
    model.generate(prompt, attention_mask=prompt > 0, streamer=clock, **options).cpu()
    whole, (_, *arrivals) = time.perf_counter() - clock.start, clock.arrivals
    return arrivals[0], arrivals[-1] - arrivals[0], whole


def measure(variant: str, arguments: argparse.Namespace) -> Iterator[Result]:
    format, way = variant.split("-")
    model = models.build(arguments.model, format, arguments.tiny)
    size = sum(tensor.nbytes for tensor in set(model.state_dict(keep_vars=True).values())) / 1e9
    if arguments.lora:
        model = models.with_lora(model, "all").eval()
    options = {"max_new_tokens": arguments.new_tokens, "do_sample": arguments.sample}
    start = time.perf_counter()
    if way == "prepared":
        torch_fp4.prepare_for_generation(model)
    elif way == "compiled":
        torch_fp4.fuse_projections(model)
        options["cache_implementation"] = "static"

    for precision in models.under_each(arguments.precision, model):
        for batch, length in arguments.prompts:
            prompt = models.random_tokens(model, batch, length)
            if way == "compiled":
                _forget_earlier_shapes(model)
            time_call(model, prompt, options)
            at_first = time.perf_counter() - start
            calls = [time_call(model, prompt, options) for _ in range(arguments.calls)]
            first, later, whole = map(statistics.median, zip(*calls, strict=True))
            rate = batch * (arguments.new_tokens - 1) / later if later else None
            yield Result(
                variant, precision, batch, length, size, rate, 1e3 * first, whole, at_first
            )
            start = time.perf_counter()


def _forget_earlier_shapes(model: Any) -> None:
    """They would leave a cache that is longer than needed, and code for any length: both slower."""
    vars(model).pop("_previous_max_cache_length", None)
    torch.compiler.reset()


def _prompts(text: str) -> tuple[int, int]:
    batch, length = text.split("x")
    return int(batch), int(length)


def main(argv: Sequence[str] | None = None) -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--variants", nargs="+", choices=_VARIANTS, default=_USUAL_VARIANTS)
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=["exact"])
    usual_prompts = [(1, 128), (16, 128), (1, 4096)]
    parser.add_argument(
        "--prompts", nargs="+", type=_prompts, default=usual_prompts, metavar="BATCHxLENGTH"
    )
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--calls", type=int, default=3, help="how many count, after the first")
    parser.add_argument("--sample", action="store_true", help="from the 50 likeliest tokens")
    parser.add_argument("--lora", action="store_true", help="an adapter on every projection")
    arguments = parser.parse_args(argv)
    harness.report(arguments, arguments.variants, measure)


if __name__ == "__main__":
    main()
