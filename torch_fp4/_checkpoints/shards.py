"""The tensors of a checkpoint by name, whichever of its safetensors files holds them."""

import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from torch_fp4._checkpoints.folder import Folder
from torch_fp4._checkpoints.stored import Stored

# Each is opened before any tensor is checked. The largest models have a few hundred.
_MAX_SHARDS = 4096
# A process may have as few as 256 files open, and layers are read nearly in the files' order.
_MAX_OPEN_SHARDS = 8

_Opener = Callable[[Path], Any]


def open_shards(folder: Folder, files: Iterable[Path] | None, *, mapped: bool) -> dict[str, Stored]:
    """Mapped tensors take no memory of their own, but are valid only while the files stay whole."""
    paths = _find_files(folder) if files is None else list(files)
    for path in paths:
        if path.suffix != ".safetensors":
            raise ValueError(f"{path} is never loaded, as pickled weights can run code")
        if not os.path.isfile(path):  # Path.is_file raises for a name that is too long
            raise FileNotFoundError(f"{folder.name} has no {path.name}, which {folder.index} lists")
    opener = functools.lru_cache(_MAX_OPEN_SHARDS)(functools.partial(_open_file, mapped=mapped))
    shards = {path: _read_header(path, opener) for path in paths}
    # A tensor that the index leaves out still counts: it may change what its layer means.
    tensors = {name: stored for shard in shards.values() for name, stored in shard.items()}
    for name, file_name in read_index(folder).items():
        if (shard := shards.get(folder.path / file_name)) is None:
            continue  # the caller chose other files
        if name not in shard:
            raise ValueError(
                f"{folder.path / file_name} has no {name}, which {folder.index} puts there"
            )
        tensors[name] = shard[name]
    return tensors


def read_index(folder: Folder, index: str | None = None) -> dict[str, str]:
    """The file of each tensor. Where there is a single file too, transformers reads that alone."""
    index = index or folder.index
    if (index == folder.index and folder.has(folder.single_file)) or not folder.has(index):
        return {}
    file_of = folder.read_json(index).get("weight_map")
    if not isinstance(file_of, dict) or not all(isinstance(each, str) for each in file_of.values()):
        raise ValueError(f"{folder.path / index} must have a weight_map from tensors to file names")
    file_names = set(file_of.values())
    if (count := len(file_names)) > _MAX_SHARDS:
        raise ValueError(
            f"{folder.path / index} names {count} files, over the limit of {_MAX_SHARDS}"
        )
    for file_name in file_names:
        # Windows' rules know both separators. Links pass, as the hub's cache is made of them.
        path = PureWindowsPath(file_name)
        if path.anchor or ".." in path.parts:
            raise ValueError(f"{folder.path / index} names {file_name!r}, which leaves the folder")
        if path.suffix != ".safetensors":
            raise ValueError(f"{folder.path / index} names {file_name!r}, not a safetensors file")
    return file_of


def open_file(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """The mapped tensors of a file that belongs to no folder, and its header's metadata."""
    opener = functools.cache(functools.partial(_open_file, mapped=True))
    return _read_header(path, opener), opener(path).metadata() or {}


def _find_files(folder: Folder) -> list[Path]:
    folder.fetch_named([folder.single_file, folder.index])
    if folder.has(folder.single_file):
        return [folder.path / folder.single_file]
    if not folder.has(folder.index):
        raise FileNotFoundError(
            f"{folder.name} has neither {folder.single_file} nor {folder.index}; pickled weights "
            "(.bin, .pt) are never loaded, as they can run code"
        )
    names = sorted(set(read_index(folder).values()))
    folder.fetch_named(names)
    return [folder.path / name for name in names]


def _open_file(path: Path, mapped: bool) -> Any:
    try:
        return safe_open(path, "pt", backend="mmap" if mapped else "pread")
    except SafetensorError as error:
        raise ValueError(f"{path} is cut off, or is not a safetensors file: {error}") from None


def _read_header(path: Path, opener: _Opener) -> dict[str, Stored]:
    file, tensors = opener(path), {}
    for name in file.offset_keys():
        header = file.get_slice(name)
        read = functools.partial(_read_tensor, name, path, header.get_dtype(), opener)
        tensors[name] = Stored(name, path, header.get_dtype(), tuple(header.get_shape()), read)
    return tensors


def _read_tensor(name: str, path: Path, dtype: str, opener: _Opener) -> Tensor:
    try:
        with torch.device("cpu"):  # the caller may have another as the default
            if dtype == "F4":
                # safetensors 0.8 gets the shape of this type right only from a mapped file.
                tensor: Tensor = _open_file(path, mapped=True).get_tensor(name).clone()
            else:
                tensor = opener(path).get_tensor(name)
    except (SafetensorError, RuntimeError) as error:
        raise ValueError(f"{name} in {path} cannot be read: {error}") from None
    return tensor
