"""From config.json to transformers' config and model class, running no foreign code unasked."""

import copy
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn import Module
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING

from torch_fp4._checkpoints.folder import CONFIG, GENERATION_CONFIG, Folder
from torch_fp4._models.selection import is_linear
from torch_fp4._private_names.transformers import meta_device_safe_creation_ops
from torch_fp4.integrations._transformers.fit import bare_name

# The quantisation is ours to read. The others can name kernels on the hub, or other files.
_DROPPED_KEYS = (
    "quantization_config",
    "attn_implementation",
    "experts_implementation",
    "configuration_files",
    "transformers_weights",
)


def read_architecture(
    folder: Folder, trust_remote_code: bool, **overrides: Any
) -> tuple[type[PreTrainedModel], PreTrainedConfig, dict[str, Any]]:
    """Also returns the `overrides` that name nothing in the config."""
    settings = folder.read_config()
    where = folder.path / CONFIG
    remote = settings.get("auto_map") if isinstance(settings.get("auto_map"), dict) else None
    if remote and trust_remote_code:
        folder.fetch(["*.py"])
        config_class = _remote_class(folder, remote, "AutoConfig") or AutoConfig
    elif str(settings.get("model_type")) in CONFIG_MAPPING:
        config_class, remote = AutoConfig, None
    elif remote:
        raise ValueError(
            f"{where} needs the model's own code, which runs only with trust_remote_code"
        )
    else:
        raise ValueError(
            f"{where} has model_type {settings.get('model_type')!r}, "
            f"which transformers {transformers.__version__} does not know"
        )

    # transformers mends old configs only on its way from a file, which it wants in plain UTF-8.
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, CONFIG).write_text(json.dumps(_cleaned(settings)))
        try:
            config, unused = config_class.from_pretrained(
                scratch, trust_remote_code=False, return_unused_kwargs=True, **overrides
            )
        except Exception as error:  # each field's validator has its own kind
            raise ValueError(f"{where} is not a valid config: {error}") from error
    model_class = remote and _remote_class(folder, remote, "AutoModelForCausalLM", "AutoModel")
    others = {key: value for key, value in overrides.items() if key in unused}
    return model_class or _library_class(config, where), config, others


def blank_model(model_class: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel:
    """The float model on the meta device."""
    with torch.device("meta"), meta_device_safe_creation_ops():
        return model_class(copy.deepcopy(config))


def towers_of(folder: Folder, trust_remote_code: bool) -> list[str]:
    """The outermost parts of a model with vision that lie outside its language model."""
    model_class, config, _ = read_architecture(folder, trust_remote_code)
    if not any("vision" in name for name in config.sub_configs):
        return []
    model = blank_model(model_class, config)
    text_config, head = model.config.get_text_config(), model.get_output_embeddings()
    towers: list[str] = []

    def is_text(module: Module) -> bool:
        return getattr(module, "config", None) is text_config

    def search(owner: Module, prefix: str) -> None:
        for name, child in owner.named_children():
            if not any(map(is_text, child.modules())):
                if any(map(is_linear, child.modules())) and child is not head:
                    towers.append(prefix + name)
            elif not is_text(child):
                search(child, f"{prefix}{name}.")

    if text_config is not model.config:
        search(model, "")
    return towers


def read_generation_config(folder: Folder) -> GenerationConfig | None:
    if not folder.has(GENERATION_CONFIG):
        return None
    settings = folder.read_json(GENERATION_CONFIG)
    try:
        return GenerationConfig.from_dict(settings)
    except Exception as error:  # validators raise errors of any kind
        raise ValueError(f"{folder.path / GENERATION_CONFIG} is not valid: {error}") from error


def _cleaned(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _cleaned(value) if isinstance(value, dict) and key != "label2id" else value
        for key, value in settings.items()
        if not key.lstrip("_").startswith(_DROPPED_KEYS)
    }


def _remote_class(folder: Folder, auto_map: dict[str, Any], *keys: str) -> Any:
    reference = next((auto_map[key] for key in keys if key in auto_map), None)
    return reference and get_class_from_dynamic_module(reference, folder.path)


def _library_class(config: PreTrainedConfig, where: Path) -> type[PreTrainedModel]:
    spellings = {bare_name(name): name for name in dir(transformers)}
    for name in map(str, config.architectures if isinstance(config.architectures, list) else ()):
        respelt = spellings.get(bare_name(name), name)
        found = getattr(transformers, name, None) or getattr(transformers, respelt, None)
        is_model = isinstance(found, type) and issubclass(found, PreTrainedModel)
        if is_model and found.config_class is type(config):  # type: ignore[union-attr]
            return found  # type: ignore[return-value]
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]  # type: ignore[return-value]
    raise ValueError(
        f"{where} must name a model class of transformers in architectures, "
        f"got {config.architectures}"
    )
