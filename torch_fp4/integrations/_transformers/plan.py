"""From an empty model and a checkpoint to the sources of its packed modules. No weight is read."""

from typing import NamedTuple

from transformers import PreTrainedModel

from torch_fp4._checkpoints.checkpoint import Checkpoint
from torch_fp4.integrations._transformers.config import Request
from torch_fp4.integrations._transformers.drafts import draft_layers_in
from torch_fp4.integrations._transformers.fit import check_complete, check_plain_tensors
from torch_fp4.integrations._transformers.float_layers import place_float_layers
from torch_fp4.integrations._transformers.packed_layers import place_packed_layers
from torch_fp4.integrations._transformers.renaming import Renaming
from torch_fp4.integrations._transformers.rotations import Rotations
from torch_fp4.integrations._transformers.sources import Source


class Plan(NamedTuple):
    sources: list[Source]
    rotations: Rotations  # to attach once the model is filled


def plan_loading(model: PreTrainedModel, checkpoint: Checkpoint, request: Request) -> Plan:
    """Swaps in the packed modules, and refuses a checkpoint that would not fill the model."""
    checkpoint = checkpoint.without(draft_layers_in(checkpoint, model))
    in_fp8 = []
    if request.recipe and checkpoint.is_fp8:
        in_fp8 = [each.tensors[0].name for each in checkpoint.layers.values()]
        checkpoint = checkpoint.as_float()
    checkpoint.check_supported()
    renaming = Renaming(model)
    destinations = renaming.destinations(checkpoint.plain)

    sources, rotations = [], Rotations(model, checkpoint, renaming)
    if checkpoint.convention:
        sources = place_packed_layers(model, checkpoint, renaming, request, rotations)
        sources = rotations.with_float_layers(model, renaming, sources)
    elif request.recipe:
        recipe, device = request.recipe, request.quantizing_device
        sources = place_float_layers(model, checkpoint, destinations, recipe, device, in_fp8)
    if sources:  # or transformers would list each of these as unexpected
        sources[0].stored.extend((checkpoint.unused | checkpoint.transforms).values())

    claimed = {stored.name for source in sources for stored in source.stored}
    filled = [name for source in sources for name in source.targets]
    others = {name: to for name, to in destinations.items() if name not in claimed}
    plain = [name for destination in others.values() for name in destination.names]
    if twice := set(filled).intersection(plain):
        raise ValueError(f"{checkpoint.name} has {min(twice)} both packed and in float")
    check_plain_tensors(model, checkpoint, others)
    check_complete(model, checkpoint.name, filled + plain)
    return Plan(sources, rotations)
