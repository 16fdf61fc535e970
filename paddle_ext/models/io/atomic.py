"""Writes a file whole or not at all, and leaves nothing else behind."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO


@contextlib.contextmanager
def _removed_on_termination(path: Path) -> Iterator[None]:
    """SIGTERM and SIGHUP end Python without running its `finally` blocks."""

    def remove_and_end(number: int, _: Any) -> None:
        path.unlink(missing_ok=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    # Only the main thread may set a handler, and one that the program has set stays.
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]
    numbers = [n for n in numbers if not callable(signal.getsignal(n))]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    for number in numbers:
        signal.signal(number, remove_and_end)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _remove_abandoned(path: Path) -> None:
    """Removes the partial files of writers that were killed. A living writer holds a lock."""
    for partial in path.parent.glob(f".{glob.escape(path.name)}.partial-*"):
        with contextlib.suppress(OSError), partial.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            partial.unlink()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` once the block has ended without an error."""
    _remove_abandoned(path)
    partial = path.with_name(f".{path.name}.partial-{os.urandom(4).hex()}")
    try:
        with _removed_on_termination(partial), partial.open("xb") as file:
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            yield file
            file.flush()
            os.fsync(file.fileno())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
