"""NumPy arrays to tensors and back, bfloat16 included."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import paddle

from paddle_ext._runtime.compat import Tensor

Array = Any
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def for_paddle(array: Array) -> Array:
    """Paddle takes bfloat16 as uint16."""
    return array.view(np.uint16) if array.dtype == BFLOAT16 else array


def to_tensor(array: Array | None, device: Any, trainable: bool = False) -> Tensor:
    """`device` is "cpu", "gpu", a place, or None for the current device.

    This runs no Paddle kernel, so it works wherever memory can be copied.
    """
    if array is None:
        return None
    if isinstance(device, str):
        device = paddle.CPUPlace() if device == "cpu" else paddle.CUDAPlace(0)
    array = for_paddle(np.asarray(array, order="C"))
    return paddle.to_tensor(array, place=device, stop_gradient=not trainable)


def to_array(tensor: Tensor) -> Array:
    array = np.asarray(tensor.numpy() if hasattr(tensor, "numpy") else tensor)
    return array.view(BFLOAT16) if array.dtype == np.uint16 else array


def on_host(tensor: Tensor | None, change: Callable[[Array], Array]) -> Tensor:
    """A new tensor in the same place, whose values NumPy has rearranged."""
    return None if tensor is None else to_tensor(change(to_array(tensor)), tensor.place)
