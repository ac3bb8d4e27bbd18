"""Times vLLM's layer of routed experts with our kernels, Humming's and Marlin's.

    python -m benchmarks.vllm_experts

A call takes x and the router's choices, and returns the layer's result. Every back end has the
same weights and the same uniform routings, which a CUDA graph replays in rotation.
"""

import argparse
import contextlib
import functools
import importlib.metadata
import itertools
import math
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import vllm_backends
from benchmarks.vllm_backends import FP4_BACKENDS, Matrix
from torch_fp4._bench.report import OURS, Report, Result
from torch_fp4._bench.table import Table
from torch_fp4._bench.timing import Trial, gpu_us
from torch_fp4._cli import info

TOKENS = (1, 16, 128, 4096)
_ROUTINGS = 32
# Copies of a layer fill this, so that not even the scales stay in L2.
_ROTATION_BYTES = 2**30
# The rivals round more often than we do. This catches a wrong call, and does not judge accuracy.
_MAX_ERROR = 0.03

Inputs = tuple[Tensor, Tensor, Tensor]  # x, and the router's weights and indices


@dataclass(frozen=True)
class Shape:
    experts: int
    hidden: int
    width: int
    top_k: int
    is_gpt_oss: bool = False  # MXFP4, with biases and its own gate; otherwise NVFP4

    def matrices(self, expert: int) -> list[Matrix]:
        if not self.is_gpt_oss:
            return vllm_backends.projections(f"{expert}.", self.hidden, self.width)
        gate_up = Matrix(f"{expert}.w13", 2 * self.width, self.hidden, "mxfp4")
        return [gate_up, Matrix(f"{expert}.w2", self.hidden, self.width, "mxfp4")]

    @property
    def copies(self) -> int:
        return math.ceil(_ROTATION_BYTES / (self.experts * 3 * self.hidden * self.width * 9 / 16))


SHAPES = {
    "qwen3-30b-a3b": Shape(128, 2048, 768, 8),
    "gpt-oss-120b": Shape(128, 2880, 2880, 4, is_gpt_oss=True),
    "deepseek-v3-tp8": Shape(256, 7168, 256, 8),
}


def bias_of(matrix: Matrix, device: torch.device) -> Tensor:
    generator = vllm_backends.generator_for(f"{matrix.name}.bias", device)
    return torch.randn(matrix.n, generator=generator, device=device, dtype=torch.bfloat16)


def draw_inputs(shape: Shape, tokens: int, device: torch.device) -> list[Inputs]:
    options: dict[str, Any] = {"device": device, "dtype": torch.float32}
    options["generator"] = vllm_backends.generator_for("x", device)
    x = torch.randn(tokens, shape.hidden, **options).bfloat16()
    scores = torch.randn(_ROUTINGS, tokens, shape.experts, **options).topk(shape.top_k)
    return [(x, each.softmax(-1), index.int()) for each, index in zip(*scores, strict=True)]


