"""Times a LoRA step on one of transformers' models, with bfloat16 and with FP4 weights.

    python -m benchmarks.lora_step

A step is the forward pass of one sequence, its loss, the backward pass and AdamW, all eager and
with no checkpointing. Every projection has a bfloat16 adapter. Weights are random.
"""

import argparse
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from benchmarks import harness, models

_VARIANTS = ("bf16", "nvfp4", "mxfp4")
_TOKENS, _TINY_TOKENS = 4096, 24
_RANK = 16
# The first steps allocate the optimiser's state, and bring the card to its power limit.
_WARM_STEPS, _TIMED_STEPS = 3, 3


@dataclass(frozen=True)
class Result:
    variant: str
    step_ms: float
    peak_gb: float | None  # torch counts it only on a GPU
    first_loss: float
    last_loss: float

    def __str__(self) -> str:
        peak = f" | peak {self.peak_gb:5.2f} GB" if self.peak_gb else ""
        loss = f"loss {self.first_loss:.3f} to {self.last_loss:.3f}"
        return f"{self.variant:<6} step {self.step_ms:6.1f} ms{peak} | {loss}"


class _Adapted(nn.Module):
    """PEFT's own adapters would be float32, whose cost would hide that of the frozen layer."""

    def __init__(self, frozen: nn.Linear) -> None:
        super().__init__()
        device, dtype = frozen.weight.device, torch.bfloat16
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, _RANK, False, device, dtype)
        self.up = nn.Linear(_RANK, frozen.out_features, False, device, dtype)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.frozen(x) + self.up(self.down(x))
        return result


def measure(variant: str, arguments: argparse.Namespace) -> Iterator[Result]:
    model = models.build(arguments.model, variant, arguments.tiny)
    layers = model.get_decoder().layers
    for name, layer in list(layers.named_modules()):
        if isinstance(layer, nn.Linear):
            layers.set_submodule(name, _Adapted(layer))
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(adapters, lr=1e-4, fused=True)
    tokens = models.random_tokens(model, 1, _TINY_TOKENS if arguments.tiny else _TOKENS)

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
    yield Result(variant, step_ms, peak_gb, losses[0], losses[-1])


def main(argv: Sequence[str] | None = None) -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--variants", nargs="+", choices=_VARIANTS, default=_VARIANTS)
    arguments = parser.parse_args(argv)
    harness.report(arguments, arguments.variants, measure)


if __name__ == "__main__":
    main()
