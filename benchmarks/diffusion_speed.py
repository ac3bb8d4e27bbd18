"""Times a denoising step of a transformer of FLUX.1's shape, with bfloat16 and with FP4 weights.

    python -m benchmarks.diffusion_speed

A step is one forward pass for one square image and 512 tokens of text. Weights are random, and
`quantize_model` has its defaults. The peak is that of the timed steps, weights included.
"""

import argparse
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.models.transformers.transformer_flux import FluxTransformer2DModel
from torch import Tensor

import torch_fp4
from benchmarks import harness, models
from torch_fp4._formats import PRECISIONS

# The class's defaults are FLUX.1's.
SHAPES: dict[str, dict[str, Any]] = {"flux.1-schnell": {}}
_TINY = {
    "num_layers": 1,
    "num_single_layers": 1,
    "num_attention_heads": 1,
    "joint_attention_dim": 32,
}
_VARIANTS = ("bf16", "nvfp4", "mxfp4")
_PIXELS_PER_TOKEN = 16
_TEXT_TOKENS, _TINY_TEXT_TOKENS, _TINY_SIZE = 512, 8, 64
# The first steps compile, and bring the card to its power limit.
_WARM_STEPS, _TIMED_STEPS = 3, 5


@dataclass(frozen=True)
class Result:
    variant: str
    precision: str
    step_ms: float
    weights_gb: float
    peak_gb: float | None  # torch counts it only on a GPU

    def __str__(self) -> str:
        peak = f" | peak {self.peak_gb:5.2f} GB" if self.peak_gb else ""
        weights = f"weights {self.weights_gb:5.2f} GB"
        return (
            f"{self.variant:<6} {self.precision:<5} step {self.step_ms:7.1f} ms | {weights}{peak}"
        )


def build(name: str, variant: str, tiny: bool) -> Any:
    torch.manual_seed(0)
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16)  # a float32 model would take twice the memory
    try:
        with torch.device("cpu" if tiny else "cuda"):
            model: Any = FluxTransformer2DModel(**SHAPES[name] | (_TINY if tiny else {}))
    finally:
        torch.set_default_dtype(default)
    return model.eval() if variant == "bf16" else torch_fp4.quantize_model(model.eval(), variant)


def _inputs(model: Any, size: int, text_tokens: int) -> dict[str, Tensor]:
    side, config = torch.arange(size // _PIXELS_PER_TOKEN), model.config
    inputs = {
        "hidden_states": torch.randn(1, len(side) ** 2, config.in_channels),
        "encoder_hidden_states": torch.randn(1, text_tokens, config.joint_attention_dim),
        "pooled_projections": torch.randn(1, config.pooled_projection_dim),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.cartesian_prod(side[:1], side, side),
        "txt_ids": torch.zeros(text_tokens, 3),
    }
    return {name: each.to(model.device, torch.bfloat16) for name, each in inputs.items()}


@torch.no_grad()
def measure(variant: str, arguments: argparse.Namespace) -> Iterator[Result]:
    model = build(arguments.model, variant, arguments.tiny)
    sizes = (_TINY_SIZE, _TINY_TEXT_TOKENS) if arguments.tiny else (arguments.size, _TEXT_TOKENS)
    inputs = _inputs(model, *sizes)
    weights_gb = sum(each.nbytes for each in model.state_dict().values()) / 1e9
    for precision in models.under_each(arguments.precision, model):
        if arguments.compile:
            torch.compiler.reset()
            model.compile_repeated_blocks(fullgraph=True)
        step_ms = _time_steps(model, inputs)
        peak_gb = None if arguments.tiny else torch.cuda.max_memory_allocated() / 1e9
        yield Result(variant, precision, step_ms, weights_gb, peak_gb)


def _time_steps(model: Any, inputs: dict[str, Tensor]) -> float:
    seconds = []
    for step in range(_WARM_STEPS + _TIMED_STEPS):
        if step == _WARM_STEPS and model.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()  # quantising began from the bfloat16 model
        start = time.perf_counter()
        is_finite = bool(model(**inputs).sample.isfinite().all())  # waits for the device
        seconds.append(time.perf_counter() - start)
        if not is_finite:
            raise RuntimeError("the model gave NaN or Inf")
    return 1e3 * statistics.median(seconds[_WARM_STEPS:])


def main(argv: Sequence[str] | None = None) -> None:
    parser = harness.make_parser(__doc__, SHAPES, "flux.1-schnell")
    parser.add_argument("--variants", nargs="+", choices=_VARIANTS, default=_VARIANTS)
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=["exact"])
    parser.add_argument("--size", type=int, default=1024, help="the image's side, in pixels")
    parser.add_argument("--compile", action="store_true", help="compile the repeated blocks")
    arguments = parser.parse_args(argv)
    harness.report(arguments, arguments.variants, measure)


if __name__ == "__main__":
    main()
