"""Measures how far each way to quantise moves a model's predictions from the float model's.

    python -m benchmarks.model_quality
    python -m benchmarks.model_quality --calibrated nvfp4 mxfp4 w4a4 gptq
    python -m benchmarks.model_quality --precision fp8

The first compares the data-free rules, on text sampled from the float model. The second compares
calibration with them, on held-out text that comes with Python: its language reference, and source
code. The third measures on the same text what `precision="fp8"` costs, by doing Hopper's roundings
on the CPU. No data set is needed, and predictions are computed in float32.
"""

import argparse
import contextlib
import copy
import inspect
import time
from collections.abc import Iterator, Sequence
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_fp4
from torch_fp4._formats import FORMATS, NVFP4
from torch_fp4._models.calibration import sampling
from torch_fp4._models.comparison import Comparison, predictions
from torch_fp4._models.selection import select
from torch_fp4._testing import fp8_roundings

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
# The options of each calibrated model, and the data-free rules that are listed before it.
_CALIBRATED: dict[str, tuple[dict[str, Any], tuple[str, ...]]] = {
    "nvfp4": ({"format": "nvfp4"}, ("max", "search")),
    "mxfp4": ({"format": "mxfp4"}, ("even", "search")),
    "w4a4": ({"format": "nvfp4", "quantize_x": True}, ("max",)),
}
_RIVAL = "gptq"
_HELD_OUT_SEQUENCES = 8


def sample_texts(model: Any, tokenizer: Any, tokens: int) -> list[Tensor]:
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    openings = tokenizer(list(_OPENINGS), padding=True, padding_side="left", return_tensors="pt")
    texts = model.generate(
        **openings, do_sample=True, top_k=0, min_new_tokens=tokens, max_new_tokens=tokens
    )
    paddings = (openings.attention_mask == 0).sum(1)
    return [text[padding:] for text, padding in zip(texts, paddings, strict=True)]


def passages(text: str, tokenizer: Any, tokens: int) -> list[Tensor]:
    """Spread evenly over the text."""
    step = len(text) // _HELD_OUT_SEQUENCES
    parts = (text[n * step : (n + 1) * step] for n in range(_HELD_OUT_SEQUENCES))
    cut = {"truncation": True, "max_length": tokens, "return_tensors": "pt"}
    return [tokenizer(part, **cut).input_ids[0] for part in parts]


def held_out_texts(tokenizer: Any, tokens: int) -> dict[str, list[Tensor]]:
    sources = {"prose": "\n".join(topics.values()), "code": inspect.getsource(argparse)}
    return {kind: passages(text, tokenizer, tokens) for kind, text in sources.items()}


class Judge:
    """Holds the float model's predictions at the last `tokens` places of each text."""

    def __init__(self, model: Any, texts: dict[str, list[Tensor]], tokens: int) -> None:
        self._texts, self._tokens = texts, tokens
        model = copy.deepcopy(model).float()
        self._expected = {kind: list(self._predictions(model, kind)) for kind in texts}

    def report(self, name: str, model: Any) -> dict[str, float]:
        """Prints a line, and returns the KL on each kind of text."""
        model, cells, divergences = model.float(), [], {}
        for kind, texts in self._texts.items():
            comparison = Comparison()
            pairs = zip(self._expected[kind], self._predictions(model, kind), texts, strict=True)
            for expected, actual, text in pairs:
                # The last place has no successor, and perplexity is not reported.
                comparison.add(expected, actual, text.roll(-1)[-self._tokens :])
            cells.append(f"KL {comparison.kl:.4f}  top-1 {comparison.top_1:.1%} on {kind}")
            divergences[kind] = comparison.kl
        print(f"{name:<42} {';  '.join(cells)}", flush=True)
        return divergences

    def _predictions(self, model: Any, kind: str) -> Iterator[Tensor]:
        return (predictions(model, text)[-self._tokens :] for text in self._texts[kind])


@contextlib.contextmanager
def timed(name: str) -> Iterator[None]:
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"  {name} took {wall:.0f} s, and {cpu:.0f} s of CPU time", flush=True)


def name_of(recipe: dict[str, Any]) -> str:
    return " ".join(
        value if isinstance(value, str) else f"{key}={value}" for key, value in recipe.items()
    )


def by_llm_compressor(model: Any, tokenizer: Any, text: Tensor) -> Any:
    """Its GPTQ for weight-only NVFP4, with its own defaults, on the same layers and tokens."""
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    rows: Any = [{"input_ids": each, "attention_mask": torch.ones_like(each)} for each in text]
    ignored = list(select(model, NVFP4, ()).reasons)
    return oneshot(
        model=model,
        processor=tokenizer,
        dataset=torch.utils.data.DataLoader(rows, len(sampling.batched(text)[0])),
        recipe=GPTQModifier(targets="Linear", scheme="NVFP4A16", ignore=ignored),
    )


