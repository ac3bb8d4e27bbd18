"""A model's tensors and settings in compressed-tensors' format.

gpt-oss keeps its own format, and a model with AWQ's scales gets ModelOpt's, which alone has them.
"""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel

from torch_fp4._checkpoints import transforms
from torch_fp4._checkpoints.experts import STACKS
from torch_fp4._checkpoints.exporters import compressed_tensors, gpt_oss, modelopt
from torch_fp4._checkpoints.exporters.compressed_tensors import Group
from torch_fp4._checkpoints.fp8 import Fp8Weight
from torch_fp4._formats import MXFP4, NVFP4
from torch_fp4._models.names import unwrapped
from torch_fp4._models.quantization import fused_by_engines
from torch_fp4._models.selection import holds_float_experts, is_linear
from torch_fp4.integrations._transformers.matrices import (
    Matrix,
    matrices_of,
    modules_of,
    packed_experts,
    packed_layers,
    tied_layers,
)
from torch_fp4.nn import Experts, Linear
from torch_fp4.nn._bytes import plain
from torch_fp4.nn._embedding import Embedding
from torch_fp4.nn._packed import PackedModule
from torch_fp4.nn._rotation import Rotation, rotations_of
from torch_fp4.nn._unfused_experts import UnfusedExperts

_logger = logging.getLogger("torch_fp4")


