"""The command line, `python -m paddle_ext`.

Each command is a module with `add_arguments` and `run`, whose docstring is its help. A command
imports Paddle only when it runs.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence

import paddle_ext
from paddle_ext.cli import build, check, info, quantize, run, train
from paddle_ext.errors import SetupError, require_paddle

_COMMANDS = {
    each.__name__.rpartition(".")[2]: each for each in (run, train, quantize, check, build, info)
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m paddle_ext", description=paddle_ext.__doc__)
    parser.add_argument("--version", action="version", version=paddle_ext.__version__)
    commands = parser.add_subparsers(required=True, dest="command", metavar="command")
    for name, command in _COMMANDS.items():
        own = commands.add_parser(name, help=command.__doc__)
        if hasattr(command, "add_arguments"):
            command.add_arguments(own)
    return parser


def _exit_status(command: Callable[[], int | None]) -> int:
    try:
        require_paddle()
        return command() or 0
    except (SetupError, ValueError, OSError, MemoryError) as error:
        print(f"paddle_ext: {error}", file=sys.stderr)
        return 2


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 for success, 1 for a mismatch, and 2 when the command could not run."""
    words = sys.argv[1:] if argv is None else list(argv)
    options = {k: v for k, v in vars(_parser().parse_args(words)).items() if v is not None}
    if (command := _COMMANDS[options.pop("command")]) is not run:
        return _exit_status(lambda: command.run(**options))
    # argparse drops a `--` from the script's arguments, so they are taken from the words.
    script, is_module = words[words.index(options["script"], 1) :], options["m"]
    # The script's own errors and exit status pass through.
    status = _exit_status(lambda: run.check_script(script[0], is_module))
    return status or run.run(script, is_module)


def setup_ops(argv: Sequence[str]) -> int:
    """What setup_ops.py does: `build`, or with a command for setuptools, that command."""
    if all(word.startswith("-") for word in argv):
        return main(["build", *argv])
    return _exit_status(lambda: build.package(argv))
