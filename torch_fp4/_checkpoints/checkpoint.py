"""`Checkpoint`: a model's tensors, sorted into layers by how they are stored."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch_fp4._checkpoints.convention import Convention
from torch_fp4._checkpoints.experts import STACKS
from torch_fp4._checkpoints.exporters import convention_of, settings_in
from torch_fp4._checkpoints.exporters.modelopt import ModelOpt
from torch_fp4._checkpoints.folder import CONFIG, MODELOPT_CONFIG, Folder
from torch_fp4._checkpoints.fp8 import Fp8Layer, Fp8Stack, take_fp8_layers
from torch_fp4._checkpoints.layers import Layer, OtherLayer
from torch_fp4._checkpoints.shards import open_shards
from torch_fp4._checkpoints.stored import CODE_DTYPES, FLOAT_DTYPES, Stored
from torch_fp4._checkpoints.transforms import ATTENTION_TENSOR_NAME, TENSOR_NAME, transforms_in

_logger = logging.getLogger("torch_fp4")

_CACHE_SCALES = {"k_scale", "v_scale", "q_scale", "prob_scale", "k_zero_point", "v_zero_point"}
# Some models have parameters of these names, so they are a quantiser's only in a linear layer.
_CACHE_TENSORS_OF_A_LAYER = {"k_bias", "v_bias", "output_scale"}
# What calibration leaves in a layer's quantiser modules. The stored scales already include it.
_CALIBRATION_TENSOR = re.compile(r"_quantizer\.(\d+\.)?_?(\w*amax|scale|bias_value)$")
_AWQ_SCALE = "pre_quant_scale"
_QUANTISATION_TENSORS = {
    "input_global_scale",
    "input_scale",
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
    unused: dict[str, Stored]  # what quantises a key-value cache or x in FP8, and layers set aside
    transforms: dict[str, Stored] = field(default_factory=dict)  # rotations at run time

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
        plain, unused, transforms = dict(tensors), {}, {}
        layers: dict[str, Layer] = {}
        if convention:
            layers |= convention.take_layers(plain)
            layers |= take_fp8_layers(plain)
            linear = {*layers, *(each.owner for each in plain.values() if _is_matrix(each))}
            transforms = {key: plain.pop(key) for key in list(plain) if _is_transform(key, linear)}
            unused = {key: plain.pop(key) for key in list(plain) if _is_unused(plain[key], linear)}
        others: dict[str, list[Stored]] = {}
        # A layer's weight says more of its scheme than its scales do.
        for stored in sorted(plain.values(), key=lambda each: each.own_name != "weight"):
            if stored.owner in layers and stored.own_name != "bias":
                _refuse_in_packed_layer(stored, layers[stored.owner])
            if _is_quantised(stored):
                others.setdefault(stored.owner, []).append(plain.pop(stored.name))
        layers |= {owner: OtherLayer(held) for owner, held in others.items()}
        return cls(name, convention, layers, plain, unused, transforms)

    def scheme_of(self, layer: str) -> str:
        """ "nvfp4", "mxfp4", one of `fp8`'s formats, "float", or another layer's dtype, as "i8"."""
        return self.layers[layer].scheme if layer in self.layers else "float"

    @property
    def tensors(self) -> list[Stored]:
        quantised = (each for layer in self.layers.values() for each in layer.tensors)
        return [*quantised, *self.plain.values(), *self.unused.values(), *self.transforms.values()]

    @property
    def is_fp8(self) -> bool:
        """Whether FP8 is all the quantisation that it has."""
        kinds = {type(each) for each in self.layers.values()}
        return bool(kinds) and kinds <= {Fp8Layer, Fp8Stack}

    def without(self, names: Iterable[str]) -> "Checkpoint":
        """With these layers' tensors among the unused."""
        layers = dict(self.layers)
        aside = {each.name: each for name in names for each in layers.pop(name).tensors}
        transforms = dict(self.transforms)
        for key, stored in self.transforms.items():
            if (layer := stored.owner.rpartition(".")[0]) in self.layers and layer not in layers:
                aside[key] = transforms.pop(key)
        return replace(self, layers=layers, unused=self.unused | aside, transforms=transforms)

    def as_float(self) -> "Checkpoint":
        """An FP8 checkpoint as a float one, whose weights are expanded as they are read."""
        assert self.convention
        self.convention.check_supported()
        if self.transforms or transforms_in(self.convention.settings):
            raise ValueError(
                f"{self.name} has rotations at run time (transform_config), so it cannot be "
                "quantised again"
            )
        layers = [each for each in self.layers.values() if isinstance(each, Fp8Layer | Fp8Stack)]
        plain = self.plain | {each.codes.name: each.as_float() for each in layers}
        unused = self.unused | {each.scale.name: each.scale for each in layers}
        return Checkpoint(self.name, None, {}, plain, unused)

    def check_supported(self) -> None:
        """Refuses all that our layers could not run as the exporter meant."""
        for layer in self.layers.values():
            if isinstance(layer, OtherLayer):
                _refuse_awq_scale(first := layer.tensors[0])
                cause = (
                    "a layer that is neither float nor packed NVFP4 or MXFP4, "
                    "nor E4M3 with a scale, which is not supported"
                    if self.convention
                    else "a quantised layer, but the config has no quantization_config"
                )
                raise ValueError(f"{first} ({first.header}) belongs to {cause}")
        for stored in self.plain.values():
            for name in _layers_around(stored):
                if name in self.layers and not _CALIBRATION_TENSOR.search(stored.name):
                    _refuse_in_packed_layer(stored, self.layers[name])
        if self.convention:
            self.convention.check_supported()
            if self.is_fp8:
                raise ValueError(
                    f"{self.name} has FP8 layers and no FP4 ones; load it with transformers, or "
                    "pass quantization_config=Fp4Config() to quantise it as it loads"
                )
            if not self.layers:
                raise ValueError(
                    f"{self.convention.where} declares FP4, but no layer is stored packed"
                )
        of_cache = _CACHE_SCALES | _CACHE_TENSORS_OF_A_LAYER
        names = (name for name, each in self.unused.items() if each.own_name in of_cache)
        if first_unused := next(names, None):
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
    merged = (own if isinstance(own, dict) else {}) | dict(convention.settings)
    return ModelOpt(merged, f"{where} or {own_file}")


