"""What this Paddle can do on the machine's GPU, and its flags."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable

import paddle
from paddle.base import core
from paddle.nn.quant import quantized_linear


def has_gpu() -> bool:
    return paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count() > 0


@functools.cache
def builtins_work_on_gpu() -> bool:
    """False where Paddle 2.6 from PyPI, which has no code past sm_89, meets a newer GPU."""
    if not has_gpu():
        return False
    from_pypi = paddle.__version__.startswith("2.") and paddle.version.cuda().startswith("11")
    return not from_pypi or paddle.device.cuda.get_device_capability(0)[0] < 9


def flag_reader(name: str) -> Callable[[], bool]:
    """Reads a flag from Paddle where Paddle has it, and otherwise from the environment."""
    flags = core.globals()
    if name in flags:
        return lambda: flags[name]
    return lambda: os.environ.get(name, "").lower() in ("1", "true", "yes", "on")


def _tf32_switch() -> Callable[[], bool]:
    """Where Paddle has the flag, its GEMMs follow that, and not the older function."""
    if not paddle.is_compiled_with_cuda():
        return lambda: False
    flag = "FLAGS_cublas_allow_tf32"
    return flag_reader(flag) if flag in core.globals() else core.get_cublas_switch


cublas_allows_tf32 = _tf32_switch()


_ask_for_arch: Callable[[], int] = getattr(quantized_linear, "_get_arch_info", lambda: 80)


def default_quant_arch() -> int:
    """What `arch=None` means in `paddle.nn.quant`, by Paddle's own rule."""
    return _ask_for_arch()


def use_portable_quant_arch(on: bool) -> None:
    """Makes `arch=None` mean 80 on the CPU and from sm_80 on, or gives it back its own meaning.

    Those all share one layout, and 80 is the one name for it that every release accepts in both
    directions.
    """

    def portable() -> int:
        return min(_ask_for_arch(), 80) if has_gpu() else 80

    quantized_linear._get_arch_info = portable if on else _ask_for_arch
