"""Sorts a checkpoint's tensors into packed layers and plain ones, and refuses all others."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_fp4._checkpoints import scales
from torch_fp4._checkpoints.conventions import Convention
from torch_fp4._checkpoints.shards import Stored
from torch_fp4._formats import FORMATS, NVFP4, Format

_logger = logging.getLogger("torch_fp4")

_FLOAT_DTYPES = ("BF16", "F16", "F32", "F64")
CODE_DTYPES = ("U8", "F4")
SCALE_DTYPES = {"nvfp4": ("F8_E4M3", "U8"), "mxfp4": ("U8", "F8_E8M0")}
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


@dataclass(frozen=True)
class PackedLayer:
    format: Format
    codes: Stored
    scale: Stored
    # By the name that `nn.Linear` has for each.
    global_scales: dict[str, Stored]
    global_scales_divide: bool

    @property
    def shape(self) -> tuple[int, int]:
        rows, blocks = self.scale.shape
        return rows, blocks * self.format.block_size

    def read(self) -> dict[str, Tensor]:
        """The state of an `nn.Linear`, less its bias."""
        scale = self.scale.read().view(torch.uint8)
        scales.check_block_scales(str(self.scale), scale, self.format.name)
        state = {"weight": self.codes.read().view(torch.uint8), "weight_scale": scale}
        for name, stored in self.global_scales.items():
            value = stored.read().float().reshape(())
            scales.check_global_scale(str(stored), value)
            state[name] = value.reciprocal() if self.global_scales_divide else value
        return state


@dataclass(frozen=True)
class Contents:
    packed: dict[str, PackedLayer]  # by the layer's name
    plain: dict[str, Stored]  # by the tensor's name


def sort_tensors(tensors: Mapping[str, Stored], convention: Convention | None) -> Contents:
    """Reads no data, so a bad checkpoint is refused at once whatever its size."""
    plain, packed = dict(tensors), {}
    for name, stored in tensors.items():
        layer, _, own_name = name.rpartition(".")
        if convention and own_name == convention.codes and stored.dtype in CODE_DTYPES:
            packed[layer] = _take_layer(plain, layer, convention)

    cache_scales = [name for name in plain if convention and _own_name(name) in _CACHE_SCALES]
    for name in cache_scales:
        del plain[name]
    # A layer's weight says more of its scheme than its scales do.
    for name in sorted(plain, key=lambda name: (_own_name(name) != "weight", name)):
        _check_plain(plain[name], packed, convention)
    if cache_scales:
        _logger.warning(
            "The key-value cache is not quantised, so %s and its like go unused", cache_scales[0]
        )
    return Contents(packed, plain)


def _own_name(name: str) -> str:
    return name.rpartition(".")[2]


def _take_layer(tensors: dict[str, Stored], layer: str, convention: Convention) -> PackedLayer:
    codes = tensors.pop(f"{layer}.{convention.codes}")
    scale = take_scale(tensors, f"{layer}.weight_scale", codes)
    format = _format_of(codes, scale)
    global_scales = {}
    if format is NVFP4:
        if convention.weight_global_scale is None:
            raise ValueError(f"{scale} is for nvfp4; of {convention.name} only mxfp4 is supported")
        name = f"{layer}.{convention.weight_global_scale}"
        global_scales["weight_global_scale"] = take_scale(tensors, name, codes)
        if calibrated := tensors.pop(f"{layer}.{convention.input_global_scale}", None):
            global_scales["input_global_scale"] = calibrated
    for stored in global_scales.values():
        check_one_float(stored)
    return PackedLayer(format, codes, scale, global_scales, convention.global_scales_divide)


def take_scale(tensors: dict[str, Stored], name: str, codes: Stored) -> Stored:
    if name not in tensors:
        raise ValueError(f"{codes} is packed, but its scale {name} is missing")
    return tensors.pop(name)


def check_one_float(stored: Stored) -> None:
    if stored.dtype not in _FLOAT_DTYPES or any(size != 1 for size in stored.shape):
        raise ValueError(f"{stored} must be one float, got {describe(stored)}")


def _format_of(codes: Stored, scale: Stored) -> Format:
    if len(codes.shape) != 2:
        raise ValueError(f"{codes} must have 2 dimensions, got {describe(codes)}")
    # The header of a 4-bit tensor counts elements, not bytes.
    rows, k = codes.shape[0], codes.shape[1] * (1 if codes.dtype == "F4" else 2)
    shapes = {name: (rows, k / format.block_size) for name, format in FORMATS.items()}
    for name, shape in shapes.items():
        if scale.shape == shape and scale.dtype in SCALE_DTYPES[name]:
            return FORMATS[name]
    expected = (
        f"{SCALE_DTYPES[name][0]} [{rows}, {shapes[name][1]:g}] ({name})" for name in shapes
    )
    raise ValueError(f"{scale} must be {' or '.join(expected)}, got {describe(scale)}")


def _check_plain(
    stored: Stored, packed: Mapping[str, PackedLayer], convention: Convention | None
) -> None:
    layer, _, own_name = stored.name.rpartition(".")
    if own_name == "pre_quant_scale":
        raise ValueError(f"{stored} is AWQ's scale for the layer's input, which is not supported")
    if layer in packed and own_name != "bias":
        raise ValueError(f"{stored} is no part of a plain {packed[layer].format.name} layer")
    is_stack = layer.endswith(".experts") and stored.dtype in CODE_DTYPES
    is_narrow = stored.dtype.startswith("F") or own_name == "weight" or is_stack
    if own_name in _QUANTISATION_TENSORS or (is_narrow and stored.dtype not in _FLOAT_DTYPES):
        cause = (
            "a layer that is neither float nor packed NVFP4 or MXFP4, which is not supported"
            if convention
            else "a quantised layer, but the config has no quantization_config"
        )
        raise ValueError(f"{stored} ({describe(stored)}) belongs to {cause}")


def describe(stored: Stored) -> str:
    return f"{stored.dtype} {list(stored.shape)}"
