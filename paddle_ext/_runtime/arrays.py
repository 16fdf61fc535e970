"""NumPy arrays to tensors and back, bfloat16 included."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import paddle

from paddle_ext._runtime.compat import Tensor, builtins_work_on_gpu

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


def is_finite(tensor: Tensor) -> bool:
    if tensor.place.is_gpu_place() and builtins_work_on_gpu():
        return bool(paddle.isfinite(tensor.detach()).all())
    return bool(np.isfinite(to_array(tensor)).all())


def on_host(tensor: Tensor | None, change: Callable[[Array], Array]) -> Tensor:
    """A new tensor in the same place, whose values NumPy has rearranged."""
    return None if tensor is None else to_tensor(change(to_array(tensor)), tensor.place)


def concatenate(tensors: Sequence[Tensor | None], axis: int) -> Tensor:
    """By way of the host, as not every device has a kernel for every dtype."""
    return on_host(tensors[0], lambda _: np.concatenate(list(map(to_array, tensors)), axis))


class Draws:
    """The same random arrays in every process, from no global state.

    NumPy's generators will not do. Paddle 2.6.2 exports a zlib of its own, and the import of
    `numpy.random` after Paddle's can crash in it.
    """

    def __init__(self) -> None:
        self._source = random.Random(0)

    def normal(self, mean: float, spread: float, shape: Sequence[int]) -> Array:
        values = [self._source.gauss(mean, spread) for _ in range(math.prod(shape))]
        return np.reshape(values, shape)

    def int8(self, shape: Sequence[int]) -> Array:
        return np.frombuffer(self._source.randbytes(math.prod(shape)), np.int8).reshape(shape)
