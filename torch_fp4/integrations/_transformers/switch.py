"""Sends FP4 checkpoints to our quantiser, whichever of transformers' calls opens them.

transformers picks a quantiser by `quant_method` alone. That will not do: the same methods name
formats that are not FP4, and many ModelOpt checkpoints keep their settings in a file that it never
reads. So two of its functions are wrapped. Both leave every other checkpoint as they find it.
"""

import functools
import os
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, modeling_utils
from transformers.utils.hub import cached_file

from torch_fp4._checkpoints.checkpoint import read_convention
from torch_fp4._checkpoints.exporters import declares_fp4, settings_in
from torch_fp4._checkpoints.folder import CONFIG, HUB_OPTIONS, MODELOPT_CONFIG, Folder
from torch_fp4._checkpoints.shards import read_index
from torch_fp4.integrations._transformers import quantizer  # noqa: F401
from torch_fp4.integrations._transformers.config import Fp4Config, Request

_get_config_dict = PreTrainedConfig.get_config_dict.__func__  # type: ignore[attr-defined]
_get_hf_quantizer = modeling_utils.get_hf_quantizer  # type: ignore[attr-defined]


def turn_on() -> None:
    PreTrainedConfig.get_config_dict = classmethod(_read_config)  # type: ignore[method-assign, assignment, arg-type]
    modeling_utils.get_hf_quantizer = _choose_quantizer  # type: ignore[attr-defined]


@functools.wraps(_get_config_dict)
def _read_config(cls: type, pretrained_model_name_or_path: Any, **kwargs: Any) -> Any:
    """Adds ModelOpt's settings to the config, and holds an FP4 one to the limits on files."""
    name = os.fspath(pretrained_model_name_or_path)
    config, unused = _get_config_dict(cls, name, **kwargs)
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


@functools.wraps(_get_hf_quantizer)
def _choose_quantizer(config: Any, quantization_config: Any, *args: Any, **kwargs: Any) -> Any:
    """A `quantization_config` of another library is the user's choice, and stands."""
    holders = (config, config.get_text_config(decoder=True))
    declaring = [each for each in holders if declares_fp4(getattr(each, "quantization_config", 0))]
    if declaring and isinstance(quantization_config, Fp4Config | Request | None):
        for holder in declaring:
            vars(holder).pop("quantization_config", None)
        quantization_config = quantization_config or Request()
        if os.path.isdir(name := config.name_or_path):
            read_index(Folder(name, Path(name)))  # transformers would not name a damaged one
    return _get_hf_quantizer(config, quantization_config, *args, **kwargs)
