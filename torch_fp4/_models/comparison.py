"""How far a quantised language model's predictions are from the float model's, and why."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module


def predictions(model: Any, sequence: Tensor) -> Tensor:
    """Log-probabilities of each token's successor, in float32."""
    logits: Tensor = model(sequence[None].to(model.device), use_cache=False).logits
    return logits[0].float().log_softmax(-1)


@dataclass
class Comparison:
    """Sums over the tokens that have been predicted."""

    tokens: int = 0
    divergence: float = 0.0
    agreements: int = 0
    float_loss: float = 0.0
    quantized_loss: float = 0.0

    def add(self, expected: Tensor, actual: Tensor, successors: Tensor) -> None:
        """Takes the float model's log-probabilities, the quantised one's and the real tokens."""
        successors = successors.to(expected.device)
        terms = F.kl_div(actual, expected, reduction="none", log_target=True)
        self.tokens += len(successors)
        self.divergence += float(terms.masked_fill_(expected.isneginf(), 0).sum())
        self.agreements += int((actual.argmax(1) == expected.argmax(1)).sum())
        self.float_loss += float(F.nll_loss(expected, successors, reduction="sum"))
        self.quantized_loss += float(F.nll_loss(actual, successors, reduction="sum"))

    @property
    def kl(self) -> float:
        """The mean of KL(float || quantised), in nats."""
        return max(0.0, self.divergence) / self.tokens  # rounding can take a tiny sum below zero

    @property
    def top_1(self) -> float:
        return self.agreements / self.tokens

    @property
    def perplexities(self) -> list[float]:
        """Of the float model and of the quantised one."""
        losses = torch.tensor([self.float_loss, self.quantized_loss], dtype=torch.float64)
        return (losses / self.tokens).exp().tolist()


@torch.no_grad()
def compare(original: Module, quantized: Module, sequences: Iterable[Tensor]) -> Comparison:
    comparison = Comparison()
    for sequence in sequences:
        expected, actual = (predictions(each, sequence[:-1]) for each in (original, quantized))
        for name, each in (("float", expected), ("quantised", actual)):
            if each.isnan().any():
                raise ValueError(
                    f"the {name} model's logits have NaN or Inf; check its weights, and whether "
                    "it overflows in float16"
                )
        comparison.add(expected, actual, sequence[1:])
    return comparison


@torch.enable_grad()
def costs(
    original: Module, packed: Mapping[str, Module], sequences: Iterable[Tensor], seed: int
) -> dict[str, float]:
    """For each packed module, an estimate of the KL that it would cause alone in the float model.

    To second order that is half the mean square of g · e, where e is the error in the module's
    output for a token, and g the gradient there of the log-likelihood of tokens drawn from the
    float model. So one backward pass serves every module.
    """
    totals, tokens = dict.fromkeys(packed, 0.0), 0
    dials: list[tuple[str, Tensor]] = []
    generator = torch.Generator(next(original.parameters()).device).manual_seed(seed)

    def add_dial(name: str, _: Module, args: Any, kwargs: Any, output: Tensor) -> Any:
        """Adds zero times the error. The gradient of that zero is g · e."""
        with torch.no_grad():
            error = packed[name](*args, **kwargs).view_as(output) - output
        dials.append((name, torch.zeros_like(output[..., :1], requires_grad=True)))
        return output + dials[-1][1] * error

    with contextlib.ExitStack() as undo:
        for name in packed:
            hook, module = partial(add_dial, name), original.get_submodule(name)
            undo.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        for sequence in sequences:
            dials.clear()
            expected = predictions(original, sequence[:-1])
            drawn = torch.multinomial(expected.detach().exp(), 1, generator=generator)
            likelihood = expected.gather(1, drawn).sum()
            slopes = torch.autograd.grad(
                likelihood, [dial for _, dial in dials], materialize_grads=True
            )
            for (name, _), slope in zip(dials, slopes, strict=True):
                totals[name] += float(slope.float().square().sum()) / 2
            tokens += len(drawn)
    return {name: total / tokens for name, total in totals.items()}
