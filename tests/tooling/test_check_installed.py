"""tools/check_installed.py fails when it should. .ci/installs runs it on good installations."""

import importlib.metadata

import pytest

import check_installed
import torch_fp4


def test_the_checkout_cannot_stand_in_for_the_package(monkeypatch):
    monkeypatch.setattr(torch_fp4, "__file__", str(check_installed.ROOT / "torch_fp4/__init__.py"))
    with pytest.raises(SystemExit, match="not an installed one"):
        check_installed.check_origin()


def test_another_library_cannot_stand_in_for_its_own(monkeypatch, tmp_path):
    monkeypatch.setattr(torch_fp4, "__file__", str(tmp_path / "torch_fp4/__init__.py"))
    monkeypatch.setenv("TORCH_FP4_LIBRARY", "other.so")
    with pytest.raises(SystemExit, match="TORCH_FP4_LIBRARY hides"):
        check_installed.check_origin()


def test_a_console_command_that_is_missing_or_fails(tmp_path):
    command = tmp_path / "torch-fp4"
    with pytest.raises(SystemExit, match="was not installed"):
        check_installed.check_console_command(command)
    command.write_text("#!/bin/sh\nexit 1\n")
    command.chmod(0o755)
    with pytest.raises(SystemExit, match="failed"):
        check_installed.check_console_command(command)


def test_a_missing_entry_point(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda **selection: [])
    with pytest.raises(SystemExit, match="entry point was not installed"):
        check_installed.check_vllm_entry_point()
