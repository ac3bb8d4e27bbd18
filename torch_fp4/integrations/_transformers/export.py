"""A model's tensors and settings as compressed-tensors writes them, or as gpt-oss has them."""

import logging
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]
from transformers import PreTrainedModel

from torch_fp4._checkpoints import scales
from torch_fp4._checkpoints.conventions import COMPRESSED_TENSORS, GPT_OSS
from torch_fp4._formats import FORMATS, MXFP4, NVFP4
from torch_fp4._models.fusion import FusedPart
from torch_fp4._models.selection import holds_float_experts, is_linear
from torch_fp4._quantized import Quantized
from torch_fp4.integrations._transformers.renaming import Renaming
from torch_fp4.nn import Experts, Linear
from torch_fp4.nn._packed import PackedModule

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
    if any(hasattr(each, "mesh") for each in model.modules() if isinstance(each, Linear | Experts)):
        raise ValueError("model must be whole to be saved, got one that is split across ranks")
    modules = dict(model.named_modules(remove_duplicate=False))
    fused = {module.fused for module in modules.values() if isinstance(module, FusedPart)}
    return {
        name: module.unfused() if isinstance(module, FusedPart) else module
        for name, module in modules.items()
        if isinstance(module, Linear | FusedPart) and module not in fused
    }


def packed_experts(model: Module) -> dict[str, Experts]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, Experts)}


def _fits_gpt_oss_format(model: PreTrainedModel) -> bool:
    formats = {experts.format for experts in packed_experts(model).values()}
    is_gpt_oss = model.config.model_type == "gpt_oss"
    return is_gpt_oss and formats == {MXFP4.name} and not packed_layers(model)


def export_tensors(model: PreTrainedModel) -> dict[str, Tensor]:
    modules = model.named_modules(remove_duplicate=False)
    packed = {name for name, module in modules if isinstance(module, PackedModule)}
    state = model.state_dict()
    tensors = {name: state[name] for name in state if name.rpartition(".")[0] not in packed}
    for name, layer in packed_layers(model).items():
        weight = Quantized(
            layer.weight, layer.weight_scale, layer.weight_global_scale, layer.format
        )
        tensors |= _layer_tensors(name, weight, layer.bias)
        if layer.quantize_x and layer.input_global_scale is not None:
            key = f"{name}.input_global_scale"
            tensors[key] = _divisor(key, layer.input_global_scale)
    is_stacked, parts = _fits_gpt_oss_format(model), Renaming(model).expert_parts()
    for name, experts in packed_experts(model).items():
        tensors |= _stacks(name, experts) if is_stacked else _layers_of(name, experts, parts)
    return tensors


def _layer_tensors(name: str, weight: Quantized, bias: Tensor | None) -> dict[str, Tensor]:
    scales.check_block_scales(f"{name}.weight_scale", weight.scale, weight.format)
    tensors = {
        f"{name}.{COMPRESSED_TENSORS.codes}": weight.codes.detach(),
        f"{name}.weight_scale": weight.scale.detach().view(_stored_scale_dtype(weight.format)),
    }
    if bias is not None:
        tensors[f"{name}.bias"] = bias.detach()
    if weight.global_scale is not None:
        key = f"{name}.weight_global_scale"
        tensors[key] = _divisor(key, weight.global_scale)
    return tensors


def _divisor(name: str, global_scale: Tensor) -> Tensor:
    scales.check_global_scale(name, global_scale)
    if len(distinct := global_scale.unique()) != 1:
        raise ValueError(f"{name} differs by row, which compressed-tensors cannot store")
    divisor: Tensor = distinct.reciprocal()
    return divisor


def _layers_of(name: str, experts: Experts, names: dict[str, str]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for part, (projection, rows) in experts._parts().items():
        for expert in range(experts.num_experts):
            codes, scale = (_apart(each[expert, rows]) for each in projection.operands()[:2])
            global_scale, bias = (
                None if each is None else each[expert, rows].clone()
                for each in projection.operands()[2:]
            )
            weight = Quantized(codes, scale, global_scale, experts.format)
            tensors |= _layer_tensors(f"{name}.{expert}.{names[part]}", weight, bias)
    return tensors


def _apart(view: Tensor) -> Tensor:
    """The same memory as a storage of its own. transformers would copy every view, all at once."""
    return from_dlpack(to_dlpack(view.detach()))


def _stacks(name: str, experts: Experts) -> dict[str, Tensor]:
    tensors = {}
    for own_name in ("gate_up", "down"):
        stack = f"{name}.{own_name}_proj"
        codes, scale, _, bias = getattr(experts, own_name).operands()
        scales.check_block_scales(f"{stack}_scales", scale, experts.format)
        tensors[f"{stack}_blocks"] = codes.detach().unflatten(-1, (-1, MXFP4.block_size // 2))
        tensors[f"{stack}_scales"] = scale.detach()
        tensors[f"{stack}_bias"] = bias.detach()
    return tensors


def export_settings(model: PreTrainedModel) -> dict[str, Any]:
    """The `quantization_config` of config.json."""
    modules = dict(model.named_modules(remove_duplicate=False))
    float_experts = [name for name, module in modules.items() if holds_float_experts(name, module)]
    float_layers = [name for name, module in modules.items() if _is_float_layer(module)]
    if _fits_gpt_oss_format(model):
        return {
            "quant_method": GPT_OSS.name,
            "modules_to_not_convert": float_layers + float_experts,
        }
    if model.config.model_type == "gpt_oss" and packed_experts(model):
        _logger.warning(
            "Only torch_fp4 will load this checkpoint: gpt-oss's own format has MXFP4 experts "
            "and float attention, which format='mxfp4' and skip='self_attn' give"
        )

    layers = packed_layers(model)
    names_by_scheme: dict[_Scheme, list[str]] = {}
    for name, layer in layers.items():
        names_by_scheme.setdefault(_Scheme.of(layer), []).append(name)
    for name, experts in packed_experts(model).items():
        weight_only = _Scheme(experts.format, quantize_x=False)
        names_by_scheme.setdefault(weight_only, []).append(rf"re:{re.escape(name)}\.")
    if any(layer.quantize_x != _Scheme.of(layer).quantize_x for layer in layers.values()):
        _logger.warning(
            "NVFP4 layers with no input_global_scale are saved as weight-only; "
            "load them with quantize_x=True to run them as they run now"
        )

    # Readers take "Linear" to cover experts as well.
    all_alike = len(names_by_scheme) == 1 and not float_experts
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
        "ignore": float_layers,
        "kv_cache_scheme": None,
    }


def _is_float_layer(module: Module) -> bool:
    """Routers count, as other readers build them as linear layers."""
    if isinstance(module, PackedModule | torch.nn.Embedding):
        return False
    weight = module._parameters.get("weight")
    return is_linear(module) or (weight is not None and weight.dim() == 2)
