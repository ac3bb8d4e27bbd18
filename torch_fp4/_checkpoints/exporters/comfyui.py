"""ComfyUI's single files: ModelOpt's names, with the high nibble first and blocked scales.

No `quant_method` names them. Their settings map each marked layer to what its mark says.
"""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

from torch_fp4 import layouts
from torch_fp4._checkpoints.convention import Convention
from torch_fp4._checkpoints.exporters.modelopt import ModelOpt
from torch_fp4._checkpoints.layers import PackedLayer
from torch_fp4._checkpoints.stored import SCALE_DTYPES, Stored, take_scale
from torch_fp4._formats import BLOCKED, NVFP4

_HEADER_MARKS = "_quantization_metadata"
_TENSOR_MARK = "comfy_quant"
_WEIGHT_ONLY = "full_precision_matrix_mult"
# Its MXFP8 is not among these, as it has blocked scales that would pass for rows.
_FORMATS = (NVFP4.name, "float8_e4m3fn")
# A mark has a few dozen bytes.
_MAX_MARK_BYTES = 2**16


class ComfyUi(Convention):
    methods = ("comfyui",)
    known_settings = ("layers",)
    codes = ModelOpt.codes
    weight_global_scale = ModelOpt.weight_global_scale
    input_global_scale = ModelOpt.input_global_scale

    @property
    def is_high_nibble_first(self) -> bool:
        return True

    def is_weight_only(self, layer: str) -> bool:
        return bool(self.settings["layers"].get(layer, {}).get(_WEIGHT_ONLY))

    def _unsupported(self) -> Iterator[str]:
        for layer, mark in self.settings["layers"].items():
            if mark["format"] not in _FORMATS:
                yield f"format {mark['format']!r} in {layer}"
            for key, value in mark.items():
                if value and key not in ("format", _WEIGHT_ONLY):
                    yield f"{key} = {value!r} in {layer}"

    def _take_layer(self, tensors: dict[str, Stored], layer: str) -> PackedLayer:
        codes = tensors[f"{layer}.{self.codes}"]
        scale = take_scale(tensors, f"{layer}.weight_scale", codes)
        shape = row_scale_shape(codes)
        padded = BLOCKED.padded(*shape)
        if scale.shape != padded or scale.dtype not in SCALE_DTYPES[NVFP4.name]:
            raise ValueError(
                f"{scale} must be F8_E4M3 {list(padded)} in ComfyUI's layout, got {scale.header}"
            )
        tensors[scale.name] = dataclasses.replace(
            scale, shape=shape, read=lambda: layouts.to_row(scale.read(), BLOCKED.name, *shape)
        )
        return super()._take_layer(tensors, layer)


def row_scale_shape(codes: Stored) -> tuple[int, int]:
    if len(codes.shape) != 2 or 0 in codes.shape:
        raise ValueError(f"{codes} must be a matrix with elements, got {codes.header}")
    k = codes.shape[1] * (1 if codes.dtype == "F4" else 2)
    return codes.shape[0], k // NVFP4.block_size


def take_marks(
    tensors: dict[str, Stored], metadata: Mapping[str, str], where: str
) -> dict[str, Any]:
    """Each marked layer's settings, from the header and from tensors, which leave `tensors`."""
    marks = {}
    if _HEADER_MARKS in metadata:
        where = f"{_HEADER_MARKS} in {where}"
        marks = parse_object(metadata[_HEADER_MARKS], where).get("layers", {})
        if not isinstance(marks, dict):
            raise ValueError(f"{where} must have its layers as a JSON object")
    for stored in [each for each in tensors.values() if each.own_name == _TENSOR_MARK]:
        if stored.dtype != "U8" or len(stored.shape) != 1 or stored.shape[0] > _MAX_MARK_BYTES:
            raise ValueError(
                f"{stored} must be a U8 text of at most {_MAX_MARK_BYTES} bytes, "
                f"got {stored.header}"
            )
        text = bytes(tensors.pop(stored.name).read().tolist())
        marks[stored.owner] = parse_object(text, str(stored))
    return marks


def parse_object(text: str | bytes, where: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{where} must hold a JSON object, got {type(content).__name__}")
    return content
