"""compressed-tensors, which llm-compressor writes and we write too. Global scales divide."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_fp4._checkpoints import fp8, scales
from torch_fp4._checkpoints.convention import Convention, Settings
from torch_fp4._checkpoints.exporters.plain_fp8 import unsupported_blocks
from torch_fp4._checkpoints.transforms import unsupported_transforms
from torch_fp4._formats import FORMATS, MXFP4, NVFP4
from torch_fp4._quantized import Quantized

_FP8_STRATEGIES: dict[str, dict[str, Any]] = {
    fp8.PER_TENSOR: {"strategy": "tensor"},
    fp8.PER_CHANNEL: {"strategy": "channel"},
    fp8.PER_BLOCK: {"strategy": "block", "block_structure": list(fp8.BLOCK)},
    fp8.MXFP8: {"strategy": "group", "group_size": MXFP4.block_size, "scale_dtype": "torch.uint8"},
}


class CompressedTensors(Convention):
    methods = ("compressed-tensors",)
    known_settings = (
        "config_groups",
        "format",
        "ignore",
        "quantization_status",
        "version",
        "global_compression_ratio",
        "sparsity_config",
        "transform_config",
    )
    codes = "weight_packed"
    weight_global_scale = "weight_global_scale"
    input_global_scale = "input_global_scale"
    global_scales_divide = True

    def _declares_fp4(self) -> bool:
        if "fp4" in str(self.settings.get("format")):
            return True
        return any(
            "fp4" in str(each.get("format")) for each in self.settings["config_groups"].values()
        )

    def _unsupported(self) -> Iterator[str]:
        yield from unsupported_groups(self.settings)
        if (self.settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
            yield "sparse storage (sparsity_config)"
        yield from unsupported_transforms(self.settings)


def unsupported_groups(settings: Settings) -> Iterator[str]:
    for name, group in (settings.get("config_groups") or {}).items():
        if not (weights := group.get("weights")):
            continue
        if weights.get("type") != "float" or weights.get("num_bits") not in (4, 8):
            yield f"{weights.get('num_bits')}-bit {weights.get('type')} weights in {name}"
        yield from unsupported_blocks(weights, "block_structure")


def tensors_of(
    layer: str, weight: Quantized, input_global_scale: Tensor | None = None
) -> dict[str, Tensor]:
    """What to store for a layer's weight. The codes and block scales are not copied."""
    tensors = {
        f"{layer}.{CompressedTensors.codes}": weight.codes,
        **stored_block_scales(layer, weight),
    }
    for name, factor in (
        (f"{layer}.{CompressedTensors.weight_global_scale}", weight.global_scale),
        (f"{layer}.{CompressedTensors.input_global_scale}", input_global_scale),
    ):
        if factor is not None:
            tensors[name] = scales.one_global_scale(name, factor).reciprocal()
    return tensors


def stored_block_scales(layer: str, weight: Quantized) -> dict[str, Tensor]:
    scales.check_block_scales(name := f"{layer}.weight_scale", weight.scale, weight.format)
    return {name: weight.scale.view(_scale_dtype(weight.format))}


def tensors_of_fp8(layer: str, weight: fp8.Fp8Weight) -> dict[str, Tensor]:
    codes = weight.codes.view(torch.float8_e4m3fn)
    return {f"{layer}.weight": codes, f"{layer}.weight_scale": weight.scale}


class Group(NamedTuple):
    """What the layers of one of `config_groups` have in common."""

    format: str
    quantize_x: bool


def settings_of(targets: Mapping[Group, list[str]], ignore: list[str]) -> dict[str, Any]:
    groups = [_settings_of_group(group, names) for group, names in targets.items()]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": CompressedTensors.methods[0],
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": ignore,
        "kv_cache_scheme": None,
    }


def _settings_of_group(group: Group, targets: list[str]) -> dict[str, Any]:
    if group.format in _FP8_STRATEGIES:
        return _settings_of_fp8_group(group.format, targets)
    two_level = group.format == NVFP4.name
    weights = {
        "num_bits": 4,
        "type": "float",
        "symmetric": True,
        "strategy": "tensor_group" if two_level else "group",
        "group_size": FORMATS[group.format].block_size,
        "scale_dtype": str(_scale_dtype(group.format)),
        "dynamic": False,
    }
    activations = weights | {"dynamic": "local" if two_level else True}
    return {
        "format": f"{group.format}-pack-quantized",
        "targets": targets,
        "weights": weights,
        "input_activations": activations if group.quantize_x else None,
        "output_activations": None,
    }


def _settings_of_fp8_group(format: str, targets: list[str]) -> dict[str, Any]:
    weights = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}
    return {
        "format": "mxfp8-quantized" if format == fp8.MXFP8 else "float-quantized",
        "targets": targets,
        "weights": weights | _FP8_STRATEGIES[format],
        "input_activations": None,
        "output_activations": None,
    }


def _scale_dtype(format: str) -> torch.dtype:
    return NVFP4.scale_dtype if format == NVFP4.name else torch.uint8
