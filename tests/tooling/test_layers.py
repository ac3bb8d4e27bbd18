"""The tree is as docs/extending.md describes it."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = ROOT / "torch_fp4"
PAGE = (ROOT / "docs" / "extending.md").read_text("utf-8")
LAYERS = {
    module: int(layer)
    for layer, modules in re.findall(r"^\| (\d+) \|(.*?)\|", PAGE, re.MULTILINE)
    for module in re.findall(r"`(\w+)`", modules)
}


def imported_modules(path):
    """Of torch_fp4's top level, wherever in the file the import stands."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                if match := re.match(r"torch_fp4\.(\w+)", prefix + alias.name):
                    yield match[1]


def test_python_imports_only_from_lower_layers():
    owners = {
        path: path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for path in PACKAGE.rglob("*.py")
        if path not in (PACKAGE / "__init__.py", PACKAGE / "__main__.py")
    }
    assert set(owners.values()) == set(LAYERS)
    imports = {(owner, each) for path, owner in owners.items() for each in imported_modules(path)}
    assert ("nn", "_formats") in imports
    assert not {(a, b) for a, b in imports if a != b and LAYERS[a] <= LAYERS[b]}


def test_a_back_end_includes_only_itself_and_core():
    sources = PACKAGE / "csrc"
    includes = {
        (path.relative_to(sources).parts[0], folder)
        for path in sources.rglob("*.*")
        for folder in re.findall(r'#include "(\w+)/', path.read_text("utf-8"))
    }
    assert ("cuda", "core") in includes
    assert not {(a, b) for a, b in includes if a != "binding" and b not in (a, "core")}


def test_the_paths_that_it_names_exist():
    paths = re.findall(r"`(\w+/[\w./]+|\w+\.py)`", PAGE)
    assert paths
    assert not [path for path in paths if not any((at / path).exists() for at in (ROOT, PACKAGE))]
