"""Measures how far each format and rule moves a model's predictions from the float model's.

    python -m benchmarks.model_quality

The text is sampled from the float model, so no data set is needed. Everything runs in float32.
"""

import argparse
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_fp4

_OPENINGS = (
    "The river had been rising for three days when",
    "To make a simple loaf of bread, first",
    "In 1815, the governments of Europe",
    "def merge_sorted(left, right):",
    "A cell membrane controls",
    "Dear Ms. Okafor,\n\nThank you for",
    "The sum of the first n odd numbers is",
    "Central banks raise interest rates when",
    "Q: Why is the sky blue?\nA:",
    "The second half of the match began with",
    "SELECT customer_id, COUNT(*) FROM",
    "Travellers arriving in Lisbon by train",
    "Under this agreement, the tenant shall",
    "Patients with a persistent cough should",
    "The difference between a violin and a viola",
    "Once upon a time, a small robot",
)
_RECIPES: tuple[dict[str, Any], ...] = (
    {"format": "nvfp4", "rule": "max"},
    {"format": "nvfp4", "rule": "search"},
    {"format": "nvfp4", "rule": "search", "share_global_scales": False},
    {"format": "nvfp4", "rule": "search", "quantize_x": True},
    {"format": "mxfp4", "rule": "floor"},
    {"format": "mxfp4", "rule": "rceil"},
    {"format": "mxfp4", "rule": "even"},
    {"format": "mxfp4", "rule": "search"},
    {"format": "mxfp4", "rule": "search", "quantize_x": True},
)


def sample_texts(model: Any, tokenizer: Any, tokens: int) -> list[Tensor]:
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    openings = tokenizer(list(_OPENINGS), padding=True, padding_side="left", return_tensors="pt")
    texts = model.generate(
        **openings, do_sample=True, top_k=0, min_new_tokens=tokens, max_new_tokens=tokens
    )
    paddings = (openings.attention_mask == 0).sum(1)
    return [text[padding:] for text, padding in zip(texts, paddings, strict=True)]


def predictions(model: Any, texts: Sequence[Tensor], tokens: int) -> Iterator[Tensor]:
    """Log-probabilities at the last `tokens` places of each text."""
    for text in texts:
        yield model(text[None]).logits[0, -tokens:].log_softmax(-1)


def compare(actual: Iterator[Tensor], expected: Sequence[Tensor]) -> tuple[float, float]:
    """The mean of KL(expected || actual) in nats, and the share of equal first choices."""
    divergence = agreement = 0.0
    for got, wanted in zip(actual, expected, strict=True):
        divergence += float(F.kl_div(got, wanted, reduction="batchmean", log_target=True))
        agreement += float((got.argmax(-1) == wanted.argmax(-1)).float().mean())
    return divergence / len(expected), agreement / len(expected)


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=256, help="for each of 16 openings")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args(argv)

    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    torch.manual_seed(arguments.seed)
    texts = sample_texts(model, AutoTokenizer.from_pretrained(arguments.model), arguments.tokens)
    expected = list(predictions(model, texts, arguments.tokens))
    print(f"{arguments.model}, {len(texts) * arguments.tokens} tokens")
    for recipe in _RECIPES:
        quantized = torch_fp4.quantize_model(copy.deepcopy(model), **recipe)
        divergence, agreement = compare(predictions(quantized, texts, arguments.tokens), expected)
        name = " ".join(
            value if isinstance(value, str) else f"{key}={value}" for key, value in recipe.items()
        )
        print(f"{name:<40} KL {divergence:.4f}  top-1 {agreement:.1%}", flush=True)


if __name__ == "__main__":
    main()
