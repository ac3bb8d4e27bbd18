"""Keeps a merge from reaching a second layer through a float weight that the two share.

An adapter on a tied output head changes only the head, but PEFT merges it into the embedding too.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor
from torch.nn import Module, Parameter


@contextmanager
def untied(model: Module, layers: Iterable[Any]) -> Iterator[None]:
    """Gives these adapters' layers weights of their own. Those that end up equal are tied again."""
    holders = Counter(each for module in model.modules() for each in module.parameters(False))
    shared: dict[Any, Parameter] = {}
    try:
        # Trainable tokens change both layers, and rely on the tie for that.
        for layer in (each for each in layers if not isinstance(each, TrainableTokensLayer)):
            base = layer.get_base_layer()
            weight = base._parameters.get("weight")
            if holders[weight] > 1 and not weight.is_meta:
                holders[weight] -= 1
                shared[base] = weight
                base.weight = _own_copy(weight)
        yield
        shared = {base: each for base, each in shared.items() if torch.equal(base.weight, each)}
    finally:
        for base, weight in shared.items():
            base.weight = weight


def record_broken_ties(model: Module) -> None:
    """An engine that believes the config would take the embedding for a head that was trained.

    One flag stands for all of a transformers model's ties, so those that remain must end too.
    """
    named = model.named_parameters(remove_duplicate=False)
    tensors = {name: each for name, each in named if not each.is_meta}
    declared = getattr(model, "all_tied_weights_keys", {}).items()
    ties = [pair for pair in declared if all(name in tensors for name in pair)]
    places = {name: tensors[name].data_ptr() for pair in ties for name in pair}
    if all(places[tied] == places[source] for tied, source in ties):
        return
    sharers = Counter(places.values())
    for name, place in places.items():
        if sharers[place] > 1:
            sharers[place] -= 1
            owner, _, key = name.rpartition(".")
            setattr(model.get_submodule(owner), key, _own_copy(tensors[name]))
    for part in model.modules():
        vars(part).get("all_tied_weights_keys", {}).clear()
        config: Any = vars(part).get("config")
        if getattr(config, "tie_word_embeddings", False):
            config.tie_word_embeddings = False


def _own_copy(weight: Tensor) -> Parameter:
    return Parameter(weight.detach().clone(), weight.requires_grad)
