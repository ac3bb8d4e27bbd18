"""A model's tensors and settings as compressed-tensors writes them, or as gpt-oss has them."""

import logging
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]
from transformers import PreTrainedModel

from torch_fp4._checkpoints.experts import STACKS
from torch_fp4._checkpoints.exporters import compressed_tensors, gpt_oss
from torch_fp4._checkpoints.exporters.compressed_tensors import Group
from torch_fp4._formats import MXFP4, NVFP4
from torch_fp4._models.fusion import FusedPart
from torch_fp4._models.quantization import fused_by_engines
from torch_fp4._models.selection import holds_float_experts, is_linear
from torch_fp4._quantized import Quantized
from torch_fp4.integrations._transformers.renaming import Renaming
from torch_fp4.nn import Experts, Linear
from torch_fp4.nn._bytes import plain
from torch_fp4.nn._fp8_linear import Fp8Linear
from torch_fp4.nn._packed import PackedModule
from torch_fp4.nn._scaled_linear import ScaledLinear

_logger = logging.getLogger("torch_fp4")
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def _group_of(layer: Linear) -> Group:
    # The format cannot say that x takes a global scale per row at run time.
    expressible = layer.format != NVFP4.name or layer.input_global_scale is not None
    return Group(layer.format, layer.quantize_x and expressible)


