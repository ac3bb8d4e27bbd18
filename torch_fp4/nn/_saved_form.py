"""Turns a packed module's tensors, as a checkpoint has them, back into its own state.

A checkpoint's `weight_global_scale` divides where the buffer of that name multiplies, so leaving
these to torch, which under `strict=False` takes whatever has a known name, would ruin the layer.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torch_fp4._checkpoints.experts import NUMBERED_PARTS, PARTS, STACKS
from torch_fp4._checkpoints.exporters import gpt_oss
from torch_fp4._checkpoints.exporters.compressed_tensors import CompressedTensors
from torch_fp4._checkpoints.exporters.modelopt import ModelOpt
from torch_fp4._formats import FORMATS
from torch_fp4.nn._packed import PackedModule

if TYPE_CHECKING:
    from torch_fp4.nn._experts import Experts

_GLOBAL_SCALES = ("weight_global_scale", "input_global_scale")
_SAVED_NAMES = {
    "weight": CompressedTensors.codes,
    "weight_scale": "weight_scale",
    "weight_global_scale": CompressedTensors.weight_global_scale,
    "bias": "bias",
    "pre_quant_scale": "pre_quant_scale",
}
_STACK_ENDINGS = {"weight": gpt_oss.CODES, "weight_scale": gpt_oss.SCALE, "bias": "_bias"}


def restore_weight(layer: PackedModule, state: dict[str, Any], prefix: str) -> None:
    if f"{prefix}{ModelOpt.weight_global_scale}" in state:
        raise _for_from_pretrained(f"{prefix}{ModelOpt.weight_global_scale}")
    codes = state.pop(f"{prefix}{CompressedTensors.codes}", None)
    if codes is None and f"{prefix}weight" in state:
        return
    if codes is not None:
        state[f"{prefix}weight"] = codes
    for name in _GLOBAL_SCALES:
        given, held = state.get(prefix + name), getattr(layer, name, None)
        is_own_shape = held is not None and held.shape == (1,)
        if given is not None and (codes is not None or (given.shape == (1,) and not is_own_shape)):
            state[prefix + name] = _factor(prefix + name, given, held, codes is not None)


def restore_experts(experts: "Experts", state: dict[str, Any], prefix: str) -> None:
    """A shard may hold only some of the experts, so the rest keep what they have."""
    own = tuple(f"{prefix}{name}." for name, _ in experts.named_children())
    saved = [key for key in state if key.startswith(prefix) and not key.startswith(own)]
    places = _places(experts) if saved else {}
    for key in saved:
        if (place := places.get(key.removeprefix(prefix))) is None:
            if "lora_" in key:
                raise adapter_on_experts(key)
            if getattr(state[key], "dtype", None) == torch.uint8:
                raise _for_from_pretrained(key)
            continue
        name, where = place
        owner, _, own_name = name.rpartition(".")
        held = experts.get_submodule(owner).state_dict()[own_name]
        if held.is_meta or type(held) is not Tensor:
            raise _for_from_pretrained(key)
        if prefix + name not in state:
            state[prefix + name] = held.clone()
        _write(key, state.pop(key), state[prefix + name][where], name.endswith("global_scale"))


def _places(experts: "Experts") -> dict[str, tuple[str, Any]]:
    """For each saved name, the tensor of the state that holds it, and where."""
    places: dict[str, tuple[str, Any]] = {}
    for own, projection in experts.named_modules():
        if not isinstance(projection, PackedModule):
            continue
        is_fp4 = projection.format in FORMATS
        saved_names = _SAVED_NAMES if is_fp4 else _SAVED_NAMES | {"weight": "weight"}
        held = [name for name in saved_names if getattr(projection, name, None) is not None]
        for name in set(held) & set(_STACK_ENDINGS) if is_fp4 and own in STACKS else ():
            places[STACKS[own] + _STACK_ENDINGS[name]] = f"{own}.{name}", slice(None)
        for part, (owner, rows) in experts._parts().items():
            for expert in range(experts.num_experts) if owner is projection else ():
                for layer in (PARTS[part], NUMBERED_PARTS[part]):
                    for name in held:
                        saved = f"{expert}.{layer}.{saved_names[name]}"
                        places[saved] = f"{own}.{name}", (expert, rows)
    return places


def _write(key: str, given: Tensor, place: Tensor, is_global_scale: bool) -> None:
    if is_global_scale:
        place.copy_(_factor(key, given, place, is_saved_form=True))
        return
    if key.endswith(gpt_oss.CODES):
        given = given.flatten(2)
    if given.shape != place.shape or (place.itemsize == 1) != (given.itemsize == 1):
        raise ValueError(
            f"{key} must fill {place.dtype} {list(place.shape)}, "
            f"got {given.dtype} {list(given.shape)}"
        )
    place.copy_(given.view(torch.uint8) if given.itemsize == 1 else given)


def _factor(key: str, divisor: Tensor, held: Tensor | None, is_saved_form: bool) -> Tensor:
    """Two reciprocals can lose an ulp, so a scale that has not changed is kept as it is."""
    if held is not None and _is_reciprocal(divisor, held):
        return held
    if not is_saved_form:
        raise ValueError(
            f"{key} comes with no codes, so it may be a checkpoint's, which divides, or a layer's, "
            "which multiplies; load all of a checkpoint's shards at once, or give a 0-D factor"
        )
    return divisor.float().reciprocal()


def _is_reciprocal(divisor: Tensor, factor: Tensor) -> bool:
    if factor.is_meta or divisor.numel() != 1:
        return False
    return bool((factor.reciprocal() == divisor.item()).all())


def adapter_on_experts(target: str) -> ValueError:
    return ValueError(
        f"the adapter holds {target}, but its config puts no such LoRA on those packed experts; "
        "a LoRA on experts takes no dropout, bias or DoRA, and covers all of a layer's experts"
    )


def _for_from_pretrained(key: str) -> ValueError:
    return ValueError(
        f"{key} is in a checkpoint's form that this module cannot take as its state; "
        "load the folder with from_pretrained"
    )
