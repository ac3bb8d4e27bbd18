"""Builds a transformers model around a checkpoint's tensors, with no float copy of packed ones."""

import os
import re
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel

from torch_fp4 import _checks
from torch_fp4._checkpoints.conventions import Declaration, read_declaration
from torch_fp4._checkpoints.folder import CONFIG, Folder
from torch_fp4._checkpoints.layers import Contents, PackedLayer, sort_tensors
from torch_fp4._checkpoints.shards import Stored, open_shards
from torch_fp4._checkpoints.stacks import take_stacks
from torch_fp4._models.selection import has_own_forward, is_linear
from torch_fp4.integrations._transformers.architecture import (
    read_architecture,
    read_generation_config,
)
from torch_fp4.integrations._transformers.experts import StoredExperts, take_experts
from torch_fp4.integrations._transformers.quantizer import Request, attach_quantizer
from torch_fp4.integrations._transformers.renaming import Renaming
from torch_fp4.nn._experts import Experts, say_that_experts_are_weight_only
from torch_fp4.nn._linear import Linear, float_weight


def is_quantized(folder: Folder) -> bool:
    return read_declaration(folder, folder.read_json(CONFIG)) is not None


def open_quantized(folder_or_hub_id: str | os.PathLike[str], revision: str | None) -> Folder:
    folder = Folder.open(folder_or_hub_id, revision)
    if not is_quantized(folder):
        raise ValueError(
            f"{folder.name} is not an FP4 checkpoint, as its {CONFIG} has no quantization_config; "
            "load it with transformers, then call quantize_model"
        )
    return folder


def load_model(
    folder: Folder,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | int = "cpu",
    quantize_x: bool = False,
    trust_remote_code: bool = False,
    parallelize: Callable[[Module], None] | None = None,
) -> PreTrainedModel:
    """Loads an FP4 checkpoint or a float one.

    `parallelize` gets the model while its weights are mapped and its experts on the meta device.
    """
    if dtype is not None:
        _checks.check_float("dtype", dtype)
    device = _usable(device)
    settings = folder.read_json(CONFIG)
    declaration = read_declaration(folder, settings)
    model_class, config = read_architecture(folder, settings, trust_remote_code)
    generation_config = read_generation_config(folder)

    # Tensors on their way to a GPU, or to be quantised or split, need no memory here.
    is_passing = declaration is None or device.type != "cpu" or parallelize is not None
    weights = _Weights(open_shards(folder, mapped=is_passing), declaration, quantize_x)
    model = _build(
        model_class,
        folder,
        weights,
        config=config,
        generation_config=generation_config,
        dtype=dtype or config.dtype or _stored_dtype(weights.state.values()),
    )
    model.name_or_path = model.config.name_or_path = folder.name
    attach_quantizer(model)
    for name, (module, _) in weights.experts.items():
        model.set_submodule(name, module)
    if parallelize:
        parallelize(model)
    for module, packed in weights.experts.values():
        packed.fill(module, device)
    if quantize_x:
        say_that_experts_are_weight_only(model)
    loaded: PreTrainedModel = model.to(device)
    return loaded


class _Weights:
    """A checkpoint's tensors: the state that transformers loads, and the experts that bypass it."""

    def __init__(
        self, stored: dict[str, Stored], declaration: Declaration | None, quantize_x: bool
    ) -> None:
        convention = declaration.convention if declaration else None
        self._stacks = take_stacks(stored, convention)
        self._contents = sort_tensors(stored, convention)
        self._quantize_x = quantize_x
        if declaration:
            declaration.check_supported()
            if not self._contents.packed and not self._stacks:
                raise ValueError(f"{declaration.where} declares FP4, but no layer is stored packed")
        self.state = {name: each.read() for name, each in self._contents.plain.items()}
        self.experts: dict[str, tuple[Experts, StoredExperts]] = {}
        self.has_model = False

    def swap_layers(self, model: PreTrainedModel) -> None:
        """transformers calls this once it has built the model, and before it loads the state."""
        self.has_model = True
        contents, renaming = self._contents, Renaming(model)
        for name, packed in take_experts(model, contents, self._stacks, renaming).items():
            self.experts[name] = packed.empty_module(model.get_submodule(name)), packed
            _leave_empty(model, name)
            for bias in packed.biases.values():
                del self.state[bias.name]
        _check_plain_tensors(model, contents, renaming)
        for name, layer in contents.packed.items():
            _swap_layer(model, renaming.to_model(f"{name}.weight"), layer, self._quantize_x)
            with torch.device("cpu"):  # transformers may still have the meta device as the default
                self.state.update({f"{name}.{key}": each for key, each in layer.read().items()})


