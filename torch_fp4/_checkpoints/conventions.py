"""How each exporter names a packed layer's tensors, and which of its settings we can honour."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch_fp4._checkpoints.folder import CONFIG, MODELOPT_CONFIG, Folder

_Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Convention:
    name: str
    codes: str | None  # None if only stacks of experts are packed
    weight_global_scale: str | None
    input_global_scale: str | None
    global_scales_divide: bool
    # What the settings ask for that we do not do. Which layers are packed is left to the tensors,
    # as every exporter has its own syntax for that.
    unsupported: Callable[[_Settings], Iterator[str]]


def _unsupported_groups(settings: _Settings) -> Iterator[str]:
    for name, group in (settings.get("config_groups") or {}).items():
        weights = group.get("weights")
        if weights and (weights.get("type"), weights.get("num_bits")) != ("float", 4):
            yield f"{weights.get('num_bits')}-bit {weights.get('type')} weights in {name}"


def _unsupported_in_modelopt(settings: _Settings) -> Iterator[str]:
    plain = ("NVFP4", "W4A16_NVFP4", "MXFP4")
    algorithms = [settings.get("quant_algo")]
    if algorithms == ["MIXED_PRECISION"]:
        layers = settings.get("quantized_layers") or {}
        algorithms = [layer.get("quant_algo") for layer in layers.values()]
    yield from (f"quant_algo {each!r}" for each in algorithms if each not in plain)
    yield from _unsupported_groups(settings)


def _unsupported_in_compressed_tensors(settings: _Settings) -> Iterator[str]:
    yield from _unsupported_groups(settings)
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        yield "sparse storage (sparsity_config)"
    for name, group in (settings.get("transform_config") or {}).get("config_groups", {}).items():
        # The other locations are already folded into the weights.
        if any(
            each["location"] not in ("weight_input", "weight_output") for each in group["apply"]
        ):
            yield f"a transform of activations at run time (transform_config {name})"


def _unsupported_in_quark(settings: _Settings) -> Iterator[str]:
    schemes = [
        settings.get("global_quant_config") or {},
        *(settings.get("layer_quant_config") or {}).values(),
        *(settings.get("layer_type_quant_config") or {}).values(),
    ]
    for weight in filter(None, (scheme.get("weight") for scheme in schemes)):
        if isinstance(weight, list):
            yield "weights quantised in several stages"
        elif (weight.get("dtype"), weight.get("scale_format")) != ("fp4", "e8m0"):
            yield f"{weight.get('dtype')} weights with {weight.get('scale_format')} scales"
    for algorithm in settings.get("algo_config") or ():
        online = any(algorithm.get(key) for key in ("online_r1_rotation", "r3", "r4"))
        if online or algorithm.get("name") == "quarot":
            yield "a rotation of activations at run time (algo_config)"


MODELOPT = Convention(
    "modelopt", "weight", "weight_scale_2", "input_scale", False, _unsupported_in_modelopt
)
COMPRESSED_TENSORS = Convention(
    "compressed-tensors",
    "weight_packed",
    "weight_global_scale",
    "input_global_scale",
    True,
    _unsupported_in_compressed_tensors,
)
QUARK = Convention("quark", "weight", None, None, False, _unsupported_in_quark)
GPT_OSS = Convention("mxfp4", None, None, None, False, lambda settings: iter(()))
_BY_METHOD = {each.name: each for each in (MODELOPT, COMPRESSED_TENSORS, QUARK, GPT_OSS)}
_BY_METHOD["modelopt_fp4"] = MODELOPT


@dataclass(frozen=True)
class Declaration:
    """What a checkpoint says of its own quantisation, and in which file."""

    convention: Convention
    settings: _Settings
    where: str

    def check_supported(self) -> None:
        try:
            unsupported = next(self.convention.unsupported(self.settings), None)
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"{self.where} has malformed quantisation settings: {error}") from None
        if unsupported:
            raise ValueError(f"{self.where} asks for {unsupported}, which is not supported")


def read_declaration(folder: Folder, config: Mapping[str, Any]) -> Declaration | None:
    """None for a checkpoint that is not quantised."""
    holders = (config, config.get("text_config"))
    found = (each.get("quantization_config") for each in holders if isinstance(each, dict))
    settings, where = next(filter(None, found), None), str(folder.path / CONFIG)
    if settings is None and folder.has(MODELOPT_CONFIG):
        settings = folder.read_json(MODELOPT_CONFIG).get("quantization", {})
        where = str(folder.path / MODELOPT_CONFIG)
    if settings is None:
        return None
    if not isinstance(settings, dict):
        raise ValueError(f"{where} must hold its quantisation settings as a JSON object")

    # Older ModelOpt exports name no method.
    method = str(settings.get("quant_method", "modelopt" if "quant_algo" in settings else None))
    if method.lower() not in _BY_METHOD:
        raise ValueError(
            f"{where} has quant_method {method!r}; FP4 checkpoints of 'modelopt', "
            "'compressed-tensors', 'quark' and 'mxfp4' (gpt-oss) are supported"
        )
    return Declaration(_BY_METHOD[method.lower()], settings, where)
