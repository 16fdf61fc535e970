"""Makes Paddle's own ops run our kernels, by way of Paddle's kernel table."""

from __future__ import annotations

import functools
import threading

import paddle

from paddle_ext._runtime import compat
from paddle_ext._runtime.loading import native
from paddle_ext.builtin_kernels.report import KernelReport, Outcome
from paddle_ext.builtin_kernels.samples import make_samples

__all__ = ["KernelReport", "Outcome", "disable", "enable", "kernel_calls", "kernel_report"]

_lock = threading.Lock()
_CINN_NOTE = (
    "to_static compiles with CINN here, which splits norms and linear layers into other ops. "
    "Give it backend=None for them to run our kernels."
)


@functools.cache
def _install() -> None:
    native().install_builtins(
        paddle.__version__, compat.has_gpu(), not compat.lacks_gpu_code(), make_samples
    )


def enable() -> KernelReport:
    """Paddle's layer norm, RMS norm, linear_v2, weight-only and rank attention ops run our kernels.

    Call it before a static program or a predictor first runs, and the first time while no other
    thread runs an op. The report says which kernels we took, and why not the others.
    """
    with _lock:
        _install()
        native().enable_builtins(True)
        report = kernel_report()
        # Where Paddle has no kernel for the CPU, ours is added on tested releases only.
        compat.use_portable_quant_arch(report.serves("weight_only_linear", "cpu"))
    return report


def disable() -> None:
    """Paddle's ops run its own kernels again. A backward pass that is still to come works."""
    with _lock:
        if _install.cache_info().currsize:
            native().enable_builtins(False)
            compat.use_portable_quant_arch(False)


def kernel_report() -> KernelReport:
    """What `enable` returns, with the results of the comparisons that GPUs have made since."""
    notes = [_CINN_NOTE] if compat.to_static_defaults_to_cinn() else []
    return KernelReport((Outcome(*row) for row in native().builtin_outcomes()), notes)


def kernel_calls() -> dict[str, int]:
    """For each built-in kernel's name, such as `layer_norm_grad`, the calls that we have served."""
    return native().builtin_calls()
