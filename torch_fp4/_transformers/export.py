"""A model's tensors and settings as compressed-tensors writes them."""

import logging
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_fp4._checkpoints import scales
from torch_fp4._checkpoints.conventions import COMPRESSED_TENSORS
from torch_fp4._formats import FORMATS, NVFP4
from torch_fp4._models.fusion import FusedPart
from torch_fp4._models.selection import holds_stacked_experts, is_linear
from torch_fp4.nn import Linear

_logger = logging.getLogger("torch_fp4")


@dataclass(frozen=True)
class _Scheme:
    format: str
    quantize_x: bool

    @classmethod
    def of(cls, layer: Linear) -> "_Scheme":
        # The format cannot say that x takes a global scale per row at run time.
        expressible = layer.format != NVFP4.name or layer.input_global_scale is not None
        return cls(layer.format, layer.quantize_x and expressible)

    def config_group(self, targets: list[str]) -> dict[str, Any]:
        two_level = self.format == NVFP4.name
        weights = {
            "num_bits": 4,
            "type": "float",
            "symmetric": True,
            "strategy": "tensor_group" if two_level else "group",
            "group_size": FORMATS[self.format].block_size,
            "scale_dtype": str(_stored_scale_dtype(self.format)),
            "dynamic": False,
        }
        activations = weights | {"dynamic": "local" if two_level else True}
        return {
            "format": f"{self.format}-pack-quantized",
            "targets": targets,
            "weights": weights,
            "input_activations": activations if self.quantize_x else None,
            "output_activations": None,
        }


def _stored_scale_dtype(format: str) -> torch.dtype:
    return NVFP4.scale_dtype if format == NVFP4.name else torch.uint8


def packed_layers(model: Module) -> dict[str, Linear]:
    """By their names in a checkpoint, where fused projections are apart again."""
    if any(hasattr(each, "mesh") for each in model.modules() if isinstance(each, Linear)):
        raise ValueError("model must be whole to be saved, got one that is split across ranks")
    modules = dict(model.named_modules(remove_duplicate=False))
    fused = {module.fused for module in modules.values() if isinstance(module, FusedPart)}
    return {
        name: module.unfused() if isinstance(module, FusedPart) else module
        for name, module in modules.items()
        if isinstance(module, Linear | FusedPart) and module not in fused
    }


def export_tensors(model: Module) -> dict[str, Tensor]:
    modules = model.named_modules(remove_duplicate=False)
    packed = {name for name, module in modules if isinstance(module, Linear)}
    state = model.state_dict()
    tensors = {name: state[name] for name in state if name.rpartition(".")[0] not in packed}
    for name, layer in packed_layers(model).items():
        tensors |= {f"{name}.{key}": value for key, value in _layer_tensors(name, layer).items()}
    return tensors


def _layer_tensors(name: str, layer: Linear) -> dict[str, Tensor]:
    scales.check_block_scales(f"{name}.weight_scale", layer.weight_scale, layer.format)
    tensors = {
        COMPRESSED_TENSORS.codes: layer.weight.detach(),
        "weight_scale": layer.weight_scale.detach().view(_stored_scale_dtype(layer.format)),
    }
    if layer.bias is not None:
        tensors["bias"] = layer.bias.detach()
    for key, global_scale in layer.named_buffers():
        if key == "input_global_scale" and not layer.quantize_x:
            continue
        scales.check_global_scale(f"{name}.{key}", global_scale)
        if len(distinct := global_scale.unique()) != 1:
            raise ValueError(f"{name}.{key} differs by row, which compressed-tensors cannot store")
        tensors[key] = distinct.reciprocal()
    return tensors


def export_settings(model: Module) -> dict[str, Any]:
    """The `quantization_config` of config.json."""
    layers = packed_layers(model)
    names_by_scheme: dict[_Scheme, list[str]] = {}
    for name, layer in layers.items():
        names_by_scheme.setdefault(_Scheme.of(layer), []).append(name)
    if any(layer.quantize_x != _Scheme.of(layer).quantize_x for layer in layers.values()):
        _logger.warning(
            "NVFP4 layers with no input_global_scale are saved as weight-only; "
            "load them with quantize_x=True to run them as they run now"
        )

    modules = dict(model.named_modules(remove_duplicate=False))
    # Readers take "Linear" to cover experts as well.
    all_alike = len(names_by_scheme) == 1 and not any(
        holds_stacked_experts(name, module) for name, module in modules.items()
    )
    groups = [
        scheme.config_group(["Linear"] if all_alike else names)
        for scheme, names in names_by_scheme.items()
    ]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": COMPRESSED_TENSORS.name,
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": [
            name
            for name, module in modules.items()
            if is_linear(module) and not isinstance(module, Linear)
        ],
        "kv_cache_scheme": None,
    }
