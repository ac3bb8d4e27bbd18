"""Sends FP4 checkpoints to our quantiser, whichever of transformers' calls opens them.

transformers picks a quantiser by `quant_method` alone. That will not do: the same methods name
formats that are not FP4, and many ModelOpt checkpoints keep their settings in a file that it never
reads. So some of its functions are wrapped. They leave every other checkpoint as they find it.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel, modeling_utils
from transformers.utils.hub import cached_file

from torch_fp4._checkpoints.checkpoint import read_convention
from torch_fp4._checkpoints.exporters import (
    declares_fp4,
    gpt_oss,
    is_known,
    own_settings,
    settings_in,
)
from torch_fp4._checkpoints.exporters.compressed_tensors import CompressedTensors
from torch_fp4._checkpoints.folder import CONFIG, HUB_OPTIONS, MODELOPT_CONFIG, Folder
from torch_fp4._checkpoints.shards import read_index
from torch_fp4.integrations._guards.wrapping import wrap
from torch_fp4.integrations._transformers import quantizer  # noqa: F401
from torch_fp4.integrations._transformers.config import Fp4Config, Request


def turn_on() -> None:
    wrap(PreTrainedConfig, "get_config_dict", _read_config)
    wrap(modeling_utils, "get_hf_quantizer", _choose_quantizer)
    wrap(PreTrainedModel, "_finalize_model_loading", _refuse_unread_codes)


def _read_config(
    read: Callable[..., Any], cls: type, pretrained_model_name_or_path: Any, **kwargs: Any
) -> Any:
    """Adds ModelOpt's settings to the config, and holds an FP4 one to the limits on files."""
    name = os.fspath(pretrained_model_name_or_path)
    config, unused = read(cls, name, **kwargs)
    settings = settings_in(config) if isinstance(config, dict) and config else False
    if (settings is None or declares_fp4(settings)) and not os.path.isfile(name):
        where = {key: kwargs[key] for key in (*HUB_OPTIONS, "subfolder") if key in kwargs}
        path = _find(name, MODELOPT_CONFIG, where) or (settings and _find(name, CONFIG, where))
        if path and (folder := Folder(name, path.parent)).has(CONFIG):
            _add_settings(config, folder)
    return config, unused


def _find(name: str, file_name: str, where: dict[str, Any]) -> Path | None:
    found = cached_file(
        name,
        file_name,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **where,
    )
    return Path(found) if found else None


def _add_settings(config: dict[str, Any], folder: Folder) -> None:
    is_declared = settings_in(config) is not None
    if is_declared or declares_fp4(folder.read_json(MODELOPT_CONFIG).get("quantization")):
        convention = read_convention(folder)
        if convention and not is_declared:
            config["quantization_config"] = {"quant_method": "modelopt", **convention.settings}


def _choose_quantizer(
    choose: Callable[..., Any], config: Any, quantization_config: Any, *args: Any, **kwargs: Any
) -> Any:
    """A `quantization_config` of another library is the user's choice, and stands."""
    holders = (config, config.get_text_config(decoder=True))
    # Asked to quantise, we read an FP8 checkpoint too.
    is_ours = is_known if isinstance(quantization_config, Fp4Config) else declares_fp4
    declaring = [each for each in holders if is_ours(own_settings(vars(each)))]
    if declaring and isinstance(quantization_config, Fp4Config | Request | None):
        for holder in declaring:
            vars(holder).pop("quantization_config", None)
        quantization_config = quantization_config or Request()
        if os.path.isdir(name := config.name_or_path):
            folder = Folder(name, Path(name))
            # Of every variant. transformers would not name a damaged one.
            for index in folder.path.glob("model.safetensors.index*.json"):
                read_index(folder, index.name)
    return choose(config, quantization_config, *args, **kwargs)


def _refuse_unread_codes(
    finalize: Callable[..., Any], model: PreTrainedModel, load_config: Any, loading_info: Any
) -> Any:
    """transformers would pass over them, and draw those layers' weights at random."""
    endings = (f".{CompressedTensors.codes}", f"_proj{gpt_oss.CODES}")
    codes = [name for name in loading_info.unexpected_keys if name.endswith(endings)]
    if codes and loading_info.missing_keys and load_config.hf_quantizer is None:
        raise ValueError(
            f"{load_config.pretrained_model_name_or_path} has packed weights such as {min(codes)}, "
            "but the config in use has no quantization_config; use the checkpoint's own"
        )
    return finalize(model, load_config, loading_info)
