"""Times vLLM's engine with our layers, Humming's, Marlin's and bf16, on the same random weights.

python -m benchmarks.vllm_speed --model llama-3-8b
"""

import argparse
import dataclasses
import importlib.metadata
import json
import multiprocessing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import vllm_engine
from benchmarks.vllm_backends import FP4_BACKENDS, median_error
from benchmarks.vllm_engine import Job

BACKENDS = ("bf16", *FP4_BACKENDS)
# Wrong layers give about 1. Rounding gives a few percent through a dense model's depth. In a random
# mixture it also turns the routers' choices, and any two back ends differ by about 0.3.
_MAX_ERROR = {"llama-3-8b": 0.15, "qwen3-30b-a3b": 0.5}


@dataclasses.dataclass
class Row:
    backend: str
    tokens_per_second: list[float]  # for each of the batches
    prefill_ms: float
    start_seconds: float  # from the import of vLLM until it has answered each kind of request
    peak_gb: float  # once loaded, with the cache
    errors: list[float] | None = None  # of the logits against bf16's: each batch, and the prefill

    def __str__(self) -> str:
        rates = "".join(f"{rate:8.0f}" for rate in self.tokens_per_second)
        error = f"{max(self.errors):8.1%}" if self.errors else ""
        others = f"{self.prefill_ms:12.1f}{self.start_seconds:10.0f}{self.peak_gb:9.2f}{error}"
        return f"{self.backend:<10}{rates}{others}"


HEADER = f"{'tokens/s':<10}{''.join(f'{n:8}' for n in vllm_engine.BATCHES)}"
HEADER += " prefill, ms  start, s peak, GB   error"


class Process:
    """An engine, which begins to start at once."""

    def __init__(self, job: Job) -> None:
        context = multiprocessing.get_context("spawn")
        self.job, (self.pipe, theirs) = job, context.Pipe()
        self._process = context.Process(target=vllm_engine.serve, args=(job, theirs))
        self._process.start()
        theirs.close()  # so that its end is noticed

    def wait_until_started(self) -> None:
        self._start_seconds, logits = self.pipe.recv()
        self.logits = [torch.from_numpy(each) for each in logits]

    def measure(self) -> Row:
        self.pipe.send("your turn")
        rates, prefill_ms, peak_gb = self.pipe.recv()
        return Row(self.job.backend, rates, prefill_ms, self._start_seconds, peak_gb)

    def end(self) -> None:
        self._process.kill()
        self._process.join()


def errors_of(logits: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> list[float]:
    return [median_error(*pair) for pair in zip(logits, expected, strict=True)]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", choices=_MAX_ERROR, default="llama-3-8b")
    parser.add_argument("--layers", type=int, help="in place of the model's own number")
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--attention-backend", help="vLLM's name for one, such as TRITON_ATTN")
    parser.add_argument(
        "--side-by-side", action="store_true", help="start all engines at once, and time in turn"
    )
    parser.add_argument(
        "--fewer-humming-kernels",
        action="store_true",
        help="let Humming compile only the kernels that it picks for the timed sizes",
    )
    parser.add_argument("--json", type=Path, help="write the results, again after every row")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    if not torch.cuda.is_available():
        raise SystemExit("this needs a GPU")
    options = (arguments.layers, arguments.attention_backend, arguments.fewer_humming_kernels)
    # bf16 comes first, as the others are checked against it.
    jobs = [Job(arguments.model, name, *options) for name in BACKENDS if name in arguments.backends]
    setting: dict[str, Any] = {"model": arguments.model, "device": torch.cuda.get_device_name()}
    setting |= {"layers": arguments.layers, "vllm": importlib.metadata.version("vllm")}
    rows, expected = [], None
    for group in [jobs] if arguments.side_by_side else [[job] for job in jobs]:
        processes = [Process(job) for job in group]
        try:
            for process in processes:
                process.wait_until_started()
            for process in processes:
                rows.append(row := process.measure())
                if row.backend == "bf16":
                    expected = process.logits
                elif expected:
                    row.errors = errors_of(process.logits, expected)
                if arguments.json:
                    results = [dataclasses.asdict(each) for each in rows]
                    arguments.json.write_text(json.dumps(setting | {"results": results}, indent=2))
        except EOFError:
            raise SystemExit(f"the engine with {process.job.backend} failed") from None
        finally:
            for process in processes:
                process.end()
    print(setting, HEADER, *rows, sep="\n")
    limit = _MAX_ERROR[arguments.model]
    if wrong := [row.backend for row in rows if not all(x < limit for x in row.errors or ())]:
        raise SystemExit(f"these engines' logits are not bf16's: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
