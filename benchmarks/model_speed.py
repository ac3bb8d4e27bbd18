"""Times batch-1 decoding and prefill of a model of Llama 3 8B's shape, in bfloat16 and in FP4.

    python -m benchmarks.model_speed

Weights are random. The decoder layer goes through torch.compile, and a whole step is one CUDA
graph. The embeddings and the output head are bfloat16 throughout.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

import torch_fp4
from benchmarks.llama import Layer, LayerFunction, Llama, Session, Shape, random_llama

_Row = TypeVar("_Row")
_FUSED = "-fused"
# The fused ones come first, so that a run cut short has the best of each kind.
_VARIANTS = [name + end for end in (_FUSED, "") for name in ("bf16", "nvfp4", "mxfp4")]


@dataclass(frozen=True)
class Workload:
    shape: Shape
    device: str
    prefill_tokens: int
    decode_context: int  # decoding fills the second half of it
    # The card reaches its power limit within the first rounds, which do not count.
    warm_rounds: int
    timed_rounds: int
    prefills_per_round: int


LLAMA_3_8B = Workload(Shape(32, 4096, 14336, 32, 8, 128256), "cuda", 2048, 256, 2, 3, 6)
TINY = Workload(Shape(3, 64, 128, 4, 2, 96), "cpu", 24, 16, 0, 1, 1)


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
    for layer in model.modules():
        if is_fused and isinstance(layer, Layer):
            layer.fuse_in_float()
    return model


def _replayable(step: Callable[[], Tensor], device: str) -> Callable[[], Tensor]:
    step()  # compiles
    if device == "cpu":
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = step()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay


def seconds_per_step(
    step: Callable[[], Tensor], steps: int, rewind: Callable[[], object], workload: Workload
) -> float:
    synchronize = torch.get_device_module(workload.device).synchronize
    rounds = []
    for _ in range(workload.warm_rounds + workload.timed_rounds):
        rewind()
        synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        synchronize()
        rounds.append((time.perf_counter() - start) / steps)
    return statistics.median(rounds[workload.warm_rounds :])


def _distance(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def _time_decoding(
    model: Llama, tokens: Tensor, run_layer: LayerFunction, workload: Workload
) -> tuple[float, float]:
    session, start = Session(model, workload.decode_context), workload.decode_context // 2
    expected = session.prefill(tokens[:, : start + 1], Layer.forward)

    def rewind() -> None:
        session.position.fill_(start)
        session.token.copy_(tokens[:, start, None])

    step = _replayable(lambda: session.decode(run_layer), workload.device)
    rewind()
    error = _distance(step(), expected)
    return seconds_per_step(step, workload.decode_context - start, rewind, workload), error


def _time_prefill(
    model: Llama, tokens: Tensor, run_layer: LayerFunction, workload: Workload
) -> tuple[float, float]:
    session = Session(model, workload.prefill_tokens)
    expected = session.prefill(tokens, Layer.forward)
    step = _replayable(lambda: session.prefill(tokens, run_layer), workload.device)
    error = _distance(step(), expected)
    return seconds_per_step(step, workload.prefills_per_round, lambda: None, workload), error


@torch.no_grad()
def measure(variant: str, workload: Workload) -> Result:
    model = build(variant, workload)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(
        workload.shape.vocabulary, (1, workload.prefill_tokens), generator=generator
    ).to(workload.device)
    torch.compiler.reset()
    # On a CPU the point is to exercise the code, which need not wait for a C++ compiler.
    backend = "inductor" if workload.device == "cuda" else "aot_eager"
    run_layer = torch.compile(Layer.forward, fullgraph=True, dynamic=False, backend=backend)
    decode_seconds, decode_error = _time_decoding(model, tokens, run_layer, workload)
    prefill_seconds, prefill_error = _time_prefill(model, tokens, run_layer, workload)
    size = sum(tensor.nbytes for tensor in model.state_dict().values())
    return Result(
        variant, size / 1e9, 1 / decode_seconds, 1e3 * prefill_seconds, decode_error, prefill_error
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


def parse_arguments(
    argv: Sequence[str] | None, description: str | None, variants: Sequence[str]
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("--variants", nargs="+", choices=variants, default=variants)
    parser.add_argument("--json", type=Path, help="write the results, again after every row")
    parser.add_argument("--tiny", action="store_true", help="run a toy model on the CPU")
    arguments = parser.parse_args(argv)
    if not arguments.tiny and not torch.cuda.is_available():
        parser.error("this needs a GPU; --tiny runs without one")
    return arguments


def report(
    arguments: argparse.Namespace,
    note: str,
    measure: Callable[[str, Workload], _Row],
    describe: Callable[[_Row, Sequence[_Row]], str],
) -> None:
    """Measures each variant, and prints its row as soon as it is known."""
    workload = TINY if arguments.tiny else LLAMA_3_8B
    device = "cpu" if arguments.tiny else torch.cuda.get_device_name()
    print(f"{device}, torch {torch.__version__}; {note}", flush=True)
    results, start = [], time.perf_counter()
    for variant in arguments.variants:
        results.append(measure(variant, workload))
        print(f"{describe(results[-1], results)} | {time.perf_counter() - start:.0f} s", flush=True)
        if arguments.json:
            rows = [vars(result) for result in results]
            content = {"device": device, "torch": torch.__version__, "results": rows}
            arguments.json.write_text(json.dumps(content, indent=2))


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv, __doc__, _VARIANTS)
    report(arguments, "speed-ups are over bf16 fused alike", measure, _describe)


if __name__ == "__main__":
    main()
