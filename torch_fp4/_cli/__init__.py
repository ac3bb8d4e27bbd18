"""The command line. Each command is a module with `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from torch_fp4._cli import bench, chat, check, compare, generate, info, quantize
from torch_fp4._cli.arguments import UsageError

_COMMANDS = {
    "info": info,
    "check": check,
    "bench": bench,
    "quantize": quantize,
    "compare": compare,
    "generate": generate,
    "chat": chat,
}
_EXIT_USAGE = 2
_EXIT_INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_EXIT_USAGE, f"{self.prog}: error: {message}\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    program = "torch-fp4" if sys.argv[0].endswith("torch-fp4") else "python -m torch_fp4"
    # An abbreviated flag would stop working when a later flag shares its prefix.
    parser = _Parser(prog=program, allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = module.__doc__
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)

    arguments = parser.parse_args(argv)
    try:
        return int(_COMMANDS[arguments.command].run(arguments))
    except UsageError as error:
        commands.choices[arguments.command].error(str(error))
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
