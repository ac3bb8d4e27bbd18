"""Opens an FP4 file for `from_single_file`, whose converters know nothing of scales.

They rename weights, and split and reorder their rows. So each packed weight goes through them as a
small tensor of row numbers, and what comes out says which rows each of the model's layers has.
"""

import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from diffusers.loaders import single_file_utils
from torch import Tensor

from torch_fp4._checkpoints.checkpoint import Checkpoint
from torch_fp4._checkpoints.convention import Convention
from torch_fp4._checkpoints.exporters import comfyui, convention_of
from torch_fp4._checkpoints.exporters.comfyui import ComfyUi
from torch_fp4._checkpoints.exporters.compressed_tensors import CompressedTensors
from torch_fp4._checkpoints.exporters.modelopt import ModelOpt
from torch_fp4._checkpoints.folder import HUB_OPTIONS
from torch_fp4._checkpoints.fp8 import Fp8Layer
from torch_fp4._checkpoints.layers import PackedLayer
from torch_fp4._checkpoints.shards import open_file
from torch_fp4._checkpoints.stored import CODE_DTYPES, Stored
from torch_fp4._formats import BLOCKED
from torch_fp4._private_names.diffusers import (
    extract_repo_id_and_weights_name,
    get_model_file,
    get_single_file_loadable_mapping_class,
)
from torch_fp4.integrations._diffusers.config import COMFYUI, MODELOPT, Fp4Config, Method
from torch_fp4.integrations._diffusers.plan import Weight, packed_layers_of

# In a file that holds a whole pipeline, the names of the transformer's tensors begin so.
_PREFIX = "model.diffusion_model."
_OPTION = 'quantization_config=Fp4Config(layout="comfyui") or Fp4Config(layout="modelopt")'


@dataclasses.dataclass(eq=False)
class FileRequest:
    """Takes the place of `quantization_config`. A float file has no `layers`."""

    name: str
    config: Fp4Config
    device: Any
    layers: dict[str, PackedLayer | Fp8Layer] = dataclasses.field(default_factory=dict)
    convention: Convention | None = None
    quant_method = Method.TORCH_FP4

    def row_numbers(self) -> dict[str, Tensor]:
        """For each packed weight, [rows, 2]: the number of its layer, and of the row."""
        return {
            f"{name}.weight": torch.cartesian_prod(
                torch.tensor([number]), torch.arange(layer.shape[0])
            )
            for number, (name, layer) in enumerate(self.layers.items())
        }

    def take_weights(self, converted: dict[str, Tensor]) -> dict[str, Weight]:
        """Moves the row numbers out of `converted`."""
        layers, weights = list(self.layers.items()), {}
        for key in list(converted) if layers else ():
            if converted[key].dtype != torch.int64 or not key.endswith(".weight"):
                continue
            numbers = converted.pop(key)
            if numbers.shape[1:] != (2,) or len(numbers[:, 0].unique()) != 1:
                raise ValueError(
                    f"{key} is packed in {self.name}, but diffusers must join it from several "
                    "weights or rearrange its columns, which is not supported"
                )
            (name, layer), rows = layers[int(numbers[0, 0])], numbers[:, 1]
            is_whole = torch.equal(rows, torch.arange(layer.shape[0]))
            is_weight_only = isinstance(self.convention, ComfyUi) and (
                self.convention.is_weight_only(name)
            )
            weight = Weight(layer, None if is_whole else rows, is_weight_only)
            weights[key.removesuffix(".weight")] = weight
        return weights


def load(
    from_single_file: Callable[..., Any],
    cls: type,
    pretrained_model_link_or_path_or_dict: Any = None,
    **options: Any,
) -> Any:
    """A `quantization_config` of another library is the user's choice, and stands."""
    source, config = pretrained_model_link_or_path_or_dict, options.get("quantization_config")
    if not isinstance(config, Fp4Config | None):
        return from_single_file(cls, source, **options)
    name = str(source) if isinstance(source, str | os.PathLike) else "the state dict"
    request = FileRequest(name, config or Fp4Config(), options.get("device") or "cpu")
    is_transformer = "Transformer" in str(get_single_file_loadable_mapping_class(cls))
    tensors, metadata = _open(source, name, options) if is_transformer else ({}, {})
    if not any(_is_fp4(each, tensors) for each in tensors.values()):
        if config:
            options["quantization_config"] = request
        return from_single_file(cls, source, **options)

    request.convention = _convention_of(tensors, metadata, name, request.config.layout)
    checkpoint = Checkpoint.of(name, tensors, request.convention)
    request.layers = packed_layers_of(checkpoint)
    # A copy of each, so that the model outlives its file.
    state = {key: each.read().clone() for key, each in checkpoint.plain.items()}
    if options.get("config") is None and options.get("original_config") is None:
        options |= _default_config(state, request.layers)
    options["quantization_config"] = request
    try:
        return from_single_file(cls, state | request.row_numbers(), **options)
    except (LookupError, ValueError, RuntimeError) as error:
        if name in str(error) or isinstance(error, torch.OutOfMemoryError):
            raise
        raise ValueError(f"{name} does not fit {cls.__name__}: {error!r}") from error


