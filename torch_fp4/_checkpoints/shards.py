"""The tensors of a checkpoint by name, whichever of its safetensors files holds them."""

from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from torch_fp4._checkpoints.folder import INDEX, SINGLE_FILE, Folder

# Each is opened before any tensor is checked. The largest models have a few hundred.
_MAX_SHARDS = 4096


@dataclass(frozen=True)
class Stored:
    """A tensor of which only the header has been read."""

    name: str
    path: Path
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    _file: Any

    def read(self) -> Tensor:
        try:
            if self.dtype == "F4":
                # safetensors 0.8 gets the shape of this type right only from a mapped file.
                tensor: Tensor = safe_open(self.path, "pt").get_tensor(self.name).clone()
            else:
                tensor = self._file.get_tensor(self.name)
        except (SafetensorError, RuntimeError) as error:
            raise ValueError(f"{self} cannot be read: {error}") from None
        return tensor

    def __str__(self) -> str:
        return f"{self.name} in {self.path}"


def open_shards(folder: Folder, *, mapped: bool) -> dict[str, Stored]:
    """Mapped tensors take no memory of their own, but are valid only while the files stay whole."""
    folder.fetch_named([SINGLE_FILE])
    # Where there are both, transformers too reads the single file.
    if folder.has(SINGLE_FILE):
        return _open_file(folder.path / SINGLE_FILE, mapped)
    if not folder.has(INDEX):
        raise FileNotFoundError(
            f"{folder.name} has neither {SINGLE_FILE} nor {INDEX}; pickled weights "
            "(.bin, .pt) are never loaded, as they can run code"
        )

    file_of = _read_index(folder)
    file_names = sorted(set(file_of.values()))
    folder.fetch_named(file_names)
    if absent := [name for name in file_names if not folder.has(name)]:
        raise FileNotFoundError(f"{folder.name} has no {absent[0]}, which {INDEX} lists")
    shards = {name: _open_file(folder.path / name, mapped) for name in file_names}

    # A tensor that the index leaves out still counts: it may change what its layer means.
    tensors = {name: stored for shard in shards.values() for name, stored in shard.items()}
    for name, file_name in file_of.items():
        if name not in shards[file_name]:
            raise ValueError(f"{folder.path / file_name} has no {name}, which {INDEX} puts there")
        tensors[name] = shards[file_name][name]
    return tensors


def _read_index(folder: Folder) -> dict[str, str]:
    file_of = folder.read_json(INDEX).get("weight_map")
    if not isinstance(file_of, dict) or not all(isinstance(each, str) for each in file_of.values()):
        raise ValueError(f"{folder.path / INDEX} must have a weight_map from tensors to file names")
    file_names = set(file_of.values())
    if (count := len(file_names)) > _MAX_SHARDS:
        raise ValueError(
            f"{folder.path / INDEX} names {count} files, over the limit of {_MAX_SHARDS}"
        )
    for file_name in file_names:
        # Windows' rules know both separators. Links pass, as the hub's cache is made of them.
        path = PureWindowsPath(file_name)
        if path.anchor or ".." in path.parts:
            raise ValueError(f"{folder.path / INDEX} names {file_name!r}, which leaves the folder")
        if path.suffix != ".safetensors":
            raise ValueError(f"{folder.path / INDEX} names {file_name!r}, not a safetensors file")
    return file_of


def _open_file(path: Path, mapped: bool) -> dict[str, Stored]:
    try:
        file = safe_open(path, "pt", backend="mmap" if mapped else "pread")
    except SafetensorError as error:
        raise ValueError(f"{path} is cut off, or is not a safetensors file: {error}") from None
    headers = {name: file.get_slice(name) for name in file.offset_keys()}
    return {
        name: Stored(name, path, header.get_dtype(), tuple(header.get_shape()), file)
        for name, header in headers.items()
    }
