"""Times a LoRA step on a model of Llama 3 8B's shape, with bfloat16 and with FP4 weights.

    python -m benchmarks.lora_step

A step is the forward pass of one sequence, its loss, the backward pass and AdamW, all eager and
with no checkpointing. Every projection has a bfloat16 adapter. Weights are random.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import harness, model_speed
from benchmarks.harness import Workload

_VARIANTS = ("bf16", "nvfp4", "mxfp4")
_TOKENS = {"cuda": 4096, "cpu": 24}
_RANK = 16


@dataclass(frozen=True)
class Result:
    variant: str
    step_ms: float
    peak_gb: float | None  # torch counts it only on a GPU
    first_loss: float
    last_loss: float


class _Adapted(nn.Module):
    """PEFT's own adapters would be float32, whose cost would hide that of the frozen layer."""

    def __init__(self, frozen: nn.Linear) -> None:
        super().__init__()
        device, dtype = frozen.weight.device, torch.bfloat16
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, _RANK, False, device, dtype)
        self.up = nn.Linear(_RANK, frozen.out_features, False, device, dtype)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.frozen(x) + self.up(self.down(x))
        return result


def measure(variant: str, workload: Workload) -> Result:
    torch.manual_seed(0)
    model = model_speed.build(variant, workload)
    for name, layer in list(model.layers.named_modules()):
        if isinstance(layer, nn.Linear):
            model.layers.set_submodule(name, _Adapted(layer))
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(adapters, lr=1e-4, fused=True)
    tokens = harness.random_tokens(_TOKENS[workload.device] + 1, workload)
    losses = []

    def step() -> Tensor:
        loss = F.cross_entropy(model(tokens[:, :-1])[0].float(), tokens[0, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
        return loss

    if workload.device == "cuda":
        torch.cuda.reset_peak_memory_stats()  # quantising began from the bfloat16 model
    step()  # allocates the state of the optimiser
    seconds = harness.seconds_per_step(step, 1, lambda: None, workload)
    peak_gb = harness.peak_gb(workload)
    return Result(variant, 1e3 * seconds, peak_gb, float(losses[0]), float(losses[-1]))


def _describe(result: Result, results: Sequence[Result]) -> str:
    rival = next((each for each in results if each.variant == "bf16"), None)
    row = f"{result.variant:<6} step {result.step_ms:6.1f} ms"
    if rival:
        row += f" {result.step_ms / rival.step_ms:.3f}x"
    if result.peak_gb:
        row += f" | peak {result.peak_gb:5.2f} GB"
        if rival and rival.peak_gb:
            row += f" {result.peak_gb - rival.peak_gb:+6.2f}"
    return f"{row} | loss {result.first_loss:.3f} to {result.last_loss:.3f}"


def main(argv: Sequence[str] | None = None) -> None:
    arguments = harness.parse_arguments(argv, __doc__, _VARIANTS)
    workload = model_speed.TINY if arguments.tiny else model_speed.LLAMA_3_8B
    harness.report(
        arguments, workload, "times and peaks are compared with bf16", measure, _describe
    )


if __name__ == "__main__":
    main()
