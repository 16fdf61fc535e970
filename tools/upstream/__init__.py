"""Paddle's own GPU kernels, for the benchmark and the parity tests.

No Paddle on PyPI has code for Hopper, but its wheel ships these kernels as headers. `build.py`
compiles them, and this module calls the result on the tensors of Paddle or of PyTorch.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
from pathlib import Path
from typing import Any

from paddle_ext.builder.cache import cache_root
from paddle_ext.builder.target import Target

FOLDER = Path(__file__).parent
HOW_TO_BUILD = "Paddle's own kernels are not built: run `python tools/upstream/build.py`"
SPARE_BYTES = 64 << 20
"""What a workspace needs besides the one temporary that launchers.cu names for the op."""


@functools.cache
def library_path() -> Path:
    sources = b"".join((FOLDER / name).read_bytes() for name in ("framework.h", "launchers.cu"))
    archs = "".join(f"-sm{arch}" for arch in Target.here().archs)
    return cache_root() / f"upstream-{hashlib.sha256(sources).hexdigest()[:16]}{archs}.so"


def is_built() -> bool:
    return library_path().exists()


def launch(name: str, stream: int, *arguments: Any) -> None:
    """Calls a function of launchers.cu. The arguments are the workspace, tensors and sizes."""
    function = getattr(ctypes.CDLL(str(library_path())), name)
    function.restype = ctypes.c_char_p
    words = [each if isinstance(each, int) else each.data_ptr() for each in (stream, *arguments)]
    if error := function(*map(ctypes.c_int64, words)):
        raise RuntimeError(f"Paddle's {name} failed: {error.decode()}")
