"""A model's packed weights as a checkpoint has them: one matrix a layer, whatever holds it now."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]
from transformers import PreTrainedModel

from torch_fp4._checkpoints.fp8 import Fp8Weight
from torch_fp4._formats import FORMATS
from torch_fp4._models.fusion import FusedPart
from torch_fp4._models.names import unwrapped
from torch_fp4._quantized import Quantized
from torch_fp4.integrations._transformers.renaming import Renaming
from torch_fp4.nn import Experts, Linear
from torch_fp4.nn._bytes import plain
from torch_fp4.nn._embedding import Embedding
from torch_fp4.nn._experts import Projection
from torch_fp4.nn._fp8_linear import Fp8Linear


@dataclass(frozen=True)
class Matrix:
    name: str
    target: str  # how a config names it, alone or with the same matrix of the other experts
    holder: Module
    weight: Quantized | Fp8Weight
    bias: Tensor | None
    pre_quant_scale: Tensor | None


def modules_of(model: Module) -> dict[str, Module]:
    return {unwrapped(name): each for name, each in model.named_modules(remove_duplicate=False)}


def ties_to_embeddings(model: PreTrainedModel) -> dict[str, str]:
    """The modules that the config ties to a packed embedding, each with that embedding."""
    modules, ties = modules_of(model), model.all_tied_weights_keys
    names = {each.rpartition(".")[0]: ties[each].rpartition(".")[0] for each in ties}
    return {
        tied: source
        for tied, source in names.items()
        if isinstance(modules.get(source), Embedding) and tied in modules
    }


def tied_layers(model: PreTrainedModel) -> set[str]:
    """Those that still have the embedding's weight, and so are not stored."""
    modules, ties = modules_of(model), ties_to_embeddings(model)
    return {each for each in ties if _is_same_weight(modules[each], modules[ties[each]])}


def _is_same_weight(layer: Any, embedding: Any) -> bool:
    """By value, as pickling and moving a model can part tied tensors."""
    if not isinstance(layer, Linear | Embedding) or layer.format != embedding.format:
        return False
    pairs = zip(layer._tensors()[:3], embedding._tensors()[:3], strict=True)
    return all(a is b or a.is_meta or b.is_meta or torch.equal(a, b.to(a.device)) for a, b in pairs)


def packed_layers(model: PreTrainedModel) -> dict[str, Any]:
    """By their names in a checkpoint, where fused projections are apart again."""
    modules, tied = modules_of(model), tied_layers(model)
    fused = {module.fused for module in modules.values() if isinstance(module, FusedPart)}
    kinds = Linear | FusedPart | Fp8Linear | Embedding
    return {
        name: module.unfused() if isinstance(module, FusedPart) else module
        for name, module in modules.items()
        if isinstance(module, kinds) and module not in fused and name not in tied
    }


def packed_experts(model: Module) -> dict[str, Experts]:
    return {name: each for name, each in modules_of(model).items() if isinstance(each, Experts)}


def matrices_of(model: PreTrainedModel) -> Iterator[Matrix]:
    for name, layer in packed_layers(model).items():
        weight = layer._quantized() if layer.format in FORMATS else layer.fp8_weight()
        bias = None if layer.bias is None else layer.bias.detach()
        yield Matrix(name, name, layer, weight, bias, getattr(layer, "pre_quant_scale", None))
    part_names = Renaming(model).expert_parts()
    for name, experts in packed_experts(model).items():
        for part, (projection, rows) in experts._parts().items():
            target = rf"re:{re.escape(name)}\."
            if type(projection) is not Projection:  # the three may then differ
                target += rf"\d+\.{part_names[part]}$"
            for expert in range(experts.num_experts):
                layer = f"{name}.{expert}.{part_names[part]}"
                yield Matrix(layer, target, projection, *_of_expert(projection, expert, rows))


def _of_expert(projection: Any, expert: int, rows: slice) -> tuple[Any, Any, Any]:
    """Its weight, its bias and its `pre_quant_scale`."""

    def own(name: str) -> Any:
        tensor = getattr(projection, name, None)
        return None if tensor is None else _apart(plain(tensor)[expert, rows])

    codes, scale, bias = own("weight"), own("weight_scale"), own("bias")
    if projection.format not in FORMATS:
        return Fp8Weight(codes, scale, projection.format), bias, None
    weight = Quantized(codes, scale, own("weight_global_scale"), projection.format)
    return weight, bias, own("pre_quant_scale")


def _apart(view: Tensor) -> Tensor:
    """The same memory as a storage of its own. transformers would copy every view, all at once."""
    return from_dlpack(to_dlpack(view.detach()))
