"""Our entry in transformers' table of quantisers. Every way of loading and saving passes here.

A load runs one way: `Checkpoint` sorts the files' tensors into layers, `plan_loading` swaps packed
modules into the empty model, and transformers' loader fills it, asking `sources` for those modules.
"""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer

from torch_fp4._checkpoints.checkpoint import Checkpoint
from torch_fp4._checkpoints.folder import CONFIG, Folder
from torch_fp4._models.quantization import leave_float_fast_paths
from torch_fp4._private_names.transformers import get_device
from torch_fp4.integrations._guards.wrapping import holds_packed
from torch_fp4.integrations._recipe_config import METHOD, asks_for_quantizing
from torch_fp4.integrations._transformers.config import Fp4Config, Request
from torch_fp4.integrations._transformers.export import export
from torch_fp4.integrations._transformers.fit import module_of
from torch_fp4.integrations._transformers.mamba import keep_float_path_of_dt_proj
from torch_fp4.integrations._transformers.plan import plan_loading
from torch_fp4.integrations._transformers.rotations import Rotations
from torch_fp4.integrations._transformers.savable import (
    check_whole,
    choose_names,
    drop_draft_layers,
)
from torch_fp4.integrations._transformers.sources import Source, with_sources
from torch_fp4.nn._experts import say_that_experts_are_weight_only
from torch_fp4.nn._precision import set_precision

_logger = logging.getLogger("torch_fp4")


@dataclass(frozen=True)
class _Load:
    checkpoint: Checkpoint
    request: Request
    sources: list[Source]
    rotations: Rotations
    shapes: dict[str, torch.Size]
    may_use_disk: bool
    marks: dict[str, str] = field(default_factory=dict)


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    quantization_config: Fp4Config | Request
    _load: _Load | None = None  # only while a model loads
    _device_map: dict[str, Any] | None = None

    def __init__(self, quantization_config: Fp4Config | Request, **_: Any) -> None:
        # To transformers this is a float checkpoint, as it sees none of the packed tensors. It then
        # casts the others as usual, and reads none ahead.
        super().__init__(quantization_config, pre_quantized=False)

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if isinstance(device_map, dict):  # "auto" comes again once it is planned
            self._device_map = device_map

    def _process_model_before_weight_loading(
        self,
        model: PreTrainedModel,
        checkpoint_files: list[str] | None = None,
        device_map: Any = None,
        **_: Any,
    ) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError(
                "transformers' tp_plan and distributed_config cannot split packed layers; pass "
                "device_mesh and parallel_plan to torch_fp4.from_pretrained"
            )
        request = Request.of(self.quantization_config)
        checkpoint = request.checkpoint or _open(checkpoint_files)
        if checkpoint.convention and not checkpoint.is_fp8 and _means_to_quantize(request):
            _logger.warning(
                "%s is quantised already, so of Fp4Config only quantize_x and precision apply",
                checkpoint.name,
            )
        sources, rotations = plan_loading(model, checkpoint, request)
        shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        may_use_disk = isinstance(device_map, str) or "disk" in (device_map or {}).values()
        self._load = _Load(checkpoint, request, sources, rotations, shapes, may_use_disk)

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        if (load := self._load) is None:
            return weight_conversions
        floats = load.checkpoint.plain if load.may_use_disk else ()
        return with_sources(weight_conversions, load.sources, self._read, floats, load.marks)

    def _read(self, source: Source) -> dict[str, Tensor]:
        tensors = source.read(self._device_of(source.targets[0]))
        return {
            name: tensor if tensor.is_meta else tensor.to(self._device_of(name))
            for name, tensor in tensors.items()
        }

    def _device_of(self, name: str) -> Any:
        assert self._load
        if self._load.request.device is not None:
            return self._load.request.device
        return get_device(self._device_map, name, valid_torch_device=True)

    def postprocess_model(self, model: PreTrainedModel, **_: Any) -> None:
        load = self._load
        assert load
        load.marks.clear()
        # Given a quantiser, transformers 5.17 takes what its converters make in any shape.
        for name, tensor in model.state_dict().items():
            if tensor.shape != (expected := load.shapes.get(name, tensor.shape)):
                raise ValueError(
                    f"{name} has shape {list(tensor.shape)} in {load.checkpoint.name}, "
                    f"where {CONFIG} implies {list(expected)}"
                )
        _find_tied_weights_on_disk(model)
        load.rotations.attach(self._device_of)
        if load.sources:
            leave_float_fast_paths(model)
        set_precision(model, load.request.precision)
        if load.request.quantize_x:
            say_that_experts_are_weight_only(model)
        _forget_loading(model)
        attach_quantizer(model)
        if (convention := load.checkpoint.convention) and holds_packed(model):
            # For a user who writes the config back into the checkpoint's folder.
            method = {"quant_method": convention.methods[0]}
            model.config.quantization_config = method | dict(convention.settings)

    def get_state_dict_and_metadata(
        self, model: PreTrainedModel
    ) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False) or not holds_packed(model):
            return None, {}  # transformers then saves the adapter alone, or a float model
        check_whole(model)
        tensors, settings = export(model)
        choose_names(model, tensors, settings)
        # Only now is it known what the layers are; the config is written just after this call.
        model.config.quantization_config = settings
        drop_draft_layers(model)
        return tensors, {}

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def attach_quantizer(model: PreTrainedModel) -> None:
    """Leaves a packed model in the same state whether it was loaded or quantised in place."""
    if getattr(model, "hf_quantizer", None) is not None or not holds_packed(model):
        return
    model.hf_quantizer = Quantizer(Request())  # type: ignore[assignment]
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            # This tells attention code not to take a weight's dtype for that of the activations.
            part.config._is_quantized = True
    keep_float_path_of_dt_proj(model)
    # Of the flags by which PEFT knows a quantised model, this one has no other effect.
    model.hqq_quantized = True  # type: ignore[assignment]


def _means_to_quantize(request: Request) -> bool:
    """An `Fp4Config` does, unless all that it sets is how to run."""
    if request.recipe is None:
        return False
    says_how_to_run = request.quantize_x or request.precision != "exact"
    return asks_for_quantizing(request.recipe) or not says_how_to_run


def _find_tied_weights_on_disk(model: PreTrainedModel) -> None:
    """transformers lists a tied weight as offloaded only if it stays in the checkpoint's file."""
    for tied, source in model.all_tied_weights_keys.items():
        hook = getattr(module_of(model, tied), "_hf_hook", None)
        offloaded = getattr(getattr(hook, "weights_map", None), "dataset", None)
        if source in (index := getattr(offloaded, "index", {})):
            index.setdefault(tied, index[source])


def _forget_loading(model: PreTrainedModel) -> None:
    """A request keeps the checkpoint's files open."""
    for config in (getattr(part, "config", None) for part in model.modules()):
        if isinstance(getattr(config, "quantization_config", None), Fp4Config | Request):
            delattr(config, "quantization_config")
    # With `is_quantized`, transformers refuses `.half()` and `.float()`, which our layers survive.
    del model.hf_quantizer, model.is_quantized


def _open(checkpoint_files: list[str] | None) -> Checkpoint:
    if not checkpoint_files:
        raise ValueError(
            "Fp4Config needs a checkpoint's files; load a state_dict, then call quantize_model"
        )
    files = [Path(each) for each in checkpoint_files]
    return Checkpoint.open(Folder(str(files[0].parent), files[0].parent), files=files)
