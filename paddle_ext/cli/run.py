"""Run an unchanged script, with Paddle's own ops on our kernels."""

from __future__ import annotations

import argparse
import atexit
import functools
import importlib.util
import os
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from paddle_ext._runtime.importing import when_imported

_ENVIRONMENT = "PADDLE_EXT_RUN_PREFIX"  # startup/sitecustomize.py reads it.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", action="store_true", help="SCRIPT names a module, as for python -m")
    parser.add_argument("script", metavar="SCRIPT", help="a Python file")
    parser.add_argument(
        "arguments", nargs=argparse.REMAINDER, metavar="ARGS", help="for the script"
    )


def check_script(script: str, is_module: bool) -> None:
    """Only a module's first name is looked up, since a package's import may import Paddle."""
    first = script.partition(".")[0]
    if is_module and not (first and importlib.util.find_spec(first)):
        raise ValueError(f"SCRIPT is {script}; with -m it must be a module that Python can import")
    if not is_module and not Path(script).is_file():
        raise ValueError(f"SCRIPT is {script}; it must be a Python file")


class _PaddleFirst:
    """Imports Paddle before any module of ours, or `enable` would meet that half imported."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        if name.startswith("paddle_ext."):
            importlib.import_module("paddle")


def _enable(is_child: bool, paddle: ModuleType) -> None:
    from paddle_ext import builtin_kernels
    from paddle_ext.cli.served import Summary

    builtin_kernels.enable()
    atexit.register(Summary().print, is_child)


def enable_with_paddle(is_child: bool) -> None:
    """Paddle reads CUDA_VISIBLE_DEVICES and its flags on import, which scripts set just before."""
    if not any(isinstance(finder, _PaddleFirst) for finder in sys.meta_path):
        when_imported("paddle", functools.partial(_enable, is_child))
        sys.meta_path.insert(0, _PaddleFirst())


def run(words: Sequence[str], is_module: bool) -> int:
    """Runs `words[0]` as `python` would, with the other words as its arguments."""
    enable_with_paddle(False)
    paths = [str(Path(__file__).parent / "startup"), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ.update({"PYTHONPATH": os.pathsep.join(paths), _ENVIRONMENT: sys.prefix})
    sys.argv[:] = words
    # `runpy` takes the script's module away as it returns, before its exit handlers run.
    main = sys.modules["__main__"] = ModuleType("__main__")
    if is_module:
        vars(main).update(runpy.run_module(words[0], run_name="__main__", alter_sys=True))
        return 0
    sys.path[0] = str(Path(words[0]).resolve().parent)
    main.__file__ = os.path.abspath(words[0])
    loader = main.__loader__ = SourceFileLoader("__main__", main.__file__)
    exec(loader.source_to_code(loader.get_data(loader.path), loader.path), vars(main))
    return 0
