"""NumPy arrays to tensors and back, bfloat16 included, and the tolerance that results must meet."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
import paddle

from paddle_ext._dispatch import Tensor

Array = Any
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def for_paddle(array: Array) -> Array:
    """Paddle takes bfloat16 as uint16."""
    return array.view(np.uint16) if array.dtype == BFLOAT16 else array


def to_tensor(array: Array | None, device: str, trainable: bool = False) -> Tensor:
    """Runs no Paddle kernel, so it works wherever memory can be copied."""
    if array is None:
        return None
    array = np.array(array, order="C")
    place = paddle.CPUPlace() if device == "cpu" else paddle.CUDAPlace(0)
    return paddle.to_tensor(for_paddle(array), place=place, stop_gradient=not trainable)


def to_array(tensor: Tensor) -> Array:
    array = np.asarray(tensor.numpy() if hasattr(tensor, "numpy") else tensor)
    return array.view(BFLOAT16) if array.dtype == np.uint16 else array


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
