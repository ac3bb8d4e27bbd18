"""NVIDIA's Model Optimizer. Global scales multiply; stacks of experts are [experts, in, out]."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from torch_fp4._checkpoints import fp8, scales
from torch_fp4._checkpoints.convention import Convention
from torch_fp4._checkpoints.experts import is_stack
from torch_fp4._checkpoints.exporters.compressed_tensors import (
    stored_block_scales,
    unsupported_groups,
)
from torch_fp4._checkpoints.exporters.plain_fp8 import PlainFp8, unsupported_blocks
from torch_fp4._checkpoints.layers import PackedLayer, PackedStack
from torch_fp4._checkpoints.stored import (
    CODE_DTYPES,
    FLOAT_DTYPES,
    SCALE_DTYPES,
    Stored,
    check_one_float,
    take_scale,
)
from torch_fp4._formats import FORMATS, MXFP4, NVFP4
from torch_fp4._quantized import Quantized

_SAVED_AS = {
    NVFP4.name: "NVFP4_AWQ",
    MXFP4.name: "MXFP4",
    fp8.PER_TENSOR: "FP8",
    fp8.PER_CHANNEL: "FP8_PER_CHANNEL_PER_TOKEN",
    fp8.PER_BLOCK: "FP8_PB_WO",
    fp8.MXFP8: "MXFP8",
}
_PLAIN_ALGORITHMS = (*_SAVED_AS.values(), "NVFP4", "W4A16_NVFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8")


class ModelOpt(Convention):
    methods = ("modelopt", "modelopt_fp4")
    known_settings = (
        "quant_algo",
        "quantized_layers",
        "config_groups",
        "group_size",
        "producer",
        "ignore",
        "exclude_modules",
        "swap_weight_nibbles",
        "checkpoint_weight_scale_layout",
        "moe_quant_algo",
        "pre_quant_scale",
        *PlainFp8.known_settings,
    )
    codes = "weight"
    weight_global_scale = "weight_scale_2"
    input_global_scale = "input_scale"

    @property
    def is_high_nibble_first(self) -> bool:
        return self.settings.get("swap_weight_nibbles") is True

    def take_layers(self, tensors: dict[str, Stored]) -> dict[str, PackedLayer | PackedStack]:
        names = [name for name in tensors if is_stack(name) and tensors[name].dtype in CODE_DTYPES]
        stacks = {name: self._take_stack(tensors, name) for name in names}
        return super().take_layers(tensors) | stacks

    def _algorithms(self) -> list[str]:
        names = [self.settings.get("quant_algo")]
        if str(names[0]).upper() == "MIXED_PRECISION":
            layers = self.settings.get("quantized_layers") or {}
            names = [layer.get("quant_algo") for layer in layers.values()]
        if of_experts := self.settings.get("moe_quant_algo"):
            names.append(of_experts)
        return [str(name).upper() for name in names]

    def _declares_fp4(self) -> bool:
        return any("FP4" in each for each in self._algorithms())

    def _unsupported(self) -> Iterator[str]:
        for algorithm in self._algorithms():
            if algorithm not in _PLAIN_ALGORITHMS:
                yield f"quant_algo {algorithm!r}"
        yield from unsupported_groups(self.settings)
        yield from unsupported_blocks(self.settings, "weight_block_size")
        if not isinstance(swap := self.settings.get("swap_weight_nibbles"), bool | None):
            yield f"swap_weight_nibbles = {swap!r}"
        if (layout := self.settings.get("checkpoint_weight_scale_layout")) not in (None, "linear"):
            yield f"checkpoint_weight_scale_layout {layout!r}"

    def _take_layer(self, tensors: dict[str, Stored], layer: str) -> PackedLayer:
        packed = super()._take_layer(tensors, layer)
        # A layer has none where the exporter has folded it into the norm before.
        factors, shape = tensors.pop(f"{layer}.pre_quant_scale", None), packed.shape[1:]
        if factors and (factors.dtype not in FLOAT_DTYPES or factors.shape != shape):
            raise ValueError(f"{factors} must be floats {list(shape)}, got {factors.header}")
        return replace(packed, pre_quant_scale=factors)

    def _take_stack(self, tensors: dict[str, Stored], weight: str) -> PackedStack:
        codes = tensors.pop(weight)
        scale = take_scale(tensors, f"{weight}_weight_scale", codes)
        if codes.dtype != "U8" or len(codes.shape) != 3:
            raise ValueError(f"{codes} must be U8 [experts, in/2, out], got {codes.header}")
        experts, half_k, rows = codes.shape
        for name, format in FORMATS.items():
            fits = scale.shape == (experts, 2 * half_k / format.block_size, rows)
            if fits and scale.dtype in SCALE_DTYPES[name]:
                break
        else:
            raise ValueError(
                f"{scale} must have a scale for each block of {codes.header} along its second "
                f"dimension, got {scale.header}"
            )
        global_scale = input_global_scale = None
        if format is NVFP4:
            global_scale = take_scale(tensors, f"{weight}_{self.weight_global_scale}", codes)
            check_one_float(global_scale)
            input_global_scale = tensors.pop(f"{weight}_{self.input_global_scale}", None)
        return PackedStack(
            format,
            codes,
            scale,
            global_scale,
            input_global_scale,
            is_high_nibble_first=self.is_high_nibble_first,
            is_transposed=True,
        )


def tensors_of(
    layer: str, weight: Quantized, input_global_scale: Tensor | None, pre_quant_scale: Tensor | None
) -> dict[str, Tensor]:
    """What to store for a layer's weight. The codes and block scales are not copied."""
    tensors = {f"{layer}.{ModelOpt.codes}": weight.codes, **stored_block_scales(layer, weight)}
    for name, factor in (
        (f"{layer}.{ModelOpt.weight_global_scale}", weight.global_scale),
        (f"{layer}.{ModelOpt.input_global_scale}", input_global_scale),
    ):
        if factor is not None:
            tensors[name] = scales.one_global_scale(name, factor).reshape(())
    if pre_quant_scale is not None:
        scales.check_global_scale(f"{layer}.pre_quant_scale", pre_quant_scale)
        tensors[f"{layer}.pre_quant_scale"] = pre_quant_scale
    return tensors


def settings_of_awq(formats: Mapping[str, str], ignore: list[str]) -> dict[str, Any]:
    """`formats` has each quantised layer's."""

    def algorithm(format: str) -> dict[str, Any]:
        block = {"group_size": FORMATS[format].block_size} if format in FORMATS else {}
        return {"quant_algo": _SAVED_AS[format], **block}

    settings = {"quant_method": ModelOpt.methods[0], "pre_quant_scale": True, "ignore": ignore}
    if len(distinct := set(formats.values())) == 1:
        return settings | algorithm(distinct.pop())
    layers = {name: algorithm(format) for name, format in formats.items()}
    return settings | {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
