"""Writes a file whole or not at all."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def _remove_abandoned(path: Path) -> None:
    """Removes the partial files of writers that were killed. A living writer holds a lock."""
    for partial in path.parent.glob(f".{glob.escape(path.name)}.partial-*"):
        with contextlib.suppress(OSError), partial.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            partial.unlink()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` once the block has ended without an error.

    It has the old file's permissions. If `path` is a link, the file behind it is replaced.
    """
    _remove_abandoned(path := path.resolve())
    partial = path.with_name(f".{path.name}.partial-{os.urandom(4).hex()}")
    try:
        with partial.open("xb") as file:
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            if path.exists():
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
