"""The tolerance that results must meet."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from paddle_ext._runtime.arrays import Array, for_paddle, to_array, to_tensor

__all__ = ["Array", "error_in_tolerances", "for_paddle", "to_array", "to_tensor", "tolerance"]


def tolerance(magnitudes: Array, dtype: str) -> Array:
    """How far each element of a result may be from the exact value of that magnitude.

    It is one rounding to `dtype`, plus the noise of a sum in float32 (or float64), which scales
    with the largest element.
    """
    limits = ml_dtypes.finfo(dtype)
    noise = (1e-13 if dtype == "float64" else 1e-5) * magnitudes.max()
    return float(limits.eps) / 2 * magnitudes + noise + float(limits.smallest_subnormal)


def error_in_tolerances(result: Array, exact: Array, slack: Array = 0) -> float:
    """The worst element's error over its tolerance: at most 1 for a right result.

    `slack` is for an op whose definition rounds on the way (see `reference.expert_ffn`).
    """
    if result.shape != exact.shape:
        return float("inf")
    if result.size == 0:
        return 0.0
    allowed = tolerance(np.abs(exact), result.dtype.name) + slack
    with np.errstate(over="ignore"):
        worst = np.max(np.abs(result.astype(np.float64) - exact) / allowed)
    return float("inf") if np.isnan(worst) else float(worst)
