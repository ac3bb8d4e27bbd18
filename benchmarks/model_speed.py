"""Times batch-1 decoding and prefill of a model of Llama 3 8B's shape, in bfloat16 and in FP4.

    python -m benchmarks.model_speed

Weights are random. The decoder layer goes through torch.compile, and a whole step is one CUDA
graph. The embeddings and the output head are bfloat16 throughout.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

import torch_fp4
from benchmarks import harness
from benchmarks.harness import Workload
from benchmarks.models.llama import Llama, Shape, fuse_in_float, random_llama

_FUSED = "-fused"
# The fused ones come first, so that a run cut short has the best of each kind.
_VARIANTS = [name + end for end in (_FUSED, "") for name in ("bf16", "nvfp4", "mxfp4")]

LLAMA_3_8B = Workload(Shape(32, 4096, 14336, 32, 8, 128, 128256), "cuda", 256, 2, 3, 2048, 6)
TINY = Workload(Shape(3, 64, 128, 4, 2, 16, 96), "cpu", 16, 0, 1, 24, 1)


@dataclass(frozen=True)
class Result:
    variant: str
    weights_gb: float
    decode_tokens_per_second: float
    prefill_ms: float
    # Of the timed step's logits from those of an eager prefill of the same tokens.
    decode_error: float
    prefill_error: float


def build(variant: str, workload: Workload) -> Llama:
    model = random_llama(workload.shape, torch.device(workload.device))
    format, is_fused = variant.removesuffix(_FUSED), variant.endswith(_FUSED)
    if format != "bf16":
        torch_fp4.quantize_model(model.layers, format)
        return torch_fp4.fuse_projections(model) if is_fused else model
    return fuse_in_float(model) if is_fused else model


@torch.no_grad()
def measure(variant: str, workload: Workload) -> Result:
    model, run_layer = build(variant, workload), harness.compiled_layer(workload)
    decode_seconds, decode_error = harness.time_decoding(model, run_layer, workload)
    prefill_seconds, prefill_error = harness.time_prefill(model, run_layer, workload)
    size = harness.weights_gb(model)
    return Result(
        variant, size, 1 / decode_seconds, 1e3 * prefill_seconds, decode_error, prefill_error
    )


def _describe(result: Result, results: Sequence[Result]) -> str:
    rival_name = "bf16" + (_FUSED if result.variant.endswith(_FUSED) else "")
    decode_ratio = prefill_ratio = ""
    if rival := next((each for each in results if each.variant == rival_name), None):
        decode_ratio = f"{result.decode_tokens_per_second / rival.decode_tokens_per_second:.2f}x"
        prefill_ratio = f"{rival.prefill_ms / result.prefill_ms:.2f}x"
    return (
        f"{result.variant:<12} {result.weights_gb:5.2f} GB"
        f" | decode {result.decode_tokens_per_second:6.1f} tokens/s {decode_ratio:>5}"
        f" | prefill {result.prefill_ms:6.2f} ms {prefill_ratio:>5}"
        f" | off eager by {result.decode_error:.3f}, {result.prefill_error:.3f}"
    )


def main(argv: Sequence[str] | None = None) -> None:
    arguments = harness.parse_arguments(argv, __doc__, _VARIANTS)
    workload = TINY if arguments.tiny else LLAMA_3_8B
    harness.report(arguments, workload, "speed-ups are over bf16 fused alike", measure, _describe)


if __name__ == "__main__":
    main()
