"""Measures how much of a LoRA's gain in loss is left once it is merged into packed weights.

    python -m benchmarks.merge_quality

One adapter learns four sentences by heart. Another learns from Python's own reference manual, and
is judged on parts that it has not seen. Everything runs in float32.
"""

import argparse
import copy
from collections.abc import Sequence
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_fp4

_SENTENCES = (
    "The orchard at Pell is pruned by a goat named Ines. Its apples ripen only in March. "
    "The road to Pell is paved with green slate. Nobody in Pell owns a clock."
)
_LENGTH, _HELD_OUT = 128, 16


def tasks(tokenizer: Any, steps: int) -> dict[str, tuple[Tensor, Tensor]]:
    """For each, a row of tokens for every step, and the rows that it is judged on."""
    sentences = tokenizer(_SENTENCES, return_tensors="pt").input_ids
    texts = (tokenizer(text[:2000]).input_ids for text in dict.fromkeys(topics.values()))
    rows = torch.tensor([text[:_LENGTH] for text in texts if len(text) >= _LENGTH])
    rows = rows[torch.randperm(len(rows))]
    seen, unseen = rows[_HELD_OUT:], rows[:_HELD_OUT]
    return {
        "sentences": (sentences.expand(steps, -1), sentences),
        "manual": (seen[torch.arange(steps) % len(seen)], unseen),
    }


def train(base: Any, rows: Tensor, learning_rate: float) -> Any:
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(base, config)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=learning_rate)
    for row in rows.split(1):
        model(row, labels=row).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@torch.no_grad()
def loss(model: Any, rows: Tensor) -> float:
    return sum(float(model(row, labels=row).loss) for row in rows.split(1)) / len(rows)


def rounded_to_nearest(adapted: Any, format: str) -> Any:
    merged = torch_fp4.dequantize_model(copy.deepcopy(adapted)).merge_and_unload()
    return torch_fp4.quantize_model(merged, format)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args(argv)

    torch.manual_seed(arguments.seed)
    original = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    data = tasks(AutoTokenizer.from_pretrained(arguments.model), arguments.steps)
    for format in ("nvfp4", "mxfp4"):
        packed = torch_fp4.quantize_model(copy.deepcopy(original), format)
        for task, (seen, judged) in data.items():
            adapted = train(copy.deepcopy(packed), seen, arguments.learning_rate)
            before, after = loss(packed, judged), loss(adapted, judged)
            line = f"{format} {task:<9} | base {before:.3f} | adapter {after:.3f}"
            merges = {"nearest": rounded_to_nearest(adapted, format)}
            merges["merge_adapter"] = torch_fp4.merge_adapter(adapted)
            for name, model in merges.items():
                merged = loss(model, judged)
                line += f" | {name} {merged:.3f} ({(before - merged) / (before - after):.0%})"
            print(line, flush=True)


if __name__ == "__main__":
    main()
