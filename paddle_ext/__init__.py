"""Fast layer norm, linear, weight-only, rank attention and 2-bit ops for PaddlePaddle."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from paddle_ext.errors import SetupError, require_paddle

if TYPE_CHECKING:
    from paddle_ext import functional, ops, quant
    from paddle_ext.report import build_info, kernel_for, library_path, load

__version__ = "0.1.0"
__all__ = [
    "SetupError",
    "build_info",
    "functional",
    "kernel_for",
    "library_path",
    "load",
    "ops",
    "quant",
]

_MODULES = {"functional", "ops", "quant"}
_FUNCTIONS = dict.fromkeys(["build_info", "kernel_for", "library_path", "load"], "report")


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line can say that Paddle is missing."""
    if name not in _MODULES and name not in _FUNCTIONS:
        raise AttributeError(f"module 'paddle_ext' has no attribute {name!r}")
    require_paddle()
    module = importlib.import_module(f"paddle_ext.{_FUNCTIONS.get(name, name)}")
    return module if name in _MODULES else getattr(module, name)
