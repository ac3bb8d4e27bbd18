"""Our entry in diffusers' table of quantisers, for folders and for single files."""

import logging
from pathlib import Path
from typing import Any

import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.quantizers.base import DiffusersQuantizer
from torch import Tensor

from torch_fp4._checkpoints.checkpoint import Checkpoint
from torch_fp4._checkpoints.folder import Folder
from torch_fp4._checkpoints.stored import Stored
from torch_fp4._models.quantization import leave_float_fast_paths
from torch_fp4._private_names.diffusers import determine_param_device
from torch_fp4.integrations._diffusers import plan
from torch_fp4.integrations._diffusers.config import Fp4Config
from torch_fp4.integrations._diffusers.single_file import FileRequest
from torch_fp4.integrations._recipe_config import asks_for_quantizing, recipe_of
from torch_fp4.nn._precision import set_precision

_logger = logging.getLogger("torch_fp4")


class Quantizer(DiffusersQuantizer):
    use_keep_in_fp32_modules = True
    quantization_config: Any

    def __init__(self, quantization_config: Fp4Config | FileRequest, **options: Any) -> None:
        self._file = None
        if isinstance(quantization_config, FileRequest):
            self._file, quantization_config = quantization_config, quantization_config.config
        super().__init__(quantization_config, **options)
        self._device_map: Any = {"": self._file.device} if self._file else None
        self._checkpoint: Checkpoint | None = None
        self._keys: list[str] = []
        self._sources: list[plan.Source] = []

    def update_torch_dtype(self, torch_dtype: torch.dtype | None) -> torch.dtype:
        self._dtype = torch_dtype or torch.get_default_dtype()
        return self._dtype

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        if isinstance(device_map, dict):  # "auto" comes again once it is planned
            self._device_map = device_map

    def maybe_update_loaded_keys(
        self, loaded_keys: list[str], checkpoint_files: list[str]
    ) -> list[str]:
        files = [Path(each) for each in checkpoint_files]
        folder = Folder(str(files[0].parent), files[0].parent)
        self._checkpoint = Checkpoint.open(folder, files=files, mapped=True)
        return self._keys  # filled once there is a model

    def _process_model_before_weight_loading(
        self, model: Any, state_dict: dict[str, Tensor] | None = None, **_: Any
    ) -> None:
        """A single file comes as `state_dict`, under the model's names by now."""
        if state_dict is None:
            assert self._checkpoint
            layers = plan.packed_layers_of(self._checkpoint)
            where, plain = self._checkpoint.name, self._checkpoint.plain
            weights = {name: plan.Weight(layer) for name, layer in layers.items()}
        else:
            assert self._file
            where, weights = self._file.name, self._file.take_weights(state_dict)
            plain = {key: Stored.of(key, Path(where), each) for key, each in state_dict.items()}

        plan.check_plain(model, plain, weights, where)
        recipe = recipe_of(self.quantization_config)
        if weights:
            if asks_for_quantizing(recipe):
                _logger.warning(
                    "%s is quantised already, so of Fp4Config only quantize_x, precision and "
                    "layout apply",
                    where,
                )
            self._sources += plan.place_stored(model, weights, recipe.quantize_x)
        else:
            self._sources += plan.place_quantized(
                model, plain, recipe, self._dtype, self._device_of
            )
        self._keys += dict.fromkeys([*plain, *model.state_dict()])
        if state_dict is not None:
            for source in self._sources:
                state_dict.update(source.read())

    def _device_of(self, layer: str) -> Any:
        device = determine_param_device(f"{layer}.weight", self._device_map)
        return "cpu" if device == "disk" else device

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """A layer may lie in several shards, and arrives with the one that has its weight."""
        taken = {name for source in self._sources for name in source.stored}
        state = {name: tensor for name, tensor in state_dict.items() if name not in taken}
        for source in self._sources:
            if source.stored[0] in state_dict:
                state |= source.read()
        return state

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        self._file, self._checkpoint, self._keys, self._sources = None, None, [], []
        leave_float_fast_paths(model)
        set_precision(model, self.quantization_config.precision)
        # Saving says afresh what the layers are.
        config = {key: each for key, each in model.config.items() if key != "quantization_config"}
        model._internal_dict = FrozenDict(config)
        # With these, diffusers refuses casts, which our layers survive.
        del model.is_quantized, model.quantization_method

    @property
    def supports_parallel_loading(self) -> bool:
        return False

    @property
    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True
