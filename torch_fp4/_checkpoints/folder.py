"""A model's folder, on disk or on the hub, and the small files in it."""

import codecs
import glob
import json
import os
import posixpath
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"

TOKENIZER_CODE = "tokenization*.py"
TOKENIZER_FILES = (
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "bpe.codes",
    "chat_template.*",
    "merges.txt",
    "*processor_config.json",
    "sentencepiece*.model",
    "*.spm",
    "special_tokens_map.json",
    "spiece.model",
    "tekken.json",
    "*.tiktoken",
    "tiktoken.model",
    "tokenizer.json",
    "tokenizer.model*",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)
# With a trillion parameters, the index and a config that lists every layer are a quarter of these.
_MAX_JSON_BYTES = 128 * 2**20
_MAX_CONFIG_BYTES = 32 * 2**20
# Well below Python's limit on recursion, which transformers meets as it copies a config.
_MAX_JSON_DEPTH = 32
# A model is built before any tensor can contradict its config, so a huge count would exhaust time
# or memory. These are endings of keys, as each family begins them in its own way.
_MAX_COUNTS = {
    **dict.fromkeys(("_layers", "_n_layer", "_depth"), 4096),
    **dict.fromkeys(("_experts", "_labels"), 2**16),
}
HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")


@dataclass(frozen=True)
class Folder:
    """Files of a hub model are downloaded as they are asked for, all from one commit."""

    name: str
    path: Path
    variant: str | None = None  # of the weights, such as "fp16" in model.fp16.safetensors
    _download: Callable[[list[str]], object] | None = None

    @classmethod
    def open(
        cls,
        folder_or_hub_id: str | os.PathLike[str],
        *,
        subfolder: str = "",
        variant: str | None = None,
        **hub_options: Any,
    ) -> "Folder":
        """`hub_options` are among `HUB_OPTIONS`, and mean what they do to `snapshot_download`."""
        if variant is not None and (not isinstance(variant, str) or {"/", "\\"} & set(variant)):
            raise ValueError(f"variant must be a part of a file's name, got {variant!r}")
        name = os.fspath(folder_or_hub_id)
        path = Path(os.path.expanduser(name))
        if name and path.is_dir():
            name = os.path.join(name, subfolder) if subfolder else name
            return cls(name, path / subfolder, variant)
        if path.is_file():
            hint = "; torch_fp4.load_gguf reads its tensors" if path.suffix == ".gguf" else ""
            raise NotADirectoryError(f"{name} is a file, where a model's folder is expected{hint}")
        if not isinstance(folder_or_hub_id, str) or not _is_hub_id(name):
            raise FileNotFoundError(f"there is no folder {name!r}")

        def download(patterns: list[str]) -> Path:
            within = [posixpath.join(glob.escape(subfolder), each) for each in patterns]
            return Path(snapshot_download(name, allow_patterns=within, **hub_options))

        try:
            snapshot = download([CONFIG, GENERATION_CONFIG, MODELOPT_CONFIG])
        except (HfHubHTTPError, OSError) as error:
            raise FileNotFoundError(
                f"there is no folder {name!r}, and the hub gave no such model: {error}"
            ) from error
        hub_options["revision"] = snapshot.name  # a snapshot's folder is named for its commit
        return cls(name, snapshot / subfolder, variant, download)

    @property
    def single_file(self) -> str:
        return self._of_variant(SINGLE_FILE)

    @property
    def index(self) -> str:
        return self._of_variant(INDEX)

    def _of_variant(self, name: str) -> str:
        stem, _, suffix = name.rpartition(".")
        return name if self.variant is None else f"{stem}.{self.variant}.{suffix}"

    def fetch(self, patterns: Iterable[str]) -> None:
        if self._download:
            self._download(list(patterns))

    def fetch_named(self, names: Iterable[str]) -> None:
        self.fetch(map(glob.escape, names))

    def has(self, name: str) -> bool:
        return os.path.isfile(self.path / name)  # Path.is_file raises for a name that is too long

    def read_json(self, name: str) -> dict[str, Any]:
        path = self.path / name
        if not path.is_file():
            raise FileNotFoundError(f"{self.name} has no {name}")
        is_config = name in (CONFIG, GENERATION_CONFIG, MODELOPT_CONFIG)
        limit = _MAX_CONFIG_BYTES if is_config else _MAX_JSON_BYTES
        if (size := path.stat().st_size) > limit:
            raise ValueError(f"{path} has {size} bytes, over the limit of {limit}")
        try:
            # Given bytes, json takes a byte-order mark and UTF-16 as they come.
            content = json.loads(path.read_bytes())
            is_too_deep = _is_too_deep(content)
        except RecursionError:
            is_too_deep = True
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        if is_too_deep:
            raise ValueError(f"{path} is nested over the limit of {_MAX_JSON_DEPTH} levels")
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object, got {type(content).__name__}")
        return content

    def read_config(self) -> dict[str, Any]:
        config = self.read_json(CONFIG)
        _check_counts(config, self.path / CONFIG)
        return config

    def copy_tokenizer(self, destination: Path, *, with_code: bool) -> int:
        """Copies the tokenizer's files as transformers can read them, and returns their number."""
        patterns = [*TOKENIZER_FILES, *([TOKENIZER_CODE] if with_code else [])]
        self.fetch(patterns)
        matches = {path for pattern in patterns for path in self.path.glob(pattern)}
        names = [str(path.relative_to(self.path)) for path in matches if path.is_file()]
        for name in names:
            content = (self.path / name).read_bytes()
            if name.endswith(".json"):
                self.read_json(name)  # refuses a broken one by name
                content = content.decode(json.detect_encoding(content)).encode()
            (destination / name).parent.mkdir(exist_ok=True)
            (destination / name).write_bytes(content.removeprefix(codecs.BOM_UTF8))
        return len(names)


def _is_too_deep(value: Any, level: int = 1) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return level > _MAX_JSON_DEPTH or any(_is_too_deep(child, level + 1) for child in children)


def _check_counts(config: dict[str, Any], where: Path) -> None:
    for key, value in config.items():
        if isinstance(value, dict) and key != "label2id":
            _check_counts(value, where)
        for ending, limit in _MAX_COUNTS.items():
            if isinstance(value, int) and value > limit and f"_{key}".endswith(ending):
                raise ValueError(f"{where} has {key} = {value}, over the limit of {limit}")


def _is_hub_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True
