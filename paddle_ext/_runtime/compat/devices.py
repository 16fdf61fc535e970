"""What this Paddle can do on the machine's GPU, and its flags."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable

import numpy as np
import paddle
from paddle.base import core, dygraph
from paddle.nn.quant import quantized_linear


def has_gpu() -> bool:
    return paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count() > 0


def builtins_work_on(place: core.Place) -> bool:
    """Whether Paddle can add fp16 numbers there. It may be called in any mode.

    A kernel without code for the GPU changes nothing and raises nothing. Paddle's fallback to the
    CPU does not pass either, because the CPU has no such kernel.
    """
    with dygraph.guard(place):
        x = core.eager.Tensor(np.arange(8, dtype="float16"), place)
        try:
            paddle._C_ops.add_(x, x)  # AMP casts nothing for an op that works in place.
        except (OSError, RuntimeError):
            return False
        return x.numpy().tolist() == list(range(0, 16, 2))


@functools.cache
def builtins_work_on_gpu() -> bool:
    """Tries an op on the current GPU, or on the process's default GPU while the CPU is current."""
    if not has_gpu():
        return False
    kind, _, index = paddle.get_device().partition(":")
    default = paddle.distributed.ParallelEnv().device_id
    return builtins_work_on(paddle.CUDAPlace(int(index) if kind == "gpu" else default))


def lacks_gpu_code() -> bool:
    """As Paddle 2.6 from PyPI does on Hopper.

    Trying an op takes memory on a GPU that the user may not choose. So this tries only a Paddle
    whose CUDA is older than the GPU's generation; a newer Paddle refuses an unknown GPU by itself.
    """
    if not has_gpu() or int(paddle.version.cuda().partition(".")[0]) >= 12:
        return False
    return paddle.device.cuda.get_device_capability(0)[0] >= 9 and not builtins_work_on_gpu()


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
