"""Times a LoRA step on one of transformers' models, with bfloat16 and with FP4 weights.

    python -m benchmarks.lora_step

A step is the forward pass of one sequence, its loss, the backward pass and AdamW, all eager. PEFT
puts a bfloat16 adapter on every projection, those of experts included. Weights are random.
"""

import argparse
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks import harness, models

_VARIANTS = ("bf16", "nvfp4", "mxfp4")
_TINY_TOKENS = 24
# The first steps allocate the optimiser's state, and bring the card to its power limit.
_WARM_STEPS, _TIMED_STEPS = 3, 3


@dataclass(frozen=True)
class Result:
    variant: str
    adapters: str
    step_ms: float
    peak_gb: float | None  # torch counts it only on a GPU
    first_loss: float
    last_loss: float

    def __str__(self) -> str:
        peak = f" | peak {self.peak_gb:5.2f} GB" if self.peak_gb else ""
        loss = f"loss {self.first_loss:.3f} to {self.last_loss:.3f}"
        return f"{self.variant:<6} {self.adapters:<9} step {self.step_ms:6.1f} ms{peak} | {loss}"


def _adapted(base: Any, adapters: str) -> Any:
    model = models.with_lora(base, adapters)
    # PEFT's adapters are float32, whose cost would hide that of the frozen layers.
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.bfloat16()
    return model.train()


def measure(variant: str, arguments: argparse.Namespace) -> Iterator[Result]:
    base = models.build(arguments.model, variant, arguments.tiny)
    if arguments.checkpointing:
        base.gradient_checkpointing_enable()
    tokens = models.random_tokens(base, 1, _TINY_TOKENS if arguments.tiny else arguments.tokens)
    for adapters in arguments.adapters:
        model = _adapted(base, adapters)
        yield Result(variant, adapters, *_time_steps(model, tokens))
        base = model.unload()


def _time_steps(model: Any, tokens: torch.Tensor) -> tuple[float, float | None, float, float]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    if tokens.is_cuda:
        torch.cuda.reset_peak_memory_stats()  # quantising began from the bfloat16 model
    losses, seconds = [], []
    for _ in range(_WARM_STEPS + _TIMED_STEPS):
        start = time.perf_counter()
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # waits for the device
        seconds.append(time.perf_counter() - start)
    peak_gb = torch.cuda.max_memory_allocated() / 1e9 if tokens.is_cuda else None
    step_ms = 1e3 * statistics.median(seconds[_WARM_STEPS:])
    return step_ms, peak_gb, losses[0], losses[-1]


def main(argv: Sequence[str] | None = None) -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--variants", nargs="+", choices=_VARIANTS, default=_VARIANTS)
    parser.add_argument("--adapters", nargs="+", choices=("all", "attention"), default=["all"])
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--checkpointing", action="store_true")
    arguments = parser.parse_args(argv)
    harness.report(arguments, arguments.variants, measure)


if __name__ == "__main__":
    main()
