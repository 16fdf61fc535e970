"""Loads the native library, once a process."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
import threading
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import paddle

from paddle_ext._runtime.compat import lacks_gpu_code
from paddle_ext._runtime.predictor import avoid_onednn_where_it_fails
from paddle_ext._runtime.threads import users_omp_num_threads
from paddle_ext.builder import Build, ensure_built
from paddle_ext.builder.recipe import cpp_extension
from paddle_ext.builder.toolchain import find_blas, nvidia_wheel_folders

_lock = threading.RLock()  # Registering an op twice ends the process.
_registered: set[str] = set()


def _preload(build: Build) -> None:
    """Open this environment's libraries, as the build may have been made in another."""
    ctypes.CDLL(str(find_blas()))
    for folder in nvidia_wheel_folders(build.cuda_major) if build.cuda_major else []:
        for library in folder.glob(f"lib/libcublasLt.so.{build.cuda_major}"):
            ctypes.CDLL(str(library))
            return


def _is_open(library: Path) -> bool:
    try:
        ctypes.CDLL(str(library), os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


@functools.cache
def _load() -> Any:
    build = ensure_built()
    _preload(build)
    loaded_by_user = _is_open(build.ops_library)
    spec = importlib.util.spec_from_file_location("paddle_ext_native", build.module_library)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    vars(module)["LIBRARY"] = str(build.ops_library)
    module.override_omp_num_threads(users_omp_num_threads())
    avoid_onednn_where_it_fails(module.OP_PREFIX)
    if loaded_by_user:
        _registered.update(module.OP_PREFIX + name for name in module.op_names())
    else:
        module.withhold()
    if build.cuda_major and lacks_gpu_code():
        warnings.warn(
            f"Paddle {paddle.__version__} has no code for this GPU, and its built-in ops fail "
            "there without an error. paddle_ext's ops work. Get Paddle 3 from Paddle's own index: "
            "https://www.paddlepaddle.org.cn/en/install/quick",
            stacklevel=2,
        )
    return module


def native() -> Any:
    """The pybind11 module. Builds on first use."""
    with _lock:
        return _load()


def register_lazily(names: Iterable[str]) -> None:
    """Register these ops with Paddle.

    Paddle copies its whole table of custom ops in each call that records a gradient, which for all
    of ours would take 0.25 ms. So each op is registered only on its first use.
    """
    module = native()
    with _lock:
        if fresh := sorted(set(names) - _registered):
            module.release(
                fresh, lambda: cpp_extension.load_op_meta_info_and_register_op(module.LIBRARY)
            )
            _registered.update(fresh)


def register_fastdeploy_names() -> None:
    """Register FastDeploy's exact op names too, for programs that were exported with them.

    A name that another library has taken is left to it. Load that library first.
    """
    module = native()
    with _lock:
        added = module.add_fastdeploy_names()
    register_lazily(added)