def _is_matrix(stored: Stored) -> bool:
    return stored.own_name == "weight" and len(stored.shape) == 2


def _is_transform(name: str, linear_layers: Collection[str]) -> bool:
    """A model's own module may have such a name too, but not within a linear layer."""
    match = TENSOR_NAME.fullmatch(name)
    return bool(match and match["layer"] in linear_layers)


def _is_unused(stored: Stored, linear_layers: Collection[str]) -> bool:
    """NVFP4 layers have taken their input scales, so one that is left is for x in FP8."""
    if stored.own_name in (*_CACHE_TENSORS_OF_A_LAYER, "input_scale"):
        return stored.owner in linear_layers
    is_of_stack = stored.name.removesuffix("_input_scale") in linear_layers
    is_of_cache = stored.own_name in _CACHE_SCALES or ATTENTION_TENSOR_NAME.fullmatch(stored.name)
    return is_of_stack or bool(is_of_cache)


def _is_quantised(stored: Stored) -> bool:
    is_stack = stored.owner.endswith(".experts") and stored.dtype in CODE_DTYPES
    is_weight = stored.dtype.startswith("F") or stored.own_name == "weight" or is_stack
    is_narrow = is_weight and stored.dtype not in FLOAT_DTYPES
    return is_narrow or stored.own_name in _QUANTISATION_TENSORS or stored.name.endswith(_AWQ_SCALE)


def _layers_around(stored: Stored) -> Iterator[str]:
    """Layers that it would be in, at any depth. A stack's tensors begin with the stack's name."""
    parts = stored.name.split(".")
    for depth, part in enumerate(parts):
        if part != "bias":
            yield ".".join(parts[:depth])
        for stack in STACKS.values():
            if part.startswith(f"{stack}_") and part != f"{stack}_bias":
                yield ".".join([*parts[:depth], stack])


def _refuse_awq_scale(stored: Stored) -> None:
    if stored.name.endswith(_AWQ_SCALE):
        raise ValueError(
            f"{stored} is AWQ's scale for x, which only ModelOpt's FP4 layers may have, "
            f"as LAYER.{_AWQ_SCALE}"
        )


def _refuse_in_packed_layer(stored: Stored, layer: Layer) -> None:
    _refuse_awq_scale(stored)
    raise ValueError(f"{stored} is no part of a plain {layer.scheme} layer")