def unwrapped(name: str) -> str:
    """A name without the wrappers of torch.compile and of activation checkpointing."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _modules_of(model: Module) -> dict[str, Module]:
    return {unwrapped(name): each for name, each in model.named_modules(remove_duplicate=False)}


def packed_layers(model: Module) -> dict[str, Linear]:
    """By their names in a checkpoint, where fused projections are apart again."""
    modules = _modules_of(model)
    fused = {module.fused for module in modules.values() if isinstance(module, FusedPart)}
    return {
        name: module.unfused() if isinstance(module, FusedPart) else module
        for name, module in modules.items()
        if isinstance(module, Linear | FusedPart) and module not in fused
    }


def packed_experts(model: Module) -> dict[str, Experts]:
    return {name: each for name, each in _modules_of(model).items() if isinstance(each, Experts)}


def _fp8_layers(model: Module) -> dict[str, Fp8Linear]:
    return {name: each for name, each in _modules_of(model).items() if isinstance(each, Fp8Linear)}


def _fits_gpt_oss_format(model: PreTrainedModel) -> bool:
    formats = {experts.format for experts in packed_experts(model).values()}
    is_gpt_oss = model.config.model_type == "gpt_oss"
    return (
        is_gpt_oss and formats == {MXFP4.name} and not (packed_layers(model) or _fp8_layers(model))
    )


def export_tensors(model: PreTrainedModel) -> dict[str, Tensor]:
    packed = {name for name, each in _modules_of(model).items() if isinstance(each, PackedModule)}
    state = {unwrapped(name): tensor for name, tensor in model.state_dict().items()}
    tensors = {name: state[name] for name in state if name.rpartition(".")[0] not in packed}
    for name, layer in packed_layers(model).items():
        if isinstance(layer, ScaledLinear):
            raise ValueError(
                f"model was not saved, as compressed-tensors cannot store AWQ's pre_quant_scale, "
                f"which {name} has; save its state_dict, or an adapter alone"
            )
        input_global_scale = layer.input_global_scale if layer.quantize_x else None
        tensors |= compressed_tensors.tensors_of(name, layer._quantized(), input_global_scale)
        if layer.bias is not None:
            tensors[f"{name}.bias"] = layer.bias.detach()
    for name, wide in _fp8_layers(model).items():
        tensors |= compressed_tensors.tensors_of_fp8(name, wide.fp8_weight())
        if wide.bias is not None:
            tensors[f"{name}.bias"] = wide.bias.detach()
    is_stacked, parts = _fits_gpt_oss_format(model), Renaming(model).expert_parts()
    for name, experts in packed_experts(model).items():
        tensors |= _stacks(name, experts) if is_stacked else _layers_of(name, experts, parts)
    return tensors


def _layers_of(name: str, experts: Experts, names: dict[str, str]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for part, (projection, rows) in experts._parts().items():
        for expert in range(experts.num_experts):
            layer = f"{name}.{expert}.{names[part]}"
            codes, scale = (_apart(plain(each)[expert, rows]) for each in projection.operands()[:2])
            global_scale, bias = (
                None if each is None else each[expert, rows].detach()
                for each in projection.operands()[2:]
            )
            weight = Quantized(codes, scale, global_scale, experts.format)
            tensors |= compressed_tensors.tensors_of(layer, weight)
            if bias is not None:
                tensors[f"{layer}.bias"] = bias.clone()
    return tensors


def _apart(view: Tensor) -> Tensor:
    """The same memory as a storage of its own. transformers would copy every view, all at once."""
    return from_dlpack(to_dlpack(view.detach()))


def _stacks(name: str, experts: Experts) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for projection, stack in STACKS.items():
        codes, scale, _, bias = getattr(experts, projection).operands()
        tensors |= gpt_oss.tensors_of(f"{name}.{stack}", plain(codes), plain(scale))
        tensors[f"{name}.{stack}_bias"] = bias.detach()
    return tensors


def export_settings(model: PreTrainedModel) -> dict[str, Any]:
    """The `quantization_config` of config.json."""
    modules = _modules_of(model)
    float_experts = [name for name, module in modules.items() if holds_float_experts(name, module)]
    float_layers = [name for name, module in modules.items() if _is_float_layer(module)]
    if _fits_gpt_oss_format(model):
        return gpt_oss.settings_of(float_layers + float_experts)
    if model.config.model_type == "gpt_oss" and packed_experts(model):
        _logger.warning(
            "Only torch_fp4 will load this checkpoint: gpt-oss's own format has MXFP4 experts "
            "and float attention, which format='mxfp4' and skip='self_attn' give"
        )

    layers = packed_layers(model)
    targets: dict[Group, list[str]] = {}
    for name, layer in layers.items():
        targets.setdefault(_group_of(layer), []).append(name)
    for name, wide in _fp8_layers(model).items():
        targets.setdefault(Group(wide.format, quantize_x=False), []).append(name)
    for name, experts in packed_experts(model).items():
        weight_only = Group(experts.format, quantize_x=False)
        targets.setdefault(weight_only, []).append(rf"re:{re.escape(name)}\.")
    if any(layer.quantize_x != _group_of(layer).quantize_x for layer in layers.values()):
        _logger.warning(
            "NVFP4 layers with no input_global_scale are saved as weight-only; "
            "load them with quantize_x=True to run them as they run now"
        )

    if unshared := next(_with_unshared_global_scales(layers, packed_experts(model)), None):
        _logger.warning(
            "vLLM will give wrong results from this checkpoint, as it keeps one global scale for "
            "layers that it fuses, and %s have several; quantise with share_global_scales=True",
            unshared,
        )

    # Readers take "Linear" to cover experts as well.
    if len(targets) == 1 and not float_experts:
        targets = {group: ["Linear"] for group in targets}
    return compressed_tensors.settings_of(targets, ignore=float_layers)


def _with_unshared_global_scales(
    layers: dict[str, Linear], experts: dict[str, Experts]
) -> Iterator[str]:
    scales = {name: each.weight_global_scale for name, each in layers.items()}
    widths = {name: layers[name].in_features for name in layers if scales[name] is not None}
    for names in fused_by_engines(widths):
        if len({float(scales[name].max()) for name in names}) > 1:  # type: ignore[union-attr]
            yield " and ".join(names)
    for name, module in experts.items():
        rows = module.gate_up.weight_global_scale
        if rows is not None and (rows != rows[:, :1]).any():
            yield f"the gate and up projections of {name}"


def _is_float_layer(module: Module) -> bool:
    """Routers count, as other readers build them as linear layers."""
    if isinstance(module, PackedModule | torch.nn.Embedding):
        return False
    weight = module._parameters.get("weight")
    return is_linear(module) or (weight is not None and weight.dim() == 2)
