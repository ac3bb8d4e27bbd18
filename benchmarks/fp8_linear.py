"""Times the layer that holds a checkpoint's FP8 weight beside torch's bfloat16 one.

The method is that of `python -m torch_fp4 bench`: graph replay over rotating weights.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from torch_fp4._bench import timing
from torch_fp4._testing import fp8_weights
from torch_fp4.nn import _fp8_linear

FORMATS = fp8_weights.FORMATS
# Llama 3 8B's attention output, fused gate and up, and down projections.
SHAPES = ("4096x4096", "28672x4096", "4096x14336")
TOKENS = (1, 16, 64, 128, 256, 512, 4096)


def fp8_trials(format: str, n: int, k: int, device: str) -> Callable[[Tensor], list[timing.Trial]]:
    weight = fp8_weights.draw(format, n, k, device)
    copies = timing.rotation(weight.codes, weight.scale)

    def check(x: Tensor, y: Tensor) -> None:
        weight.assert_close(y[-64:], x[-64:])

    def trials(x: Tensor) -> list[timing.Trial]:
        calls = [partial(_fp8_linear.linear, x, w, scale, format, None) for w, scale in copies]
        return [timing.Trial(calls, partial(check, x))]

    return trials


def rows(arguments: argparse.Namespace, device: str) -> Iterator[list[str]]:
    on_gpu = timing.gpu_us if arguments.back_to_back else timing.gpu_us_between_kernels
    timer = on_gpu if device == "cuda" else timing.cpu_us
    for shape in arguments.shape:
        n, k = map(int, shape.split("x"))
        dense = timing.rotation(torch.randn(n, k, dtype=torch.bfloat16, device=device))
        ours = [fp8_trials(format, n, k, device) for format in arguments.format]
        for m in arguments.tokens:
            x = torch.randn(m, k, dtype=torch.bfloat16, device=device)
            rival = [timing.Trial([partial(torch.nn.functional.linear, x, w) for (w,) in dense])]
            times = [timer(rival), *(timer(trials(x)) for trials in ours)]
            yield [f"{m}x{n}x{k}", *(f"{us:.{1 if us < 100 else 0}f}" for us in times)]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--shape", nargs="+", default=SHAPES, help="NxK")
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--format", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--back-to-back", action="store_true", help="no torch kernel between calls")
    arguments = parser.parse_args(argv)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"{name}, torch {torch.__version__}, microseconds per call\n")
    header = ["MxNxK", "bf16", *arguments.format]
    with torch.no_grad():
        for cells in itertools.chain([header, ["---"] * len(header)], rows(arguments, device)):
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
