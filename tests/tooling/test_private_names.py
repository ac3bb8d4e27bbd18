"""torch_fp4/_private_names has each private name that we use, and its library still has it."""

import ast
import importlib
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[2] / "torch_fp4"
FOLDER = PACKAGE / "_private_names"
LIBRARIES = [module.name for module in pkgutil.iter_modules([str(FOLDER)])]
# The vLLM plugin serves only the releases that tests/serving holds it to.
TREES = {
    path.relative_to(PACKAGE): ast.parse(path.read_text("utf-8"))
    for path in PACKAGE.rglob("*.py")
    if path.parent != FOLDER and path.parent.name != "_vllm"
}
OUR_OPS = re.compile(r"torch\.ops|(torch\.ops\.)?_?fp4")


def is_private(name):
    return bool(re.match(r"_[A-Za-z]", name))


def in_place(library):
    """Read from the source, as the library need not be installed."""
    *_, table = ast.parse((FOLDER / f"{library}.py").read_text("utf-8")).body
    return eval(ast.unparse(table.value))


def mentions(tree):
    """The attributes, arguments and strings in some code."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.arg | ast.keyword):
            yield node.arg
        elif isinstance(node, ast.Constant):
            yield node.value


def missing(table):
    """An attribute of instances is not on their class, so the owner's source is searched too."""
    for path, names in table.items():
        try:
            owner = pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            yield path
            continue
        if absent := [name for name in names if not hasattr(owner, name)]:
            found = set(mentions(ast.parse(textwrap.dedent(inspect.getsource(owner)))))
            yield from (f"{path}.{name}" for name in absent if name not in found)


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_installed_version_has_them(library):
    pytest.importorskip(library)
    assert list(missing(in_place(library))) == []
    importlib.import_module(f"torch_fp4._private_names.{library}")


def test_what_is_missing_is_named():
    table = {"torch.nn:Module": ["_apply", "_buffers", "_gone"], "torch.nn:Gone": ["_apply"]}
    assert list(missing(table)) == ["torch.nn:Module._gone", "torch.nn:Gone"]


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + alias.name).split(".") for alias in node.names)


def test_no_other_file_imports_one():
    imported = [(path, parts) for path, tree in TREES.items() for parts in imports(tree)]
    theirs = [(path, parts) for path, parts in imported if parts[0] in LIBRARIES]
    assert {parts[0] for _, parts in theirs} == set(LIBRARIES)
    assert [(path, parts) for path, parts in theirs if any(map(is_private, parts))] == []


def names_used(tree):
    """Private attributes, and all that is wrapped: `wrap` passes over a method that is gone."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            if not OUR_OPS.fullmatch(ast.unparse(node.value)):
                yield node.attr
        elif isinstance(node, ast.Call) and len(node.args) > 1:
            function, name = ast.unparse(node.func), getattr(node.args[1], "value", None)
            is_lookup = function in ("getattr", "hasattr", "setattr")
            if isinstance(name, str) and (function == "wrap" or (is_lookup and is_private(name))):
                yield name


def names_defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            if isinstance(node, ast.Name):
                yield node.id
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
                yield node.attr


def test_the_tables_are_complete_and_current():
    listed = {name for each in LIBRARIES for names in in_place(each).values() for name in names}
    known = {"_make", "_replace", "_fp4_guard"}  # NamedTuple's, and our mark on a wrapped method
    known |= {name for tree in TREES.values() for name in names_defined(tree) if is_private(name)}
    used = {name for tree in TREES.values() for name in names_used(tree)}
    assert "_schema" in used
    assert used - known - listed == set()

    mentioned = {
        name for tree in TREES.values() for name in (*mentions(tree), *names_defined(tree))
    }
    starts = {"olora_init", "pissa_init"}  # _peft/variants.py puts these names together
    assert listed - mentioned == starts
