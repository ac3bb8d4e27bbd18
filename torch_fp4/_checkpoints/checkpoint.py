"""`Checkpoint`: a model's tensors, sorted into layers by how they are stored."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch_fp4._checkpoints.convention import Convention
from torch_fp4._checkpoints.exporters import convention_of, settings_in
from torch_fp4._checkpoints.exporters.modelopt import ModelOpt
from torch_fp4._checkpoints.folder import CONFIG, MODELOPT_CONFIG, Folder
from torch_fp4._checkpoints.layers import Layer, OtherLayer
from torch_fp4._checkpoints.shards import open_shards
from torch_fp4._checkpoints.stored import CODE_DTYPES, FLOAT_DTYPES, Stored

_logger = logging.getLogger("torch_fp4")

_CACHE_SCALES = {"k_scale", "v_scale", "q_scale", "prob_scale", "k_zero_point", "v_zero_point"}
_QUANTISATION_TENSORS = {
    "input_global_scale",
    "input_scale",
    "pre_quant_scale",
    "qweight",
    "weight_global_scale",
    "weight_packed",
    "weight_scale",
    "weight_scale_2",
    "weight_scale_inv",
    "weight_zero_point",
}


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """Only headers are read, so a bad checkpoint is refused at once whatever its size."""

    name: str
    convention: Convention | None  # None if it declares no quantisation
    layers: dict[str, Layer]  # the quantised ones, by their names in the files
    plain: dict[str, Stored]  # float weights, and every bias
    unused: dict[str, Stored]  # scales of a key-value cache

    @classmethod
    def open(
        cls, folder: Folder, *, files: Iterable[Path] | None = None, mapped: bool = False
    ) -> "Checkpoint":
        """`files` are its shards, if the caller has chosen them. `open_shards` has `mapped`."""
        convention = read_convention(folder)
        return cls.of(folder.name, open_shards(folder, files, mapped=mapped), convention)

    @classmethod
    def of(
        cls, name: str, tensors: Mapping[str, Stored], convention: Convention | None
    ) -> "Checkpoint":
        plain, unused = dict(tensors), {}
        layers: dict[str, Layer] = {}
        if convention:
            layers |= convention.take_layers(plain)
            unused = {key: plain.pop(key) for key in list(plain) if _is_cache_scale(plain[key])}
        others: dict[str, list[Stored]] = {}
        # A layer's weight says more of its scheme than its scales do.
        for stored in sorted(plain.values(), key=lambda each: each.own_name != "weight"):
            if stored.owner in layers and stored.own_name != "bias":
                _refuse_in_packed_layer(stored, layers[stored.owner])
            if _is_quantised(stored):
                others.setdefault(stored.owner, []).append(plain.pop(stored.name))
        layers |= {owner: OtherLayer(held) for owner, held in others.items()}
        return cls(name, convention, layers, plain, unused)

    def scheme_of(self, layer: str) -> str:
        """One of "nvfp4", "mxfp4" and "float", or the dtype of another layer, as "f8_e4m3"."""
        return self.layers[layer].scheme if layer in self.layers else "float"

    @property
    def tensors(self) -> list[Stored]:
        quantised = (each for layer in self.layers.values() for each in layer.tensors)
        return [*quantised, *self.plain.values(), *self.unused.values()]

    def check_supported(self) -> None:
        """Refuses all that our layers could not run as the exporter meant."""
        for layer in self.layers.values():
            if isinstance(layer, OtherLayer):
                cause = (
                    "a layer that is neither float nor packed NVFP4 or MXFP4, "
                    "which is not supported"
                    if self.convention
                    else "a quantised layer, but the config has no quantization_config"
                )
                first = layer.tensors[0]
                raise ValueError(f"{first} ({first.header}) belongs to {cause}")
        if self.convention:
            self.convention.check_supported()
            if not self.layers:
                raise ValueError(
                    f"{self.convention.where} declares FP4, but no layer is stored packed"
                )
        if first_unused := next(iter(self.unused), None):
            _logger.warning(
                "The key-value cache is not quantised, so %s and its like go unused", first_unused
            )

    def __deepcopy__(self, memo: Any) -> "Checkpoint":
        return self  # it never changes, and its open files cannot be copied


def read_convention(folder: Folder) -> Convention | None:
    """None for a checkpoint that declares no quantisation."""
    settings, where = settings_in(folder.read_config()), str(folder.path / CONFIG)
    convention = None if settings is None else convention_of(settings, where)
    if not (isinstance(convention, ModelOpt | None) and folder.has(MODELOPT_CONFIG)):
        return convention
    # ModelOpt has a file of its own. Newer exports repeat most of it in the config.
    own_file = str(folder.path / MODELOPT_CONFIG)
    own = folder.read_json(MODELOPT_CONFIG).get("quantization", {})
    if convention is None:
        return convention_of(own, own_file)
    merged = (own if isinstance(own, dict) else {}) | settings
    return ModelOpt(merged, f"{where} or {own_file}")


def _is_cache_scale(stored: Stored) -> bool:
    return stored.own_name in _CACHE_SCALES


def _is_quantised(stored: Stored) -> bool:
    is_stack = stored.owner.endswith(".experts") and stored.dtype in CODE_DTYPES
    is_weight = stored.dtype.startswith("F") or stored.own_name == "weight" or is_stack
    is_narrow = is_weight and stored.dtype not in FLOAT_DTYPES
    return is_narrow or stored.own_name in _QUANTISATION_TENSORS


def _refuse_in_packed_layer(stored: Stored, layer: Layer) -> None:
    if stored.own_name == "pre_quant_scale":
        raise ValueError(f"{stored} is AWQ's scale for the layer's input, which is not supported")
    raise ValueError(f"{stored} is no part of a plain {layer.scheme} layer")
