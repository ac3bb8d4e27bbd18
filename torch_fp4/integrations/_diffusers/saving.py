"""Saves a model with packed layers in compressed-tensors' format, through diffusers' own method."""

import copy
import dataclasses
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from diffusers.configuration_utils import FrozenDict
from safetensors import SafetensorError
from torch import Tensor

from torch_fp4._checkpoints.checkpoint import Checkpoint
from torch_fp4._checkpoints.exporters import compressed_tensors, convention_of
from torch_fp4._checkpoints.exporters.compressed_tensors import Group
from torch_fp4._checkpoints.folder import CONFIG
from torch_fp4._checkpoints.staging import staged
from torch_fp4._checkpoints.stored import Stored
from torch_fp4._models.names import unwrapped
from torch_fp4._models.selection import is_linear
from torch_fp4.integrations._diffusers import plan
from torch_fp4.integrations._diffusers.architecture import blank_model
from torch_fp4.integrations._diffusers.quantizer import Quantizer
from torch_fp4.integrations._group_offloading import check_no_group_on_disk
from torch_fp4.nn import Linear
from torch_fp4.nn._fp8_linear import Fp8Linear

_logger = logging.getLogger("torch_fp4")
_STEM = "diffusion_pytorch_model"
# Without these, the name of a file of weights, or of their index, leaves its variant.
_NOT_VARIANT = re.compile(rf"^{_STEM}|-\d+-of-\d+|\.(safetensors|bin|index|json)\b")


@dataclasses.dataclass(frozen=True)
class Export:
    tensors: dict[str, Tensor]
    settings: dict[str, Any]


def save(method: Callable[..., Any], model: Any, save_directory: Any, **options: Any) -> Any:
    """`method` is diffusers' `save_pretrained`."""
    exported = export(model, Path(save_directory), options)
    if not options.get("is_main_process", True):
        return None
    if any(isinstance(each, Linear) and each.quantize_x for each in model.modules()):
        _logger.warning("Load the saved model with Fp4Config(quantize_x=True) to run it as now")
    # diffusers saves a twin, which shares only the layers.
    twin = copy.copy(model)
    twin._internal_dict = FrozenDict({**model.config, "quantization_config": exported.settings})
    twin.state_dict = lambda: exported.tensors
    if options.get("push_to_hub"):
        return method(twin, save_directory, **options)
    try:
        with staged(save_directory, overwrite=True, replaces=(CONFIG, f"{_STEM}*")) as staging:
            return method(twin, str(staging), **options)
    except SafetensorError as error:
        raise OSError(f"the weights could not be written: {error}") from error


def export(model: Any, folder: Path, options: dict[str, Any]) -> Export:
    """What to write. It raises unless that would load again, and leaves `folder` usable."""
    _check_options(folder, options)
    _check_whole(model)
    kinds = Linear | Fp8Linear
    modules = {unwrapped(name): each for name, each in model.named_modules()}
    layers = {name: each for name, each in modules.items() if isinstance(each, kinds)}
    state = {unwrapped(name): each for name, each in model.state_dict().items()}
    tensors = {name: state[name] for name in state if name.rpartition(".")[0] not in layers}
    targets: dict[Group, list[str]] = {}
    for name, layer in layers.items():
        if isinstance(layer, Fp8Linear):
            tensors |= compressed_tensors.tensors_of_fp8(name, layer.fp8_weight())
        else:
            weight = layer._quantized()
            tensors |= compressed_tensors.tensors_of(name, weight, layer.input_global_scale)
        if layer.bias is not None:
            tensors[f"{name}.bias"] = layer.bias.detach()
        targets.setdefault(Group(layer.format, quantize_x=False), []).append(name)
    floats = [name for name, each in modules.items() if is_linear(each) and name not in layers]
    exported = Export(tensors, compressed_tensors.settings_of(targets, ignore=floats))
    try:
        _check_loads(model, exported)
    except ValueError as error:
        raise ValueError(f"model was not saved, as it would not load again: {error}") from None
    return exported


def _check_options(folder: Path, options: dict[str, Any]) -> None:
    if options.get("use_flashpack") or not options.get("safe_serialization", True):
        raise ValueError("a packed model is saved only as safetensors; leave that option alone")
    own = f".{options['variant']}" if options.get("variant") else ""
    for path in folder.glob(f"{_STEM}*"):
        if _NOT_VARIANT.sub("", path.name) != own:
            raise FileExistsError(
                f"{path} is another variant, which the packed model's {CONFIG} would not "
                "describe; move it, or choose another folder"
            )


def _check_whole(model: Any) -> None:
    if not isinstance(quantizer := getattr(model, "hf_quantizer", None), Quantizer | None):
        raise ValueError(f"model must have no other quantiser, got {type(quantizer).__name__}")
    if any(hasattr(each, "base_layer") for each in model.modules()):
        raise ValueError(
            "model must have no adapter; keep that with fuse_lora or save_lora_adapter, "
            "and call unload_lora_weights first"
        )
    if any(each.is_meta for each in (*model.parameters(), *model.buffers())):
        raise ValueError(
            "model must have its weights, got some offloaded or on the meta device; "
            "save it before offloading"
        )
    check_no_group_on_disk(model, "saving")


def _check_loads(model: Any, exported: Export) -> None:
    where = "the checkpoint"
    stored = {name: Stored.of(name, Path(where), each) for name, each in exported.tensors.items()}
    checkpoint = Checkpoint.of(where, stored, convention_of(exported.settings, CONFIG))
    weights = {name: plan.Weight(each) for name, each in plan.packed_layers_of(checkpoint).items()}
    if blank := blank_model(type(model), model.config, CONFIG):
        plan.check_plain(blank, checkpoint.plain, weights, where)
        plan.place_stored(blank, weights, quantize_x=False)
