"""Tells from a checkpoint's settings which library wrote it."""

from typing import Any

from torch_fp4._checkpoints.convention import Convention, Settings
from torch_fp4._checkpoints.exporters.auto_round import AutoRound
from torch_fp4._checkpoints.exporters.compressed_tensors import CompressedTensors
from torch_fp4._checkpoints.exporters.gpt_oss import GptOss
from torch_fp4._checkpoints.exporters.modelopt import ModelOpt
from torch_fp4._checkpoints.exporters.plain_fp8 import EXPERT_DTYPE, PlainFp8
from torch_fp4._checkpoints.exporters.quark import Quark

_BY_METHOD = {
    method: exporter
    for exporter in (ModelOpt, CompressedTensors, Quark, GptOss, AutoRound, PlainFp8)
    for method in exporter.methods
}


def settings_in(config: Settings) -> Any:
    """A config's `quantization_config`, which a model with several parts may keep in its text's."""
    holders = (config, config.get("text_config"))
    found = (own_settings(each) for each in holders if isinstance(each, dict))
    return next(filter(None, found), None)


def own_settings(config: Settings) -> Any:
    """DeepSeek says that its experts are FP4 beside its `quantization_config`, not within it."""
    settings = config.get("quantization_config")
    if isinstance(settings, dict) and _method_of(settings) == "fp8" and EXPERT_DTYPE in config:
        return settings | {EXPERT_DTYPE: config[EXPERT_DTYPE]}
    return settings


def convention_of(settings: Any, where: str) -> Convention:
    if not isinstance(settings, dict):
        raise ValueError(f"{where} must hold its quantisation settings as a JSON object")
    settings = _flattened(settings)
    if (method := _method_of(settings)).lower() not in _BY_METHOD:
        raise ValueError(
            f"{where} has quant_method {method!r}; FP4 checkpoints of 'modelopt', "
            "'compressed-tensors', 'quark', 'auto-round' and 'mxfp4' (gpt-oss) are supported"
        )
    return _BY_METHOD[method.lower()](settings, where)


def declares_fp4(settings: Any) -> bool:
    """Never raises, as the settings may be any library's."""
    return is_known(settings) and convention_of(settings, "").is_fp4


def is_known(settings: Any) -> bool:
    """Whether they are of an exporter that we read, whatever format they declare."""
    return isinstance(settings, dict) and _method_of(_flattened(settings)).lower() in _BY_METHOD


def _flattened(settings: dict[str, Any]) -> dict[str, Any]:
    """Some configs hold the whole of ModelOpt's own file, with its settings a level down."""
    if not isinstance(nested := settings.get("quantization"), dict):
        return settings
    return nested | {key: value for key, value in settings.items() if key != "quantization"}


def _method_of(settings: Settings) -> str:
    # Older ModelOpt exports name no method, and those made from FP8 keep their source's.
    method = settings.get("quant_method")
    return "modelopt" if "quant_algo" in settings and method in (None, "fp8") else str(method)
