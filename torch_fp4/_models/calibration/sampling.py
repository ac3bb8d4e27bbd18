"""Text that a language model writes for itself, in place of a data set."""

import random
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.attention import SDPBackend, sdpa_kernel
from tqdm import tqdm

from torch_fp4._models.calibration.batches import vocabulary_size
from torch_fp4._models.calibration.borrowing import evaluating, replaced, running_on
from torch_fp4._models.selection import is_linear
from torch_fp4.nn._float_experts import FloatExperts
from torch_fp4.nn._linear import float_weight

_TOKENS_PER_BATCH = 2048
_LENGTH = 256
# transformers maps most other names for the context's length to the first, but not these.
_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions")
# A few long texts would cover few subjects, so a small calibration has texts of half the length.
_LEAST_TOKENS_AT_FULL_LENGTH = 2**15
_SEQUENCES_SAMPLED_AT_ONCE = 128
_TOKENS_PER_INPUT = 8
_MOST_TOKENS = 2**17
_USUAL_EXPERTS_PER_TOKEN = 8
# Not cuDNN's, which builds a plan for each new length, and so at every step.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def sequence_length(config: Any) -> int:
    text = config.get_text_config()
    context = next(filter(None, (getattr(text, name, None) for name in _CONTEXT_NAMES)), 0)
    return min(_LENGTH, context) if context > 1 else _LENGTH


def calibration_length(config: Any, tokens: int) -> int:
    is_small = tokens < _LEAST_TOKENS_AT_FULL_LENGTH
    return min(sequence_length(config), _LENGTH // 2 if is_small else _LENGTH)


def batched(text: Tensor) -> tuple[Tensor, ...]:
    return text.split(max(1, _TOKENS_PER_BATCH // text.shape[1]))  # type: ignore[no-any-return]


def tokens_wanted(modules: Iterable[Module]) -> int:
    """In proportion to the widest Hessian. Each expert sees only its share of the tokens."""
    widths = [1]
    for module in modules:
        if is_linear(module):
            widths.append(float_weight(module).shape[1])
        else:
            count, *sizes = FloatExperts.of(module).sizes
            widths.append(max(sizes) * max(1, count // _USUAL_EXPERTS_PER_TOKEN))
    return min(_TOKENS_PER_INPUT * max(widths), _MOST_TOKENS)


def is_language_model(model: Any) -> bool:
    can_generate = hasattr(model, "can_generate") and model.can_generate()
    return can_generate and not model.config.is_encoder_decoder and bool(vocabulary_size(model))


def calibration_text(
    model: Any, tokens: int, seed: int, device: torch.device | None = None, progress: bool = False
) -> Tensor:
    length = calibration_length(model.config, tokens)
    return _sample(model, tokens, length, f"calibration {seed}", device, progress)


def held_out_text(model: Any, tokens: int, seed: int, progress: bool = False) -> Tensor:
    """Other text than the same seed gives for calibration."""
    return _sample(model, tokens, sequence_length(model.config), f"held out {seed}", None, progress)


def _sample(
    model: Any, tokens: int, length: int, seed: str, device: torch.device | None, progress: bool
) -> Tensor:
    """At least so many tokens at temperature 1, as [sequences, length] on the CPU."""
    count = -(-tokens // length)
    generator = torch.Generator().manual_seed(random.Random(seed).getrandbits(32))
    openings = _openings(model, count, generator).split(_SEQUENCES_SAMPLED_AT_ONCE)
    draws = torch.rand(count, length, dtype=torch.float64, generator=generator)
    # The model's own settings may have penalties, or stop at the end of a text.
    plain_settings = type(model.generation_config)()
    owner = next(each for each in model.modules() if "generation_config" in vars(each))
    texts = []
    with (
        evaluating(model),
        sdpa_kernel(_ATTENTION),
        running_on(model, device),
        replaced(vars(owner), "generation_config", plain_settings),
        tqdm(None, "Sampling", count * (length - 1), unit="token", disable=not progress) as bar,
    ):
        for opening, own_draws in zip(openings, draws.split(len(openings[0])), strict=True):
            opening = opening.to(model.device)
            text = model.generate(
                input_ids=opening[:, :1],
                attention_mask=torch.ones_like(opening[:, :1]),
                max_new_tokens=length - 1,
                do_sample=False,
                use_cache=True,
                logits_processor=[_Chooser(opening[:, 1], own_draws.to(model.device), bar)],
            )
            texts.append(text.cpu())
    return torch.cat(texts)


def _openings(model: Any, count: int, generator: torch.Generator) -> Tensor:
    """Each text's first token, and its second or -1.

    Half begin with a random token. The others begin with the start token, which some models always
    get and which opens a chat in others. Half of those go on with a random token, for variety.
    """
    size = vocabulary_size(model) or 1
    first, second = torch.randint(size, (2, count), generator=generator)
    start = getattr(model.config.get_text_config(), "bos_token_id", None)
    kind = torch.randperm(count, generator=generator) % 4
    if not isinstance(start, int) or not 0 <= start < size:
        return torch.stack([first, torch.full_like(first, -1)], 1)
    return torch.stack([first.where(kind < 2, start), second.where(kind == 3, -1)], 1)


class _Chooser:
    """Samples by the given uniform draws, so that torch's global generator is left alone."""

    def __init__(self, second_tokens: Tensor, draws: Tensor, bar: Any) -> None:
        self._second_tokens, self._draws, self._bar = second_tokens[:, None], draws, bar

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        position = input_ids.shape[1]
        totals = scores.softmax(1).cumsum(1, dtype=torch.float64)
        chosen = torch.searchsorted(totals, self._draws[:, position, None] * totals[:, -1:])
        if position == 1:
            chosen = chosen.where(self._second_tokens < 0, self._second_tokens)
        self._bar.update(len(scores))
        chosen.clamp_(max=scores.shape[1] - 1)  # NaN sorts past the end
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen, 0)
