"""Times `quantize_model(..., calibration="auto")` on a model's shape, and its peak GPU memory.

    python -m benchmarks.calibration_speed --layers 2

The model waits on the host, as it does for `quantize --calibrate`.
"""

import argparse
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

import torch_fp4
from benchmarks import harness, models
from torch_fp4._formats import FORMATS
from torch_fp4._models.calibration import sampling
from torch_fp4._models.selection import select


@dataclass(frozen=True)
class Row:
    step: str
    layers: int
    tokens: int
    seconds: float
    peak_gb: float


def measure(format: str, arguments: argparse.Namespace) -> Iterator[Row]:
    sizes = {"num_hidden_layers": arguments.layers} if arguments.layers else {}
    model = models.build(arguments.model, "bf16", arguments.tiny, **sizes).cpu()
    device = torch.device("cpu") if arguments.tiny else torch.device("cuda", 0)
    chosen = map(model.get_submodule, select(model, FORMATS[format], ()).chosen)
    tokens = sampling.tokens_wanted(chosen)

    def start() -> float:
        if not arguments.tiny:
            torch.cuda.reset_peak_memory_stats()
        return time.perf_counter()

    def row(step: str, since: float) -> Row:
        """Each step ends with a copy to the host, which waits for the device."""
        peak = 0 if arguments.tiny else torch.cuda.max_memory_allocated()
        seconds = round(time.perf_counter() - since, 2)
        return Row(step, model.config.num_hidden_layers, tokens, seconds, round(peak / 1e9, 2))

    since = start()
    text = sampling.calibration_text(model, tokens, 0, device)
    yield row("sampling", since)
    since, batches = start(), sampling.batched(text)
    torch_fp4.quantize_model(model, format, calibration=batches, device=device)
    yield row(f"calibrating {format}", since)


def main(argv: Sequence[str] | None = None) -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--format", choices=list(FORMATS), default="nvfp4")
    parser.add_argument("--layers", type=int, help="build only so many; default: all")
    arguments = parser.parse_args(argv)
    harness.report(arguments, [arguments.format], measure)


if __name__ == "__main__":
    main()
