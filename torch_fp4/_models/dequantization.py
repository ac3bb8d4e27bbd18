"""Swaps a model's packed modules for the float ones that they stand for."""

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.nn import Module, Parameter

from torch_fp4._models.expansion import (
    bias_of,
    check_at_hand,
    check_known,
    float_linear,
    matrix_of,
    matrix_of_expert,
)
from torch_fp4._models.fusion import FusedPart
from torch_fp4._models.gated_mlp import leave_gate_to_mlp
from torch_fp4._models.quantization import Placement
from torch_fp4._models.selection import has_hooks, holds_float_experts, is_linear
from torch_fp4.nn._embedding import Embedding
from torch_fp4.nn._experts import EveryTokenExperts, Experts, Projection
from torch_fp4.nn._float_experts import FloatExperts
from torch_fp4.nn._fp8_projection import Fp8Projection
from torch_fp4.nn._linear import float_weight, is_conv1d
from torch_fp4.nn._packed import PackedModule
from torch_fp4.nn._unfused_experts import EveryTokenUnfusedExperts, UnfusedExperts

# By name, a new module on the meta device, as the model's own code builds it. None if unknown.
Blanks = Callable[[str], Module | None]
_ACTION = "dequantising"
_KNOWN_EXPERTS = (Experts, EveryTokenExperts, UnfusedExperts, EveryTokenUnfusedExperts)


def packed_modules(model: Module) -> dict[str, Module]:
    return {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, PackedModule | Experts | FusedPart)
        and not isinstance(module, Projection | Fp8Projection)
    }


def dequantize_in_place(
    model: Module,
    names: Collection[str],
    blanks: Blanks,
    placement: Placement,
    dtype: torch.dtype | None,
    requires_grad: bool,
) -> None:
    """`names` are among `packed_modules`. Every refusal comes before the first change."""
    if "" in names:
        raise ValueError("a single module cannot be replaced in place; put it in a Sequential")
    ties = _ties(model, names)
    names = list(dict.fromkeys([*names, *ties]))
    for name in names:
        _check(name, model.get_submodule(name), blanks)
    usual_dtype = dtype or _usual_dtype(model)
    joined = _joined_layers(model, names)
    # By id, so that each packed weight is freed as soon as it is replaced.
    ids = {name: id(model.get_submodule(name)) for name in names if name not in joined}
    replacements: dict[int, Module] = {}
    for name, identity in ids.items():
        if identity not in replacements:
            packed = model.get_submodule(name)
            source = packed.unfused() if isinstance(packed, FusedPart) else packed
            biases = (each.dtype for key, each in source.named_parameters() if "bias" in key)
            expand = _float_experts if isinstance(source, Experts) else _float_layer
            own_dtype = dtype or next(biases, usual_dtype)
            replacement = expand(source, blanks(name), own_dtype, requires_grad)
            placement.inherit(replacement.train(packed.training), packed)
            replacements[identity] = replacement
        model.set_submodule(name, replacements[identity])
    for name, embedding in ties.items():
        model.get_submodule(name).weight = model.get_submodule(embedding).weight
    for name in joined:
        owner_name, _, own_name = name.rpartition(".")
        delattr(owner := model.get_submodule(owner_name), own_name)
        leave_gate_to_mlp(owner)


def _ties(model: Module, names: Collection[str]) -> dict[str, str]:
    """Modules that share a packed embedding's bytes are expanded together, and tied again."""
    if not any(isinstance(each, Embedding) for each in model.modules()):
        return {}
    sharing: dict[int, list[str]] = {}
    for name, module in packed_modules(model).items():
        if isinstance(module, PackedModule) and not module.weight.is_meta:
            sharing.setdefault(module.weight.data_ptr(), []).append(name)
    ties: dict[str, str] = {}
    for group in sharing.values():
        embeddings = [each for each in group if isinstance(model.get_submodule(each), Embedding)]
        if embeddings and any(each in names for each in group):
            ties |= dict.fromkeys(group, embeddings[0])
    return ties


def _joined_layers(model: Module, names: Collection[str]) -> set[str]:
    """Those that `fuse_projections` added. They go, and their parts become layers again."""
    modules = {name: model.get_submodule(name) for name in names}
    fused = {each.fused for each in modules.values() if isinstance(each, FusedPart)}
    return {name for name, module in modules.items() if module in fused}


def _check(name: str, module: Module, blanks: Blanks) -> None:
    check_at_hand(_ACTION, name, module)
    # accelerate's hook only says where the module runs, and passes to its replacement.
    if isinstance(module, Embedding) and "forward" not in vars(module):
        return  # its hooks pass on too
    if any(has_hooks(part) and not hasattr(part, "_hf_hook") for part in module.modules()):
        raise ValueError(f"{_ACTION} would drop the hooks of {name}; remove them first")
    if isinstance(module, FusedPart | Embedding):
        return
    if not isinstance(module, Experts) or type(module) not in _KNOWN_EXPERTS:
        check_known(_ACTION, name, module)
        return
    blank, sizes = blanks(name), (module.num_experts, module.hidden_size, module.intermediate_size)
    if not (blank and holds_float_experts(name, blank) and FloatExperts.of(blank).sizes == sizes):
        raise ValueError(
            f"{_ACTION} needs a float class for the experts {name}, and takes it from the "
            "transformers model around them, but none has such experts there"
        )


def _usual_dtype(model: Module) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for parameter in model.parameters():
        if parameter.is_floating_point():
            sizes[parameter.dtype] += parameter.numel()
    return sizes.most_common(1)[0][0] if sizes else torch.get_default_dtype()


def _float_layer(
    layer: Module, blank: Module | None, dtype: torch.dtype, requires_grad: bool
) -> Module:
    if isinstance(layer, Embedding):
        return layer.expanded(dtype).requires_grad_(requires_grad)
    matrix, bias = matrix_of(layer).to(dtype), layer._parameters["bias"]
    if (values := bias_of(layer)) is not None:  # a fused layer's parts share the memory of one
        is_trained = requires_grad or layer.get_parameter("bias").requires_grad
        bias = Parameter(values.detach().to(dtype, copy=True), is_trained)
    if blank is None or not is_linear(blank) or float_weight(blank).shape != matrix.shape:
        blank = float_linear(matrix, bias)
    blank.weight = Parameter(matrix.T.contiguous() if is_conv1d(blank) else matrix, requires_grad)
    blank.register_parameter("bias", bias)
    return blank


@torch.no_grad()
def _float_experts(experts: Any, blank: Any, dtype: torch.dtype, requires_grad: bool) -> Any:
    blank.to(dtype).to_empty(device=experts.down.weight.device).requires_grad_(requires_grad)
    target = FloatExperts.of(blank)
    # Gate and up lie in the float stack as they would in one packed projection.
    for part, (_, rows) in Experts._parts(experts).items():
        name = "down" if part == "down" else "gate_up"
        projection, own_rows = experts._parts()[part]
        for expert, matrix in enumerate(target.weights[name]):
            matrix[rows] = matrix_of_expert(projection, expert)[own_rows]
        if (bias := bias_of(projection)) is not None:
            target.biases[name][:, rows] = bias[:, own_rows]
    return blank
