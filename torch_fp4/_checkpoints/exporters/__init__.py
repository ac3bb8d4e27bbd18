"""Tells from a checkpoint's settings which library wrote it."""

from typing import Any

from torch_fp4._checkpoints.convention import Convention, Settings
from torch_fp4._checkpoints.exporters.compressed_tensors import CompressedTensors
from torch_fp4._checkpoints.exporters.gpt_oss import GptOss
from torch_fp4._checkpoints.exporters.modelopt import ModelOpt
from torch_fp4._checkpoints.exporters.quark import Quark

_BY_METHOD = {
    method: exporter
    for exporter in (ModelOpt, CompressedTensors, Quark, GptOss)
    for method in exporter.methods
}


def settings_in(config: Settings) -> Any:
    """A config's `quantization_config`, which a model with several parts may keep in its text's."""
    holders = (config, config.get("text_config"))
    found = (each.get("quantization_config") for each in holders if isinstance(each, dict))
    return next(filter(None, found), None)


def convention_of(settings: Any, where: str) -> Convention:
    if not isinstance(settings, dict):
        raise ValueError(f"{where} must hold its quantisation settings as a JSON object")
    if (method := _method_of(settings)).lower() not in _BY_METHOD:
        raise ValueError(
            f"{where} has quant_method {method!r}; FP4 checkpoints of 'modelopt', "
            "'compressed-tensors', 'quark' and 'mxfp4' (gpt-oss) are supported"
        )
    return _BY_METHOD[method.lower()](settings, where)


def declares_fp4(settings: Any) -> bool:
    """Never raises, as the settings may be any library's."""
    exporter = isinstance(settings, dict) and _BY_METHOD.get(_method_of(settings).lower())
    return bool(exporter and exporter(settings, "").is_fp4)


def _method_of(settings: Settings) -> str:
    # Older ModelOpt exports name no method.
    return str(settings.get("quant_method", "modelopt" if "quant_algo" in settings else None))
