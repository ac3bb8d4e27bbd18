"""Runs the Python blocks of README.md and docs/*.md. A page's blocks share one namespace.

A comment on the line above a block says what else it needs, and the block skips without that:

    <!-- needs: cuda -->                     a GPU
    <!-- needs: download transformers -->    TORCH_FP4_DOWNLOADS=1; any other word is a package
"""

import os
import re
import shlex
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest

from torch_fp4 import _cli

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMAND = re.compile(r"^(?:\$ )?python -m torch_fp4 ((?:.*\\\n)*.*)", re.MULTILINE)
FENCE = re.compile(
    r"^(?: *<!-- needs:(?P<needs>[^\n]*)-->\n+)? *```python\n(?P<code>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)


class Block(NamedTuple):
    needs: frozenset[str]
    source: str


def blocks_of(text):
    """Blank lines put each block at its place in the page, so that a traceback points there."""
    return [
        Block(
            frozenset((match["needs"] or "").split()),
            "\n" * text.count("\n", 0, match.start("code")) + textwrap.dedent(match["code"]),
        )
        for match in FENCE.finditer(text)
    ]


def runs():
    """One for each page and each set of needs on it."""
    for page in PAGES:
        for needs in dict.fromkeys(block.needs for block in blocks_of(page.read_text("utf-8"))):
            marks = [pytest.mark.cuda] if "cuda" in needs else []
            yield pytest.param(page, needs, marks=marks, id="-".join([page.name, *sorted(needs)]))


@pytest.mark.parametrize(("page", "needs"), list(runs()))
def test_examples(page, needs, tmp_path, monkeypatch):
    if "download" in needs and os.environ.get("TORCH_FP4_DOWNLOADS") != "1":
        pytest.skip("it downloads a model, which TORCH_FP4_DOWNLOADS=1 allows")
    for package in needs - {"cuda", "download"}:
        pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in blocks_of(page.read_text("utf-8")):
        if block.needs <= needs:
            exec(compile(block.source, str(page), "exec"), namespace)


def test_command_lines(cli, monkeypatch):
    """Only `info` is quick and needs nothing, so the others are parsed and not run."""
    for command in set(_cli._COMMANDS.values()) - {_cli.info}:
        monkeypatch.setattr(command, "run", lambda arguments: 0)
    lines = [line for page in PAGES for line in COMMAND.findall(page.read_text("utf-8"))]
    assert lines
    for line in lines:
        status, _, error = cli("", *shlex.split(line.replace("\\\n", ""), comments=True))
        assert status == 0, (line, error)


def anchors_of(page):
    """As GitHub makes them."""
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_links_lead_somewhere():
    links = [
        (page.name, (page.parent / file).resolve() if file else page, anchor)
        for page in [*PAGES, *ROOT.glob("CONTRIBUTING.md")]
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8"))
    ]
    assert len(links) > len(PAGES)
    assert not [link for link in links if not link[1].exists()]
    assert not [link for link in links if link[2] and link[2] not in anchors_of(link[1])]


def test_blocks_are_found():
    page = "```python\na\n```\n```sh\nb\n```\n<!-- needs: cuda peft -->\n  ```python\n  c\n  ```\n"
    assert blocks_of(page) == [(set(), "\na\n"), ({"cuda", "peft"}, "\n" * 8 + "c\n")]