def _build(
    model_class: type[PreTrainedModel], folder: Folder, weights: _Weights, **options: Any
) -> PreTrainedModel:
    """Runs transformers' loader, and names the checkpoint in what goes wrong."""
    try:
        outcome = model_class.from_pretrained(
            None,
            state_dict=weights.state,
            # transformers deep-copies this, and with a bound method would copy the weights too.
            quantization_config=Request(lambda model: weights.swap_layers(model)),
            use_kernels=False,
            output_loading_info=True,
            **options,
        )
    except Exception as error:
        if not weights.has_model:
            # An unknown activation, for one, is a bare KeyError.
            raise ValueError(
                f"no {model_class.__name__} can be built from {folder.path / CONFIG}: {error!r}"
            ) from error
        if isinstance(error, RuntimeError):
            # Only transformers knows the shapes of the tensors that it stacks or splits.
            raise ValueError(f"the tensors of {folder.name} do not load: {error}") from error
        raise
    model, report = cast(tuple[PreTrainedModel, dict[str, Any]], outcome)
    # transformers would fill these with random numbers.
    if missing := sorted(report["missing_keys"]):
        others = f" and {len(missing) - 1} more tensors" if len(missing) > 1 else ""
        raise ValueError(f"{folder.name} lacks {missing[0]}{others} of a {model_class.__name__}")
    return model


def _usable(device: torch.device | str | int) -> torch.device:
    """A wrong device is better found before the files are read than after."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(
            f"device must be one that torch can use, got {device!r}: {error}"
        ) from None


def _stored_dtype(tensors: Iterable[Tensor]) -> torch.dtype:
    floats = (tensor for tensor in tensors if tensor.is_floating_point())
    return max(floats, key=torch.numel, default=torch.empty(0)).dtype


def _module_of(model: Module, tensor_name: str) -> Module | None:
    try:
        return model.get_submodule(tensor_name.rpartition(".")[0])
    except AttributeError:
        return None


def _leave_empty(model: PreTrainedModel, name: str) -> None:
    """Hides a module from transformers while it loads the rest."""
    model.set_submodule(name, Module())
    # Some families draw the random weights of experts from the module above them.
    parent = _module_of(model, name)
    if parent is not None and not parent._non_persistent_buffers_set:
        parent._is_hf_initialized = True  # type: ignore[assignment]


def _check_plain_tensors(model: PreTrainedModel, contents: Contents, renaming: Renaming) -> None:
    expected = model.state_dict()
    for stored in contents.plain.values():
        if (name := renaming.to_model(stored.name)) is None:
            continue
        if name in expected and expected[name].shape != stored.shape:
            raise ValueError(
                f"{stored} has shape {list(stored.shape)}, "
                f"where {CONFIG} implies {list(expected[name].shape)}"
            )
        # Whole modules that the model lacks, such as a draft head, transformers reports and drops.
        if name not in expected and (owner := _module_of(model, name)) and is_linear(owner):
            raise ValueError(f"{stored} has no place in the layer that {CONFIG} describes")


def _swap_layer(
    model: PreTrainedModel, weight_name: str | None, packed: PackedLayer, quantize_x: bool
) -> None:
    model_name = type(model).__name__
    if weight_name is None:
        raise ValueError(f"{packed.codes} is packed, but {model_name} must rearrange that weight")
    original = _module_of(model, weight_name)
    if original is None:
        spare = model._keys_to_ignore_on_load_unexpected or ()
        if any(re.search(pattern, weight_name) for pattern in spare):
            return
        raise ValueError(f"{packed.codes} has no place in the {model_name} that {CONFIG} describes")
    if not is_linear(original) or has_own_forward(original):
        raise ValueError(
            f"{packed.codes} is packed, but belongs to a {type(original).__name__}; "
            "only plain linear layers can stay packed"
        )
    if weight_name in model.all_tied_weights_keys:
        raise ValueError(
            f"{packed.codes} is packed, but {CONFIG} ties it to another weight; "
            "set tie_word_embeddings to false there"
        )
    weight = float_weight(original)
    if weight.shape != packed.shape:
        raise ValueError(
            f"{packed.codes} holds a weight of shape {list(packed.shape)}, "
            f"where {CONFIG} implies {list(weight.shape)}"
        )

    out_features, in_features = packed.shape
    layer = Linear(
        in_features,
        out_features,
        bias=original.bias is not None,
        format=packed.format.name,
        quantize_x=quantize_x,
        device="meta",
        dtype=weight.dtype,
    )
    if "input_global_scale" in packed.global_scales:
        layer.input_global_scale = torch.empty((), dtype=torch.float32, device="meta")
    # Otherwise transformers would draw random floats for a `torch.nn.Linear`.
    layer._is_hf_initialized = True  # type: ignore[assignment]
    model.set_submodule(weight_name.removesuffix(".weight"), layer)
