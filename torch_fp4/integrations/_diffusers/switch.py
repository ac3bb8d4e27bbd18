"""Sends FP4 checkpoints to our quantiser, whichever of diffusers' calls opens them.

diffusers picks a quantiser by `quant_method` alone, which names formats that are not FP4 too, and
picks none for a single file. So some of its functions are wrapped. Each leaves every other
checkpoint as it finds it.
"""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from diffusers.configuration_utils import ConfigMixin
from diffusers.loaders.single_file_model import FromOriginalModelMixin
from diffusers.models import modeling_utils
from diffusers.quantizers import auto
from diffusers.utils.constants import SAFETENSORS_WEIGHTS_NAME
from torch.nn import Module

from torch_fp4._checkpoints.exporters import declares_fp4, settings_in
from torch_fp4._checkpoints.folder import CONFIG, Folder
from torch_fp4._checkpoints.shards import open_file, read_index
from torch_fp4.integrations._diffusers import single_file
from torch_fp4.integrations._diffusers.architecture import blank_model
from torch_fp4.integrations._diffusers.config import Fp4Config, Method
from torch_fp4.integrations._diffusers.quantizer import Quantizer
from torch_fp4.integrations._guards.diffusion import guard_base_classes
from torch_fp4.integrations._guards.wrapping import wrap

_get_shard_files = modeling_utils._get_checkpoint_shard_files  # type: ignore[attr-defined]


def turn_on() -> None:
    auto.AUTO_QUANTIZER_MAPPING[Method.TORCH_FP4.value] = Quantizer
    auto.AUTO_QUANTIZATION_CONFIG_MAPPING[Method.TORCH_FP4.value] = Fp4Config
    wrap(ConfigMixin, "_dict_from_json_file", _read_config)
    wrap(auto.DiffusersAutoQuantizer, "merge_quantization_configs", _choose_config)
    wrap(FromOriginalModelMixin, "from_single_file", single_file.load)
    modeling_utils._get_checkpoint_shard_files = _find_shards  # type: ignore[attr-defined, assignment]
    guard_base_classes()  # an unpickled model has passed no other guard


def _is_fp4(folder: Folder) -> bool:
    with contextlib.suppress(ValueError, OSError):  # diffusers has its own words for those
        return declares_fp4(settings_in(folder.read_json(CONFIG)))
    return False


def _read_config(read: Callable[..., Any], cls: type, json_file: Any) -> Any:
    """Holds an FP4 model's config to the limits on files."""
    path = Path(json_file)
    if path.name != CONFIG:
        return read(cls, json_file)
    folder = Folder(str(path.parent), path.parent)
    if not _is_fp4(folder):
        config = read(cls, json_file)
        # If it is FP4 after all, it is past a limit, and is refused below.
        if not isinstance(config, dict) or not declares_fp4(settings_in(config)):
            return config
    config = folder.read_config()
    if issubclass(cls, modeling_utils.ModelMixin):
        blank = blank_model(cls, config, str(path))
        if blank and folder.has(SAFETENSORS_WEIGHTS_NAME):
            _check_room(blank, folder.path / SAFETENSORS_WEIGHTS_NAME)
    return config


def _check_room(blank: Module, weights: Path) -> None:
    """diffusers allocates the model's tensors before it compares any of them with the file's."""
    open_file(weights)  # diffusers would not say what is wrong with it
    values, size = sum(each.numel() for each in blank.parameters()), weights.stat().st_size
    if values > 2 * size:
        raise ValueError(f"{weights} has {size} bytes, where the config implies {values} values")


def _choose_config(
    merge: Callable[..., Any], cls: type, quantization_config: Any, from_args: Any
) -> Any:
    """A `quantization_config` of another library is the user's choice, and stands."""
    if declares_fp4(quantization_config) and isinstance(from_args, Fp4Config | None):
        return from_args or Fp4Config()
    return merge(cls, quantization_config, from_args)


@functools.wraps(_get_shard_files)
def _find_shards(name: Any, index_filename: Any, *args: Any, **kwargs: Any) -> Any:
    index = Path(index_filename)
    if not _is_fp4(folder := Folder(str(index.parent), index.parent)):
        return _get_shard_files(name, index_filename, *args, **kwargs)
    if not read_index(folder, index.name):
        raise ValueError(f"{index} names no file")
    try:
        return _get_shard_files(name, index_filename, *args, **kwargs)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"diffusers cannot read {index}: {error!r}") from error
