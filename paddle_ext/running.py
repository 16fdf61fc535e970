"""`python -m paddle_ext run`: an unchanged script, with Paddle's ops on our kernels."""

from __future__ import annotations

import atexit
import runpy
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any


def _enable() -> None:
    from paddle_ext import builtin_kernels

    builtin_kernels.enable()
    atexit.register(_print_served)


def _print_served() -> None:
    from paddle_ext.builtin_kernels import KernelReport, kernel_calls, kernel_report

    lines = ["paddle_ext served these calls:"]
    lines += [f"{name:24} {count}" for name, count in kernel_calls().items()]
    if left := [outcome for outcome in kernel_report().outcomes if outcome.taken is False]:
        lines += ["It left these kernels to Paddle:", str(KernelReport(left))]
    sys.stdout.flush()
    print("\n".join(lines), file=sys.stderr)


class _EnableOnImport:
    """Calls `enable` as soon as the script has imported Paddle.

    Paddle reads CUDA_VISIBLE_DEVICES and its flags on import, and scripts set them just before.
    """

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name.startswith("paddle_ext."):
            import_module("paddle")  # Or `enable` would meet our modules half imported.
        if name != "paddle" or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_enable(module: ModuleType) -> None:
            sys.meta_path.remove(self)
            execute(module)
            _enable()

        loader.exec_module = execute_and_enable
        return spec


def run_script(words: Sequence[str]) -> None:
    """Runs the file `words[0]` as `python` would, with the other words as its arguments."""
    if "paddle" in sys.modules:
        _enable()
    else:
        sys.meta_path.insert(0, _EnableOnImport())
    sys.argv[:] = words
    sys.path[0] = str(Path(words[0]).resolve().parent)
    runpy.run_path(words[0], run_name="__main__")
