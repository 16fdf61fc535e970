"""Recovers the user's OMP_NUM_THREADS, which importing Paddle may have overwritten.

Paddle keeps a plain number. It writes 1 if the variable is unset, or is a list such as "4,2".
"""

from __future__ import annotations

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_NAME = "OMP_NUM_THREADS"


def users_omp_num_threads() -> str:
    """The variable as it would be without Paddle. Empty if it would be unset."""
    setting = os.environ.get(_NAME, "")
    if setting != "1":
        return setting
    if inherited := _inherited_setting():
        return inherited if "," in inherited else "1"
    return _setting_seen_by_libgomp() or ("1" if _was_set_before_paddle() else "")


def _inherited_setting() -> str:
    """The variable's value when the process started."""
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    return dict(entry.partition("=")[::2] for entry in entries).get(_NAME, "")


def _was_set_before_paddle() -> bool:
    """`os.environ` keeps its order, and Paddle adds CUSTOM_DEVICE_ROOT just before our variable.

    That tells nothing in a process that has inherited CUSTOM_DEVICE_ROOT.
    """
    names = list(os.environ)
    return "CUSTOM_DEVICE_ROOT" in names[names.index(_NAME) :]


def _setting_seen_by_libgomp() -> str:
    """GNU's OpenMP reads the variable as it loads, and Paddle loads it before writing the variable.

    That tells nothing if another package has loaded it before the script set the variable.
    """
    try:
        libgomp = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
        with ThreadPoolExecutor(1) as pool:  # `omp_set_num_threads` has not reached a new thread.
            count = pool.submit(libgomp.omp_get_max_threads).result()
    except (OSError, RuntimeError):  # Python starts no thread while it exits.
        return ""
    return str(count) if count < libgomp.omp_get_num_procs() else ""