def _open(
    source: Any, name: str, options: dict[str, Any]
) -> tuple[dict[str, Stored], dict[str, str]]:
    """The transformer's tensors, and the header's metadata. Other kinds of file have neither."""
    tensors: dict[str, Stored] = {}
    metadata: dict[str, str] = {}
    if isinstance(source, dict):
        given = {key: each for key, each in source.items() if isinstance(each, Tensor)}
        tensors = {key: Stored.of(key, Path(name), each) for key, each in given.items()}
    elif name.endswith(".safetensors"):
        path = name
        if not os.path.isfile(name):
            repository, file_name = extract_repo_id_and_weights_name(name)
            hub = {key: options[key] for key in (*HUB_OPTIONS, "proxies") if key in options}
            path = get_model_file(repository, weights_name=file_name, **hub)
        tensors, metadata = open_file(Path(path))
    inner = {key.removeprefix(_PREFIX): tensors[key] for key in tensors if key.startswith(_PREFIX)}
    renamed = {key: dataclasses.replace(each, name=key) for key, each in inner.items()}
    return renamed or tensors, metadata


def _is_fp4(codes: Stored, tensors: Mapping[str, Stored]) -> bool:
    has_global_scale = f"{codes.owner}.{ModelOpt.weight_global_scale}" in tensors
    is_weight = codes.own_name == ModelOpt.codes and has_global_scale
    return codes.dtype in CODE_DTYPES and (is_weight or codes.own_name == CompressedTensors.codes)


def _convention_of(
    tensors: dict[str, Stored], metadata: Mapping[str, str], name: str, layout: str | None
) -> Convention:
    """ComfyUI's marks leave `tensors`."""
    if any(each.own_name == CompressedTensors.codes for each in tensors.values()):
        return CompressedTensors({}, name)
    marks = comfyui.take_marks(tensors, metadata, name)
    marks = {layer.removeprefix(_PREFIX): mark for layer, mark in marks.items()}
    # The header also marks the layers of a pipeline's other parts.
    marks = {layer: mark for layer, mark in marks.items() if f"{layer}.weight" in tensors} or marks
    conventions = {
        COMFYUI: ComfyUi({"layers": marks}, name),
        MODELOPT: ModelOpt({"quant_algo": "NVFP4"}, name),
    }
    conventions[COMFYUI].check_supported()
    claimed = {COMFYUI} if marks else set()
    if "quantization_config" in metadata:
        where = f"quantization_config in {name}"
        settings = comfyui.parse_object(metadata["quantization_config"], where)
        conventions[MODELOPT] = convention_of(settings, where)
        claimed.add(MODELOPT)
    # A file with both marks may mix the two layouts, so its shapes prove nothing.
    possible = claimed or _layouts_that_fit(tensors) or set(conventions)
    if layout is not None and layout not in possible:
        raise ValueError(
            f"{name} has the layout {possible.pop()!r}, but layout={layout!r} is asked"
        )
    if layout is None and len(possible) > 1:
        raise ValueError(
            f"{name} does not say whether ComfyUI or ModelOpt wrote it. Their NVFP4 tensors can "
            f"have the same names and shapes, but order their bytes differently; pass {_OPTION}"
        )
    return conventions[layout or possible.pop()]


def _layouts_that_fit(tensors: Mapping[str, Stored]) -> set[str]:
    """Blocked scales are padded to whole tiles, which tells wherever a layer does not fill them."""
    fitting = {COMFYUI, MODELOPT}
    for codes in tensors.values():
        if _is_fp4(codes, tensors) and (scale := tensors.get(f"{codes.owner}.weight_scale")):
            shape = comfyui.row_scale_shape(codes)
            shapes = {COMFYUI: BLOCKED.padded(*shape), MODELOPT: shape}
            fitting &= {layout for layout in shapes if shapes[layout] == scale.shape}
    return fitting


def _default_config(
    plain: dict[str, Tensor], layers: Mapping[str, PackedLayer | Fp8Layer]
) -> dict[str, str]:
    """diffusers tells models apart by the shapes of their weights, which row numbers lack."""
    weights = {
        f"{name}.weight": torch.empty(layer.shape, device="meta") for name, layer in layers.items()
    }
    found = single_file_utils.fetch_diffusers_config(plain | weights)
    return {"config": found["pretrained_model_name_or_path"], "subfolder": "transformer"}
