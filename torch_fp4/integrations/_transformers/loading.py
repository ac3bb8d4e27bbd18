"""`torch_fp4.from_pretrained`: opens the files, then calls the model class's own `from_pretrained`.

The files are ours to open because transformers reads JSON in plain UTF-8 alone, and lets a config
choose code to run. All that follows is as for `AutoModel`.
"""

import copy
import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from torch_fp4 import _checks
from torch_fp4._checkpoints.checkpoint import Checkpoint, read_convention
from torch_fp4._checkpoints.folder import CONFIG, HUB_OPTIONS, Folder
from torch_fp4._checkpoints.stored import FLOAT_DTYPES, TORCH_DTYPES, Stored
from torch_fp4._models.quantization import usable_device
from torch_fp4.integrations._transformers import quantizer  # noqa: F401
from torch_fp4.integrations._transformers.architecture import (
    blank_model,
    read_architecture,
    read_generation_config,
)
from torch_fp4.integrations._transformers.config import Fp4Config, Request
from torch_fp4.integrations._transformers.packed_layers import experts_in
from torch_fp4.integrations._transformers.renaming import Renaming
from torch_fp4.nn._unfused_experts import UnfusedExperts

_Device = torch.device | str | int


def from_pretrained(
    folder_or_hub_id: str | os.PathLike[str],
    *,
    device: _Device,
    quantize_x: bool,
    precision: str,
    device_mesh: Any,
    parallel_plan: Mapping[str, Any] | None,
    quantization_config: Fp4Config | None = None,
    **options: Any,
) -> PreTrainedModel:
    if not isinstance(quantization_config, Fp4Config | None):
        raise TypeError(
            f"quantization_config must be an Fp4Config, got {type(quantization_config).__name__}"
        )
    request = Request.of(quantization_config or Request())
    if quantize_x:
        recipe = request.recipe and dataclasses.replace(request.recipe, quantize_x=True)
        request = dataclasses.replace(request, recipe=recipe, quantize_x=True)
    _checks.check_precision(precision)
    if precision != "exact":
        request = dataclasses.replace(request, precision=precision)
    is_split = device_mesh is not None or parallel_plan is not None
    if options.get("device_map") is not None and (is_split or str(device) != "cpu"):
        raise ValueError("device_map must be given alone, got device or device_mesh as well")
    if is_split:
        from torch_fp4.parallel._loading import parallelizer

        parallelize = parallelizer(device_mesh, parallel_plan, device)

    of_files = (*HUB_OPTIONS, "subfolder", "variant")
    where = {key: options.pop(key) for key in of_files if key in options}
    folder = Folder.open(folder_or_hub_id, **where)
    if read_convention(folder) is None and request.recipe is None:
        raise ValueError(
            f"{folder.name} is not an FP4 checkpoint, as its {CONFIG} has no quantization_config; "
            "pass quantization_config=Fp4Config() to quantise it as it loads"
        )
    if not is_split:
        return load_model(folder, request, device=device, **options)

    # The weights stay mapped from the files until each rank has copied its own part.
    checkpoint = Checkpoint.open(folder, mapped=True)
    request = dataclasses.replace(request, checkpoint=checkpoint, defers_experts=True)
    model = load_model(folder, request, **options)
    renaming = Renaming(blank_model(type(model), model.config))
    deferred = list(experts_in(model, checkpoint, renaming))
    parallelize(model)
    for name, stored in deferred:
        if not isinstance(experts := model.get_submodule(name), UnfusedExperts):  # never split
            stored.fill(experts, usable_device(device))  # type: ignore[arg-type]
    return model.to(device)  # type: ignore[no-any-return]


def load_model(
    folder: Folder,
    request: Request | None = None,
    *,
    dtype: torch.dtype | str | None = None,
    device: _Device = "cpu",
    trust_remote_code: bool = False,
    **options: Any,
) -> PreTrainedModel:
    """Loads an FP4 checkpoint or a float one."""
    dtype = _parse_dtype(options.pop("torch_dtype", dtype))
    device, request = usable_device(device), request or Request()
    model_class, config, options = read_architecture(folder, trust_remote_code, **options)
    options["config"] = config = copy.deepcopy(options.get("config", config))
    vars(config).pop("quantization_config", None)  # the files say how they are stored
    options.setdefault("use_kernels", False)
    options.setdefault("generation_config", read_generation_config(folder))

    # Tensors on their way to a GPU need no memory of their own here.
    checkpoint = request.checkpoint or Checkpoint.open(folder, mapped=device.type != "cpu")
    is_mapped_out = options.get("device_map") is not None
    try:
        loaded = model_class.from_pretrained(
            None,
            state_dict={stored.name: _Unread(stored) for stored in checkpoint.tensors},
            dtype=dtype or _declared_dtype(config, folder) or _stored_dtype(checkpoint),
            quantization_config=dataclasses.replace(
                request, checkpoint=checkpoint, device=None if is_mapped_out else device
            ),
            **options,
        )
    except Exception as error:
        _name_the_files(error, folder, model_class, config)
        raise
    model = loaded[0] if options.get("output_loading_info") else loaded  # type: ignore[index]
    model.name_or_path = model.config.name_or_path = folder.name
    if device.type != "cpu":
        model.to(device)
    return loaded


@dataclasses.dataclass(frozen=True)
class _Unread:
    """transformers indexes a tensor of the state with `...` when it wants the values."""

    stored: Stored

    def __getitem__(self, index: Any) -> Tensor:
        return self.stored.read()[index]


def _name_the_files(error: Exception, folder: Folder, model_class: Any, config: Any) -> None:
    """Raises a better error, if there is one than transformers' own."""
    try:
        blank_model(model_class, config)
    except Exception as cause:  # an unknown activation, for one, is a bare KeyError
        raise ValueError(
            f"no {model_class.__name__} can be built from {folder.path / CONFIG}: {cause!r}"
        ) from error
    # Only transformers knows the shapes of the tensors that it stacks, or what a config may hold.
    is_unnamed = folder.name not in str(error) and str(folder.path) not in str(error)
    is_refusal = isinstance(error, RuntimeError | ValueError)
    if is_unnamed and is_refusal and not isinstance(error, torch.OutOfMemoryError):
        raise ValueError(f"{folder.name} does not load: {error}") from error


def _parse_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype is None or dtype == "auto":
        return None
    parsed = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(parsed, torch.dtype):
        raise ValueError(f"dtype must be a torch.dtype, the name of one, or 'auto', got {dtype!r}")
    _checks.check_float("dtype", parsed)
    return parsed


def _declared_dtype(config: Any, folder: Folder) -> Any:
    """An older config may have one for each part, with the whole model's under the empty name."""
    declared = config.dtype.get("") if isinstance(config.dtype, dict) else config.dtype
    if not isinstance(declared, torch.dtype | str | None):
        raise ValueError(f"{folder.path / CONFIG} must name a dtype, got {config.dtype!r}")
    return declared


def _stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    floats = [each for each in checkpoint.plain.values() if each.dtype in FLOAT_DTYPES]
    largest = max(floats, key=lambda each: torch.Size(each.shape).numel(), default=None)
    return TORCH_DTYPES[largest.dtype] if largest else torch.float32
