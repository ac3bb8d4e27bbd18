"""Times batch-1 decoding of a model of gpt-oss-20b's shape, with MXFP4 and with bfloat16 experts.

    python -m benchmarks.moe_speed

Weights are random, and all but the experts are bfloat16. The decoder layer goes through
torch.compile, and a whole step is one CUDA graph. No variant waits for the device or reads an
expert that was not chosen.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from benchmarks import harness
from benchmarks.harness import Workload
from benchmarks.models.gpt_oss import EXPERTS, Shape, random_gpt_oss
from benchmarks.models.llama import Llama

GPT_OSS_20B = Workload(Shape(24, 2880, 2880, 64, 8, 64, 201088, 32, 4), "cuda", 256, 2, 3)
TINY = Workload(Shape(3, 64, 96, 4, 2, 32, 96, 6, 2), "cpu", 16, 0, 1)


@dataclass(frozen=True)
class Result:
    variant: str
    weights_gb: float
    peak_gb: float | None  # building included
    tokens_per_second: float
    gb_per_token: float  # of weights read
    # Of the timed step's logits from those of an eager prefill. Rounding can change the routing.
    error: float


def _bytes_per_token(model: Llama, shape: Shape) -> float:
    return sum(
        tensor.nbytes * (shape.top_k / shape.experts if ".experts." in name else 1)
        for name, tensor in model.state_dict().items()
        if not name.startswith("embed_tokens")
    )


@torch.no_grad()
def measure(variant: str, workload: Workload) -> Result:
    assert isinstance(workload.shape, Shape)
    model = random_gpt_oss(workload.shape, variant, torch.device(workload.device))
    seconds, error = harness.time_decoding(model, harness.compiled_layer(workload), workload)
    read_gb = _bytes_per_token(model, workload.shape) / 1e9
    peak_gb = harness.peak_gb(workload)
    return Result(variant, harness.weights_gb(model), peak_gb, 1 / seconds, read_gb, error)


def _describe(result: Result, results: Sequence[Result]) -> str:
    speed = result.tokens_per_second
    row = f"{result.variant:<12} {result.weights_gb:5.2f} GB"
    if result.peak_gb:
        row += f", peak {result.peak_gb:5.2f}"
    row += f" | {speed:6.1f} tokens/s, reading {speed * result.gb_per_token:4.0f} GB/s"
    for packed in (each for each in results if each.variant == "mxfp4" and each is not result):
        row += f" | mxfp4 is {packed.tokens_per_second / speed:.2f}x"
    return f"{row} | off eager by {result.error:.3f}"


def main(argv: Sequence[str] | None = None) -> None:
    arguments = harness.parse_arguments(argv, __doc__, list(EXPERTS))
    workload = TINY if arguments.tiny else GPT_OSS_20B
    harness.report(arguments, workload, "compare with the faster bf16", measure, _describe)


if __name__ == "__main__":
    main()
