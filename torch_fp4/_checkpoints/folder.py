"""A model's folder, on disk or on the hub, and the small files in it."""

import codecs
import glob
import json
import os
from collections.abc import Iterable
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

_TOKENIZER_FILES = (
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


@dataclass(frozen=True)
class Folder:
    """Files of a hub model are downloaded as they are asked for, all from one commit."""

    name: str
    path: Path
    is_on_hub: bool = False

    @classmethod
    def open(cls, folder_or_hub_id: str | os.PathLike[str], revision: str | None) -> "Folder":
        name = os.fspath(folder_or_hub_id)
        path = Path(os.path.expanduser(name))
        if name and path.is_dir():
            return cls(name, path)
        if path.is_file():
            hint = "; torch_fp4.load_gguf reads its tensors" if path.suffix == ".gguf" else ""
            raise NotADirectoryError(f"{name} is a file, where a model's folder is expected{hint}")
        if not isinstance(folder_or_hub_id, str) or not _is_hub_id(name):
            raise FileNotFoundError(f"there is no folder {name!r}")
        try:
            small_files = [CONFIG, GENERATION_CONFIG, MODELOPT_CONFIG, INDEX]
            snapshot = snapshot_download(name, revision=revision, allow_patterns=small_files)
        except (HfHubHTTPError, OSError) as error:
            raise FileNotFoundError(
                f"there is no folder {name!r}, and the hub gave no such model: {error}"
            ) from error
        return cls(name, Path(snapshot), is_on_hub=True)

    def fetch(self, patterns: Iterable[str]) -> None:
        if self.is_on_hub:
            # A snapshot's folder is named for its commit.
            snapshot_download(self.name, revision=self.path.name, allow_patterns=list(patterns))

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

    def copy_tokenizer(self, destination: Path, *, with_code: bool) -> int:
        """Copies the tokenizer's files as transformers can read them, and returns their number."""
        patterns = [*_TOKENIZER_FILES, *(["tokenization*.py"] if with_code else [])]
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


def _is_hub_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True
