"""compressed-tensors' `transform_config`: rotations of a layer's input or output at run time.

The weight holds the inverse, so the rotation cannot be left out. All the layers of a group share
one matrix for each size, and an exporter may store it beside the first of them alone.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torch_fp4._checkpoints.stored import FLOAT_DTYPES, Stored

SIDES = ("input", "output")
_IN_WEIGHTS = ("weight_input", "weight_output")
_IN_ATTENTION = ("q_attn", "k_cache")
_SYLVESTER, _OTHER_HADAMARD, _ANY_MATRIX = _KINDS = ("hadamard", "random-hadamard", "random-matrix")
_GROUP_KEYS = {"type", "apply", "randomize", "requires_grad", "head_dim", "precision"}
_ENTRY_KEYS = {"targets", "ignore", "location", "inverse"}
_GROUP_NAME = re.compile(r"[\w-]+")
TENSOR_NAME = re.compile(r"(?P<layer>.+)\.[\w-]+_(input|output)\.(weight|perm)")
ATTENTION_TENSOR_NAME = re.compile(r".+\.[\w-]+_(q_attn|k_cache)\.(weight|perm)")
# No file bounds a matrix that is not stored. One of this size takes 1 GiB.
_MAX_BUILT_SIZE = 2**14


@dataclass(frozen=True)
class Transform:
    """One entry of a group's `apply`, without its targets."""

    group: str
    kind: str
    side: str
    block: int | None  # the size of the matrix; by default, the layer's whole width
    is_inverse: bool
    is_permuted: bool = False
    is_trained: bool = False

    @property
    def is_hadamard(self) -> bool:
        """Its matrix is then stored √size times too large, and is inverted by transposing it."""
        return self.kind != _ANY_MATRIX

    def tensor_name(self, layer: str, own_name: str = "weight") -> str:
        return f"{layer}.{self.group}_{self.side}.{own_name}"

    def matrix_key(self, size: int) -> tuple[str, int, bool]:
        """Equal for the rotations that share a stored matrix."""
        return self.group, size, self.is_inverse and not self.is_hadamard

    def once_read(self) -> "Transform":
        """`read_matrix` applies the permutation, which leaves another Hadamard matrix."""
        return replace(self, kind=_OTHER_HADAMARD, is_permuted=False) if self.is_permuted else self


@dataclass(frozen=True)
class Targeted:
    transform: Transform
    targets: list[str]  # names of modules or of classes, or "re:" and a regular expression
    ignore: list[str]


def _groups_in(settings: Mapping[str, Any]) -> Any:
    return (settings.get("transform_config") or {}).get("config_groups", {})


def unsupported_transforms(settings: Mapping[str, Any]) -> Iterator[str]:
    for name, group in _groups_in(settings).items():
        if entries := [each for each in group["apply"] if each["location"] not in _IN_WEIGHTS]:
            for cause in _unsupported(name, group, entries):
                yield f"a transform at run time {cause} (transform_config {name})"


def _unsupported(name: str, group: Any, entries: list[Any]) -> Iterator[str]:
    if not _GROUP_NAME.fullmatch(name):
        yield "whose name is not one word"
    if group.get("type") not in _KINDS:
        yield f"of type {group.get('type')!r}"
    for holder, known in ((group, _GROUP_KEYS), *((each, _ENTRY_KEYS) for each in entries)):
        for key, value in holder.items():
            is_flag = key in ("randomize", "requires_grad", "inverse")
            if (value and key not in known) or (is_flag and not isinstance(value, bool)):
                yield f"with {key} = {value!r}"
    if (block := group.get("head_dim")) is not None and not (type(block) is int and block > 0):
        yield f"with head_dim = {block!r}"
    for entry in entries:
        if entry["location"] not in SIDES + _IN_ATTENTION:
            yield f"at location {entry['location']!r}"
        if not all(isinstance(each, str) for each in _targets(entry) + _ignore(entry)):
            yield "whose targets are not names"
    # One rotation of both leaves their products alone. It serves a quantised key-value cache.
    queries, keys = (
        [each | {"location": None} for each in entries if each["location"] == location]
        for location in _IN_ATTENTION
    )
    is_orthogonal = group["type"] != _ANY_MATRIX and not group.get("requires_grad")
    if queries != keys or (queries and not is_orthogonal):
        yield "that changes the products of queries and keys"


