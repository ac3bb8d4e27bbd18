"""Times the layer that holds a checkpoint's FP8 weight beside torch's bfloat16 one.

The method is that of `python -m torch_fp4 bench`: graph replay over rotating weights.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from torch_fp4._bench import timing
from torch_fp4._bench.report import OURS, Report, Result
from torch_fp4._bench.table import Table
from torch_fp4._cli import info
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


def measure(arguments: argparse.Namespace, device: str) -> Iterator[Result]:
    on_gpu = timing.gpu_us if arguments.back_to_back else timing.gpu_us_between_kernels
    timer = on_gpu if device == "cuda" else timing.cpu_us
    for shape in arguments.shape:
        n, k = map(int, shape.split("x"))
        dense = timing.rotation(torch.randn(n, k, dtype=torch.bfloat16, device=device))
        ours = {format: fp8_trials(format, n, k, device) for format in arguments.format}
        for m in arguments.tokens:
            x = torch.randn(m, k, dtype=torch.bfloat16, device=device)
            rival = [timing.Trial([partial(torch.nn.functional.linear, x, w) for (w,) in dense])]
            bf16_us = timer(rival)
            for format, trials in ours.items():
                times_us = {OURS: timer(trials(x)), "bf16": bf16_us}
                yield Result(f"m{m}", f"{format} weights", format, f"{m}x{n}x{k}", "", times_us)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--shape", nargs="+", default=SHAPES, help="NxK")
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--format", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--back-to-back", action="store_true", help="no torch kernel between calls")
    parser.add_argument("--json", type=Path, help="write the results, again after every row")
    arguments = parser.parse_args(argv)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    report = Report(info.describe_device(torch.device(device)), info.versions())
    table = Table(["bf16"])
    print(table.header(f"µs on {report.device}"))
    with torch.no_grad():
        for result in measure(arguments, device):
            print(table.row(result), flush=True)
            report.results.append(result)
            if arguments.json:
                arguments.json.write_text(report.to_json())


if __name__ == "__main__":
    main()
