"""What the model benchmarks share: the command line, the timing of a step, and the report."""

import argparse
import gc
import json
import statistics
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from benchmarks.models.llama import Layer, LayerFunction, Llama, Session, Shape

_Row = TypeVar("_Row")


@dataclass(frozen=True)
class Workload:
    shape: Shape
    device: str
    decode_context: int  # decoding fills the second half of it
    # The card reaches its power limit within the first rounds, which do not count.
    warm_rounds: int
    timed_rounds: int
    prefill_tokens: int = 0
    prefills_per_round: int = 0


def random_tokens(count: int, workload: Workload) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(workload.shape.vocabulary, (1, count), generator=generator)
    return tokens.to(workload.device)


def weights_gb(model: Llama) -> float:
    return sum(tensor.nbytes for tensor in model.state_dict().values()) / 1e9


def peak_gb(workload: Workload) -> float | None:
    """Since the variant began. torch counts it only on a GPU."""
    return torch.cuda.max_memory_allocated() / 1e9 if workload.device == "cuda" else None


def compiled_layer(workload: Workload) -> LayerFunction:
    # On a CPU the point is to exercise the code, which need not wait for a C++ compiler.
    backend = "inductor" if workload.device == "cuda" else "aot_eager"
    return torch.compile(Layer.forward, fullgraph=True, dynamic=False, backend=backend)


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


def time_decoding(
    model: Llama, run_layer: LayerFunction, workload: Workload
) -> tuple[float, float]:
    """Seconds for a step, and how far its logits are from those of an eager prefill."""
    session, start = Session(model, workload.decode_context), workload.decode_context // 2
    tokens = random_tokens(start + 1, workload)
    expected = session.prefill(tokens, Layer.forward)

    def rewind() -> None:
        session.position.fill_(start)
        session.token.copy_(tokens[:, start, None])

    step = _replayable(lambda: session.decode(run_layer), workload.device)
    rewind()
    error = _distance(step(), expected)
    return seconds_per_step(step, workload.decode_context - start, rewind, workload), error


def time_prefill(model: Llama, run_layer: LayerFunction, workload: Workload) -> tuple[float, float]:
    tokens = random_tokens(workload.prefill_tokens, workload)
    session = Session(model, workload.prefill_tokens)
    expected = session.prefill(tokens, Layer.forward)
    step = _replayable(lambda: session.prefill(tokens, run_layer), workload.device)
    error = _distance(step(), expected)
    return seconds_per_step(step, workload.prefills_per_round, lambda: None, workload), error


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
    workload: Workload,
    note: str,
    measure: Callable[[str, Workload], _Row],
    describe: Callable[[_Row, Sequence[_Row]], str],
) -> None:
    """Measures each variant, and prints its row as soon as it is known. One may fail alone."""
    device = "cpu" if arguments.tiny else torch.cuda.get_device_name()
    print(f"{device}, torch {torch.__version__}; {note}", flush=True)
    results, failed, start = [], [], time.perf_counter()
    for variant in arguments.variants:
        _forget_the_last_variant(workload)
        try:
            results.append(measure(variant, workload))
        except Exception:
            traceback.print_exc()
            failed.append(variant)
            continue
        print(f"{describe(results[-1], results)} | {time.perf_counter() - start:.0f} s", flush=True)
        if arguments.json:
            rows = [vars(result) for result in results]
            content = {"device": device, "torch": torch.__version__, "results": rows}
            arguments.json.write_text(json.dumps(content, indent=2))
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")


def _forget_the_last_variant(workload: Workload) -> None:
    torch.compiler.reset()
    if workload.device == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