def export(model: PreTrainedModel) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors to write, and the `quantization_config` of config.json."""
    modules, tied = modules_of(model), tied_layers(model)
    state = {unwrapped(name): tensor for name, tensor in model.state_dict().items()}
    tensors = {
        name: tensor
        for name, tensor in state.items()
        if not isinstance(modules.get(name.rpartition(".")[0]), PackedModule | Rotation)
        or name.removesuffix(".bias") in tied
    }
    _separate_undeclared_ties(model, tensors)
    float_experts = [name for name, module in modules.items() if holds_float_experts(name, module)]
    unstored = [name for name, each in modules.items() if _is_float_layer(each) or name in tied]
    if _fits_gpt_oss_format(model):
        for name, experts in packed_experts(model).items():
            tensors |= _stacks(name, experts)
        return tensors, gpt_oss.settings_of(unstored + float_experts)

    matrices = list(matrices_of(model))
    is_awq = has_awq_scales(model)
    for matrix in matrices:
        tensors |= _tensors_of(matrix, is_awq)
    _warn_of_other_readers(model)
    if is_awq:
        formats = {each.name: each.weight.format for each in matrices}
        settings = modelopt.settings_of_awq(formats, unstored + float_experts)
    else:
        # Readers take "Linear" to cover experts as well.
        are_all = not float_experts and not any(
            isinstance(each.holder, Embedding) for each in matrices
        )
        settings = compressed_tensors.settings_of(_targets(matrices, are_all), ignore=unstored)
    if rotated := _rotated(matrices):
        settings["transform_config"] = transforms.settings_of(rotated)
    return tensors | _matrices_of_rotations(matrices), settings


def _separate_undeclared_ties(model: PreTrainedModel, tensors: dict[str, Tensor]) -> None:
    """transformers writes a shared tensor once, and loading repeats it only as the config says."""
    declared = model.get_expanded_tied_weights_keys(all_submodels=True)
    places = set()
    for name, tensor in tensors.items():
        if name not in declared:
            if (place := (tensor.device, tensor.data_ptr())) in places:
                tensors[name] = tensor.clone()
            places.add(place)


def has_awq_scales(model: Module) -> bool:
    return any("pre_quant_scale" in each._buffers for each in model.modules())


def _fits_gpt_oss_format(model: PreTrainedModel) -> bool:
    experts = packed_experts(model).values()
    return (
        model.config.model_type == "gpt_oss"
        and {each.format for each in experts} == {MXFP4.name}
        and not any(isinstance(each, UnfusedExperts) for each in experts)
        and not packed_layers(model)
    )


def _tensors_of(matrix: Matrix, is_awq: bool) -> dict[str, Tensor]:
    name, weight = matrix.name, matrix.weight
    input_global_scale = getattr(matrix.holder, "input_global_scale", None)
    if isinstance(weight, Fp8Weight):
        tensors = compressed_tensors.tensors_of_fp8(name, weight)
    elif is_awq:
        tensors = modelopt.tensors_of(name, weight, input_global_scale, matrix.pre_quant_scale)
    else:
        is_used = _group_of(matrix).quantize_x
        tensors = compressed_tensors.tensors_of(
            name, weight, input_global_scale if is_used else None
        )
    return tensors if matrix.bias is None else tensors | {f"{name}.bias": matrix.bias}


def _stacks(name: str, experts: Experts) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for projection, stack in STACKS.items():
        codes, scale, _, bias = getattr(experts, projection).operands()
        tensors |= gpt_oss.tensors_of(f"{name}.{stack}", plain(codes), plain(scale))
        tensors[f"{name}.{stack}_bias"] = bias.detach()
    return tensors


def _group_of(matrix: Matrix) -> Group:
    layer = matrix.holder
    is_w4a4 = isinstance(layer, Linear) and layer.quantize_x and not _lacks_input_scale(layer)
    return Group(matrix.weight.format, is_w4a4)


def _lacks_input_scale(layer: Linear) -> bool:
    """The format cannot say that x takes a global scale per row at run time."""
    return layer.quantize_x and layer.format == NVFP4.name and layer.input_global_scale is None


def _targets(matrices: list[Matrix], are_all: bool) -> dict[Group, list[str]]:
    targets = _gathered((_group_of(each), each.target) for each in matrices)
    return {group: ["Linear"] for group in targets} if len(targets) == 1 and are_all else targets


def _rotated(matrices: list[Matrix]) -> dict[transforms.Transform, list[str]]:
    return _gathered(
        (rotation.transform, each.target)
        for each in matrices
        for rotation in rotations_of(each.holder)
    )


def _gathered(pairs: Iterable[tuple[Any, str]]) -> dict[Any, list[str]]:
    targets: dict[Any, list[str]] = {}
    for key, target in dict.fromkeys(pairs):
        targets.setdefault(key, []).append(target)
    return targets


def _matrices_of_rotations(matrices: list[Matrix]) -> dict[str, Tensor]:
    """Each is stored once, beside the first layer that has it, as compressed-tensors does."""
    tensors: dict[str, Tensor] = {}
    first: dict[object, Tensor] = {}
    for each in matrices:
        for rotation in rotations_of(each.holder):
            transform, weight = rotation.transform, rotation.weight
            if (key := transform.matrix_key(len(weight))) not in first:
                tensors[transform.tensor_name(each.name)] = first[key] = weight
            elif first[key] is not weight and not torch.equal(first[key].cpu(), weight.cpu()):
                raise ValueError(
                    f"model was not saved, as the rotation of {each.name} differs from the others "
                    f"of its group {transform.group}"
                )
    return tensors


def _warn_of_other_readers(model: PreTrainedModel) -> None:
    layers, experts = packed_layers(model), packed_experts(model)
    if model.config.model_type == "gpt_oss" and experts:
        _logger.warning(
            "Only torch_fp4 will load this checkpoint: gpt-oss's own format has MXFP4 experts "
            "and float attention, which format='mxfp4' and skip='self_attn' give"
        )
    if any(isinstance(each, Linear) and _lacks_input_scale(each) for each in layers.values()):
        _logger.warning(
            "NVFP4 layers with no input_global_scale are saved as weight-only; "
            "load them with quantize_x=True to run them as they run now"
        )
    if unshared := next(_with_unshared_global_scales(layers, experts), None):
        _logger.warning(
            "vLLM will give wrong results from this checkpoint, as it keeps one global scale for "
            "layers that it fuses, and %s have several; quantise with share_global_scales=True",
            unshared,
        )


def _with_unshared_global_scales(
    layers: dict[str, Any], experts: dict[str, Experts]
) -> Iterator[str]:
    scales = {
        name: each.weight_global_scale for name, each in layers.items() if isinstance(each, Linear)
    }
    widths = {name: layers[name].in_features for name in scales if scales[name] is not None}
    for names in fused_by_engines(widths):
        if len({float(scales[name].max()) for name in names}) > 1:  # type: ignore[union-attr]
            yield " and ".join(names)
    for name, module in experts.items():
        holders = {each for part, (each, _) in module._parts().items() if part != "down"}
        held = [getattr(each, "weight_global_scale", None) for each in holders]
        rows = [each for each in held if each is not None]
        if any((each != rows[0][:, :1]).any() for each in rows):
            yield f"the gate and up projections of {name}"


def _is_float_layer(module: Module) -> bool:
    """Routers count, as other readers build them as linear layers."""
    if isinstance(module, PackedModule | torch.nn.Embedding):
        return False
    weight = module._parameters.get("weight")
    return is_linear(module) or (weight is not None and weight.dim() == 2)
