"""Run an unchanged script, with Paddle's own ops on our kernels."""

from __future__ import annotations

import argparse
import atexit
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from paddle_ext._runtime.importing import when_imported


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", metavar="SCRIPT", help="a Python file")
    parser.add_argument(
        "arguments", nargs=argparse.REMAINDER, metavar="ARGS", help="for the script"
    )


def check_script(path: str) -> None:
    if not Path(path).is_file():
        raise ValueError(f"SCRIPT is {path}; it must be a Python file")


def _enable(_: ModuleType) -> None:
    from paddle_ext import builtin_kernels

    builtin_kernels.enable()
    atexit.register(_print_served)


def _print_served() -> None:
    from paddle_ext.builtin_kernels import KernelReport, kernel_calls, kernel_report

    lines = ["paddle_ext served these calls:"]
    lines += [f"{name:24} {count}" for name, count in kernel_calls().items()]
    report = kernel_report()
    if left := [outcome for outcome in report.outcomes if outcome.taken is False]:
        lines += ["It left these kernels to Paddle:", str(KernelReport(left))]
    sys.stdout.flush()
    print("\n".join(lines + report.notes), file=sys.stderr)


class _PaddleFirst:
    """Imports Paddle before any module of ours, or `enable` would meet that half imported."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        if name.startswith("paddle_ext."):
            import_module("paddle")


def run(words: Sequence[str]) -> int:
    """Runs the file `words[0]` as `python` would, with the other words as its arguments."""
    # Paddle reads CUDA_VISIBLE_DEVICES and its flags on import, and scripts set them just before.
    when_imported("paddle", _enable)
    sys.meta_path.insert(0, _PaddleFirst())
    sys.argv[:] = words
    sys.path[0] = str(Path(words[0]).resolve().parent)
    # `runpy` would take the script's module away as it returns, before its exit handlers run.
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = os.path.abspath(words[0])
    loader = main.__loader__ = SourceFileLoader("__main__", main.__file__)
    exec(loader.source_to_code(loader.get_data(loader.path), loader.path), vars(main))
    return 0
