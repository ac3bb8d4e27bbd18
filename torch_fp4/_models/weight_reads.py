"""Finds where a module's code uses the weight of a layer below it, instead of calling the layer.

Nothing at run time can tell: after `x.to(layer.weight.dtype)` the layer gets an x that is already
ruined. A table of known classes would miss the user's own. So the code is read, and as bytecode,
since a class typed at a prompt has no source.
"""

import contextlib
import dis
import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType, FunctionType

import torch

_ENTRY_POINTS = ("forward", "generate", "encode", "decode")
# The encoders read weights only on their fast path, which packed layers turn off.
_HARMLESS = (torch.nn.Module, torch.nn.TransformerEncoder, torch.nn.TransformerEncoderLayer)
_WEIGHT = re.compile(r"(\w*)((?:\.[\w*]+)+)\.weight\b(?!\.device\b)")
_DTYPE_OF_FIRST = re.compile(r"(\w*)((?:\.[\w*]+)*)\.parameters\b[^.]*(?:\.device[^.]*)?\.dtype\b")


@functools.cache
def weights_read(owner: type) -> frozenset[str]:
    """Patterns for the layers, below an `owner`, whose `.weight` its code uses."""
    return _patterns(owner, _WEIGHT)


@functools.cache
def first_dtypes_read(owner: type) -> frozenset[str]:
    """Patterns for each `module` of a `next(module.parameters()).dtype`."""
    return _patterns(owner, _DTYPE_OF_FIRST)


def _patterns(owner: type, use: re.Pattern[str]) -> frozenset[str]:
    """Each is ".child.grandchild", after a "*" if the path starts from a local variable."""
    return frozenset(
        path if start == "self" else f"*{path}"
        for code in _reachable_code(owner)
        for start, path in use.findall(_attribute_paths(code))
        if start == "self" or path.strip(".*")
    )


def _reachable_code(owner: type) -> Iterator[CodeType]:
    """The entry points, and the methods, helpers and decorated functions that they name."""

    def members(name: str) -> list[object]:
        return [vars(base).get(name) for base in owner.__mro__ if base not in _HARMLESS]

    waiting, seen = [each for name in _ENTRY_POINTS for each in members(name)], set()
    while waiting:
        function = waiting.pop()
        if isinstance(function, staticmethod | classmethod):
            function = function.__func__
        if not isinstance(function, FunctionType) or function in seen:
            continue
        seen.add(function)
        waiting += [inspect.unwrap(function), *_closed_over(function)]
        for code in _with_nested(function.__code__):
            yield code
            for name in code.co_names:
                helper = function.__globals__.get(name)
                if isinstance(helper, FunctionType) and helper.__module__ == function.__module__:
                    waiting.append(helper)
                waiting += members(name)
            for name in re.findall(r"\bself\.(\w+)", _attribute_paths(code)):
                waiting += [each.fget for each in members(name) if isinstance(each, property)]


def _closed_over(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # an empty cell
            yield cell.cell_contents


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


@functools.cache
def _attribute_paths(code: CodeType) -> str:
    """The code's dotted names, apart by spaces. `self.mlp[0]` is "self.mlp.0", and `[i]` ".*"."""
    text = ""
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            text += f".{step.argval}"
        elif step.opname == "BINARY_SUBSCR" or (step.opname, step.argrepr) == ("BINARY_OP", "[]"):
            text, _, index = text.rpartition(" ")
            text += f".{index if index.isdigit() else '*'}"
        elif step.opname != "EXTENDED_ARG":
            # Python 3.13 joins two loads of variables into one step.
            last = step.argrepr.rpartition(", ")[2] if "LOAD_" in step.opname else ""
            text += f" {last if last.isidentifier() or last.isdigit() else ''}"
    return text
