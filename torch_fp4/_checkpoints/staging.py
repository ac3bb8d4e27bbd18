"""Writes a checkpoint out of sight, and shows it only when it is whole."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from torch_fp4._checkpoints.folder import (
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    MODELOPT_CONFIG,
    SINGLE_FILE,
    TOKENIZER_CODE,
    TOKENIZER_FILES,
)

_ADAPTER_CONFIG = "adapter_config.json"
_SCRATCH_PREFIX = ".torch_fp4-unfinished-"
# Left beside a new checkpoint, an old one's files would be read as part of it.
_CHECKPOINT_FILES = (
    CONFIG,
    GENERATION_CONFIG,
    MODELOPT_CONFIG,
    INDEX,
    SINGLE_FILE,
    "model-*-of-*.safetensors",
)


@contextlib.contextmanager
def staged(
    folder: str | os.PathLike[str],
    *,
    overwrite: bool,
    with_tokenizer: bool = False,
    replaces: tuple[str, ...] = _CHECKPOINT_FILES,
) -> Iterator[Path]:
    """Gives an empty folder whose files appear in `folder` if the block ends without an error.

    `with_tokenizer` says that the tokenizer in `folder`, if any, is the earlier checkpoint's too.
    `replaces` has the patterns of that checkpoint's own files.
    """
    if not os.fspath(folder):
        raise ValueError("the folder to save in must have a name, got ''")
    target = Path(os.path.expanduser(folder)).resolve()
    exists = target.exists()
    if exists and not target.is_dir():
        raise NotADirectoryError(f"{folder} is a file, where a folder is expected")
    if exists and not overwrite and any(not _is_scratch(path) for path in target.iterdir()):
        raise FileExistsError(f"{folder} is not empty; choose a new folder, or ask to overwrite")
    if (target / _ADAPTER_CONFIG).exists():
        raise FileExistsError(
            f"{folder} holds an adapter ({_ADAPTER_CONFIG}), which transformers would load on top "
            "of the new model; move it, or choose another folder"
        )

    # A folder that exists may be a mount point or someone's working directory, so it stays put.
    home = target if exists else target.parent
    home.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=home))
    new, old = scratch / "new", scratch / "old"
    try:
        new.mkdir()
        yield new
        _flush(new)
        if exists:
            tokenizer = (*TOKENIZER_FILES, TOKENIZER_CODE) if with_tokenizer else ()
            _swap_files(new, target, old, (*replaces, *tokenizer))
        else:
            new.rename(target)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        # If even the way back failed, the earlier checkpoint is in there.
        if not any(old.glob("*")):
            shutil.rmtree(scratch, ignore_errors=True)


def _is_scratch(path: Path) -> bool:
    return path.name.startswith(_SCRATCH_PREFIX)


def _flush(folder: Path) -> None:
    mode = folder.stat().st_mode & 0o666
    for path in filter(Path.is_file, folder.rglob("*")):
        path.chmod(mode)  # safetensors makes files that only their owner can read
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _swap_files(new: Path, target: Path, old: Path, stale_patterns: tuple[str, ...]) -> None:
    """The config leaves first and arrives last, so that no mixture can ever be loaded."""
    arriving = sorted((path.name for path in new.iterdir()), key=lambda name: name == CONFIG)
    found = (path for pattern in stale_patterns for path in target.glob(pattern))
    stale = {path.relative_to(target).parts[0] for path in found}
    stale |= {name for name in arriving if os.path.lexists(target / name)}
    moves = [(target / name, old / name) for name in sorted(stale, key=lambda name: name != CONFIG)]
    moves += [(new / name, target / name) for name in arriving]

    old.mkdir()
    begun = []
    try:
        for move in moves:
            begun.append(move)
            move[0].rename(move[1])
    except BaseException:
        for source, destination in reversed(begun):
            if os.path.lexists(destination):
                destination.rename(source)
        raise
