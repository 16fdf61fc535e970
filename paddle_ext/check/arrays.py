"""The tolerance that results must meet."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from paddle_ext._runtime.arrays import Array, for_paddle, to_array, to_tensor

__all__ = ["Array", "error_in_tolerances", "for_paddle", "to_array", "to_tensor", "tolerance"]


_CHUNK = 2**14
"""Elements that are compared at a time, so that the temporaries stay in the cache."""


def tolerance(magnitudes: Array, dtype: str, largest: float | None = None) -> Array:
    """How far each element of a result may be from the exact value of that magnitude.

    It is one rounding to `dtype`, plus the noise of a sum in float32 (or float64), which scales
    with the `largest` element. That is by default the largest of these.
    """
    limits = ml_dtypes.finfo(dtype)
    largest = magnitudes.max() if largest is None else largest
    noise = (1e-13 if dtype == "float64" else 1e-5) * largest
    return float(limits.eps) / 2 * magnitudes + noise + float(limits.smallest_subnormal)


def error_in_tolerances(result: Array, exact: Array, slack: Array = 0) -> float:
    """The worst element's error over its tolerance: at most 1 for a right result.

    `slack` is for an op whose definition rounds on the way (see `reference.expert_ffn`).
    """
    if result.shape != exact.shape:
        return float("inf")
    if result.size == 0:
        return 0.0
    dtype = result.dtype.name
    largest, worst = np.maximum(exact.max(), -exact.min()), 0.0
    arrays = [result, exact, np.broadcast_to(slack, exact.shape)]
    chunks = np.nditer(arrays, ["external_loop", "buffered"], buffersize=_CHUNK)
    with np.errstate(over="ignore"):
        for ours, expected, extra in chunks:
            allowed = tolerance(np.abs(expected), dtype, largest) + extra
            worst = np.max(np.abs(ours.astype(np.float64) - expected) / allowed, initial=worst)
    return float("inf") if np.isnan(worst) else float(worst)