def rounding_to_fp8(layer: torch_fp4.nn.Linear) -> torch.nn.Linear:
    """A float32 layer that rounds as Hopper's kernel does under `precision="fp8"`."""
    packed = layer._quantized()
    weight = fp8_roundings.round_weight(packed.codes, packed.scale, layer.format)
    if packed.global_scale is not None:
        weight = weight * packed.global_scale.reshape(-1, 1)
    rounding = torch.nn.Linear(layer.in_features, layer.out_features, device="meta")
    rounding.weight, rounding.bias = torch.nn.Parameter(weight.float()), layer.bias
    rounding.register_forward_pre_hook(lambda _, inputs: fp8_roundings.round_x(*inputs).float())
    return rounding


def measure_fp8(model: Any, tokenizer: Any, arguments: argparse.Namespace) -> None:
    """Every packed layer rounds, for every token: the most that the permission allows."""
    judge = Judge(model, held_out_texts(tokenizer, arguments.tokens), arguments.tokens)
    for format in FORMATS:
        quantized = torch_fp4.quantize_model(copy.deepcopy(model), format, rule="search")
        modules = dict(quantized.named_modules())
        if any(isinstance(each, torch_fp4.nn.Experts) for each in modules.values()):
            raise SystemExit(
                f"--precision fp8 needs a dense model, but {arguments.model} has experts"
            )
        exact = judge.report(f"{format} search", quantized)
        for name, module in modules.items():
            if isinstance(module, torch_fp4.nn.Linear):
                quantized.set_submodule(name, rounding_to_fp8(module))
        rounded = judge.report(f"{format} search precision=fp8", quantized)
        ratios = (f"{rounded[kind] / exact[kind]:.3f} on {kind}" for kind in exact)
        overall = sum(rounded.values()) / sum(exact.values())
        print(f"  KL over the exact product's: {', '.join(ratios)}, {overall:.3f} on both")


def measure_rules(model: Any, tokenizer: Any, arguments: argparse.Namespace) -> None:
    torch.manual_seed(arguments.seed)
    texts = sample_texts(model.float(), tokenizer, arguments.tokens)
    judge = Judge(model, {"sampled text": texts}, arguments.tokens)
    print(f"{arguments.model}, {len(texts) * arguments.tokens} tokens")
    for recipe in _RECIPES:
        judge.report(name_of(recipe), torch_fp4.quantize_model(copy.deepcopy(model), **recipe))


def measure_calibration(model: Any, tokenizer: Any, arguments: argparse.Namespace) -> None:
    """Models are calibrated in their own dtype, on the text of `calibration="auto"`."""
    judge = Judge(model, held_out_texts(tokenizer, arguments.tokens), arguments.tokens)
    chosen = map(model.get_submodule, select(model, NVFP4, ()).chosen)
    count = arguments.calibration_tokens or sampling.tokens_wanted(chosen)
    print(f"{arguments.model} in {model.dtype}, with {torch.get_num_threads()} threads")
    with timed(f"sampling {count} tokens"):
        text = sampling.calibration_text(model, count, arguments.seed)

    for name in arguments.calibrated:
        if name == _RIVAL:
            with timed("llm-compressor"):
                quantized = by_llm_compressor(copy.deepcopy(model), tokenizer, text)
            judge.report("nvfp4 by llm-compressor's GPTQ", quantized)
            continue
        options, rules = _CALIBRATED[name]
        for rule in rules:
            recipe: dict[str, Any] = options | {"rule": rule}
            judge.report(name_of(recipe), torch_fp4.quantize_model(copy.deepcopy(model), **recipe))
        batches = sampling.batched(text)
        with timed("calibrating"):
            quantized = torch_fp4.quantize_model(
                copy.deepcopy(model), **options, calibration=batches
            )
        judge.report(f"{name_of(options)} calibrated", quantized)


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=256, help="in each held-out text")
    parser.add_argument("--seed", type=int, default=0)
    subject = parser.add_mutually_exclusive_group()
    subject.add_argument("--precision", choices=["fp8"], help="compare it with the exact product")
    subject.add_argument(
        "--calibrated",
        nargs="+",
        choices=[*_CALIBRATED, _RIVAL],
        help=f"{_RIVAL} is llm-compressor's, which must be installed",
    )
    parser.add_argument("--calibration-tokens", type=int, help="default: as for 'auto'")
    arguments = parser.parse_args(argv)

    model = AutoModelForCausalLM.from_pretrained(arguments.model)
    measure = measure_calibration if arguments.calibrated else measure_rules
    measure = measure_fp8 if arguments.precision else measure
    measure(model, AutoTokenizer.from_pretrained(arguments.model), arguments)


if __name__ == "__main__":
    main()