def exact_result(shape: Shape, x: Tensor, weights: Tensor, index: Tensor) -> Tensor:
    total = torch.zeros_like(x, dtype=torch.float64)
    for expert in index.unique().tolist():
        rows, ranks = torch.where(index == expert)
        *first, down = shape.matrices(expert)
        both = torch.cat([x[rows].double() @ each.values(x.device).T for each in first], -1)
        if shape.is_gpt_oss:
            both += bias_of(first[0], x.device)
            gate, up = both[:, 0::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
            gated, bias = (up + 1) * gate * torch.sigmoid(1.702 * gate), bias_of(down, x.device)
        else:
            gated, bias = F.silu(both[:, : shape.width]) * both[:, shape.width :], x.new_zeros(())
        total[rows] += weights[rows, ranks, None] * (gated @ down.values(x.device).T + bias)
    return total


def build_layer(shape: Shape, name: str, device: torch.device) -> Any:
    """As a model builds and loads it, under the current config of vLLM's."""
    from vllm.model_executor.layers.fused_moe import layer as factories
    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.utils.torch_utils import set_default_torch_dtype

    make = getattr(factories, "FusedMoEFactory", None) or factories.FusedMoE
    options: dict[str, Any] = (
        {"has_bias": True, "activation": "swigluoai"} if shape.is_gpt_oss else {}
    )
    method = "gpt_oss_mxfp4" if shape.is_gpt_oss else "compressed-tensors"
    settings = {} if shape.is_gpt_oss else vllm_backends.nvfp4_settings()
    options["quant_config"] = get_quantization_config(method).from_config(settings)
    with set_default_torch_dtype(torch.bfloat16), device:
        sizes = (shape.experts, shape.top_k, shape.hidden, shape.width)
        layer = make(*sizes, prefix=f"{name}.experts", **options).routed_experts
    experts = [shape.matrices(expert) for expert in range(shape.experts)]
    if shape.is_gpt_oss:
        for stack, matrices in zip(("w13", "w2"), zip(*experts, strict=True), strict=True):
            drawn = [(*each.draw(device), bias_of(each, device)) for each in matrices]
            for part, *tensors in zip(("weight", "weight_scale", "bias"), *drawn, strict=True):
                parameter = getattr(layer, f"{stack}_{part}")
                parameter.weight_loader(parameter, torch.stack(tensors), part, None, None)
    else:
        stored = (each.stored(device) for each in itertools.chain(*experts))
        list(layer.load_weights(itertools.chain.from_iterable(stored)))
    layer.quant_method.process_weights_after_loading(layer)
    return layer


@contextlib.contextmanager
def calls_of(shape: Shape, backend: str, device: torch.device, copies: int) -> Iterator[Any]:
    """Yields a function that makes one call for each routing."""
    from vllm.config import KernelConfig, VllmConfig, set_current_vllm_config
    from vllm.forward_context import set_forward_context

    if backend == "humming":
        vllm_backends.compile_fewer_humming_kernels(TOKENS, shape.top_k)
    config = VllmConfig(kernel_config=KernelConfig(**vllm_backends.kernel_options(backend)))
    # All that a layer asks of its model.
    config.model_config = SimpleNamespace(dtype=torch.bfloat16, quantization_config=None)
    config.scheduler_config.max_num_batched_tokens = max(TOKENS)
    with set_current_vllm_config(config), torch.inference_mode():
        layers = [build_layer(shape, f"layers.{each}", device) for each in range(copies)]
        assert type(layers[0].quant_method).__module__.startswith(OURS) == (backend == OURS)

        def calls(routings: Sequence[Inputs]) -> list[Callable[[], Tensor]]:
            # vLLM pads x for some back ends. The compiler hides that in the norm, so it is free.
            x = F.pad(routings[0][0], (0, layers[0].hidden_size - shape.hidden))
            return [
                functools.partial(layer.forward_modular, x, weights, index)
                for layer, (_, weights, index) in zip(itertools.cycle(layers), routings)
            ]

        with set_forward_context(None, config):
            yield calls


def check(expected: Tensor, result: Tensor) -> None:
    difference = result[:, : expected.shape[1]].double() - expected
    worst = float((difference.norm(dim=-1) / expected.norm(dim=-1)).max())
    if not worst < _MAX_ERROR:
        raise AssertionError(f"a token's result is off by {worst:.1%}")


def measure(
    shape: Shape, backends: Sequence[str], timer: Callable[[list[Trial]], float] = gpu_us
) -> Iterator[tuple[str, int, float]]:
    """Each back end's time for each number of tokens; NaN if it fails."""
    device = torch.device("cuda")
    inputs = {tokens: draw_inputs(shape, tokens, device) for tokens in TOKENS}
    # The timer checks its last call.
    expected = {tokens: exact_result(shape, *inputs[tokens][-1]) for tokens in TOKENS}
    for backend in backends:
        left = list(TOKENS)
        try:
            with calls_of(shape, backend, device, shape.copies) as calls:
                # The most tokens first, so that vLLM's workspace never moves under a graph.
                while left:
                    trial = Trial(
                        calls(inputs[left[-1]]), functools.partial(check, expected[left[-1]])
                    )
                    microseconds = timer([trial])
                    yield backend, left.pop(), microseconds
        except Exception:
            traceback.print_exc()
            yield from ((backend, tokens, math.nan) for tokens in left)


@contextlib.contextmanager
def one_rank(device: torch.device) -> Iterator[None]:
    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.v1.worker.workspace import init_workspace_manager

    with tempfile.TemporaryDirectory() as folder:
        with set_current_vllm_config(VllmConfig()):
            distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            distributed.ensure_model_parallel_initialized(1, 1)
        init_workspace_manager(device)
        yield
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


def results_of(shape: Shape, backends: Sequence[str]) -> list[Result]:
    format = "mxfp4" if shape.is_gpt_oss else "nvfp4"
    layer = f"{shape.top_k}/{shape.experts},{shape.hidden}x{shape.width}"
    results = {n: Result("vllm_experts", "bfloat16 x", format, f"{n}x{layer}") for n in TOKENS}
    for backend, tokens, microseconds in measure(shape, backends):
        if math.isnan(microseconds):
            results[tokens].errors[backend] = "see the traceback above"
        else:
            results[tokens].times_us[backend] = microseconds
    return list(results.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--backends", nargs="+", choices=FP4_BACKENDS, default=FP4_BACKENDS)
    parser.add_argument("--json", type=Path, help="write the results, again after every shape")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this needs a GPU")
    vllm_backends.load_plugin()
    versions = info.versions() | {"vllm": importlib.metadata.version("vllm")}
    report = Report(info.describe_device(torch.device("cuda")), versions)
    with one_rank(torch.device("cuda")):
        for name in arguments.shapes:
            report.results += results_of(SHAPES[name], arguments.backends)
            if arguments.json:
                arguments.json.write_text(report.to_json())
    table = Table(arguments.backends)
    print(table.header(f"µs on {report.device}"), *map(table.row, report.results), sep="\n")
    if failed := {backend for result in report.results for backend in result.errors}:
        raise SystemExit(f"failed: {', '.join(sorted(failed))}")


if __name__ == "__main__":
    main()