def transforms_in(settings: Mapping[str, Any]) -> list[Targeted]:
    """Those that a run must apply, of settings that are supported."""
    return [
        Targeted(_transform(name, group, entry), _targets(entry), _ignore(entry))
        for name, group in _groups_in(settings).items()
        for entry in group["apply"]
        if entry["location"] in SIDES
    ]


def _transform(name: str, group: Any, entry: Any) -> Transform:
    return Transform(
        name,
        group["type"],
        entry["location"],
        group.get("head_dim"),
        entry.get("inverse", False),
        group.get("randomize", False) and group["type"] != _ANY_MATRIX,
        group.get("requires_grad", False),
    )


def _targets(entry: Any) -> list[str]:
    return _as_list(entry["targets"])


def _ignore(entry: Any) -> list[str]:
    return _as_list(entry.get("ignore") or [])


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def settings_of(targets: Mapping[Transform, list[str]]) -> dict[str, Any]:
    groups: dict[str, Any] = {}
    for each, names in targets.items():
        scheme = {"type": each.kind, "head_dim": each.block, "requires_grad": each.is_trained}
        entry = {"location": each.side, "inverse": each.is_inverse, "targets": names}
        groups.setdefault(each.group, scheme | {"apply": []})["apply"].append(entry)
    return {"config_groups": groups}


def read_matrix(transform: Transform, size: int, copies: list[Stored], where: str) -> Tensor:
    """In float32. `copies` are the tensors of all the layers that share it."""
    matrices = [each for each in copies if each.own_name == "weight"]
    permutations = [each for each in copies if each.own_name == "perm"]
    what = f"of size {size} for transform_config {transform.group} in {where}"
    if matrices:
        matrix = _read_copies(matrices, FLOAT_DTYPES, (size, size)).to(torch.float32, copy=True)
        _check_matrix(transform, matrix, matrices[0])
    elif transform.kind == _SYLVESTER and not transform.is_trained:
        matrix = _sylvester(size, what)
    else:
        raise ValueError(f"there is no stored matrix {what}")
    if not transform.is_permuted:
        for stored in permutations:
            raise ValueError(f"{stored} has no place in a transform without randomize")
        return matrix
    if not permutations:
        raise ValueError(f"there is no stored permutation {what}")
    order = _read_copies(permutations, ("I64", "I32"), (size,)).long()
    if not torch.equal(order.sort().values, torch.arange(size, device="cpu")):
        raise ValueError(f"{permutations[0]} must be a permutation of 0 to {size - 1}")
    return matrix[order][:, order]


def _read_copies(copies: list[Stored], dtypes: Iterable[str], shape: tuple[int, ...]) -> Tensor:
    for each in copies:
        if each.dtype not in dtypes or each.shape != shape:
            raise ValueError(
                f"{each} must be {' or '.join(dtypes)} {list(shape)}, got {each.header}"
            )
    first = copies[0].read()
    for each in () if first.is_meta else copies[1:]:
        if not torch.equal(each.read(), first):
            raise ValueError(f"{each} differs from {copies[0].name}, which it must share")
    return first


def _check_matrix(transform: Transform, matrix: Tensor, stored: Stored) -> None:
    if matrix.is_meta:
        return
    if not matrix.isfinite().all():
        raise ValueError(f"{stored} must be finite")
    # One that is already normalised would be divided by √size twice.
    if transform.is_hadamard and not transform.is_trained and (matrix.abs() != 1).any():
        raise ValueError(f"{stored} must hold only 1 and -1, as a Hadamard matrix does")


def _sylvester(size: int, what: str) -> Tensor:
    if size & (size - 1) or size > _MAX_BUILT_SIZE:
        raise ValueError(
            f"there is no stored matrix {what}, and one is built only for a power of two up to "
            f"the limit of {_MAX_BUILT_SIZE}"
        )
    matrix = torch.ones(1, 1, dtype=torch.float32, device="cpu")
    while len(matrix) < size:
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
    return matrix
