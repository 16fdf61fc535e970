"""Tries one of Paddle's fused kernels against plain ops, as builds and GPUs differ in them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import paddle

from paddle_ext._runtime import compat
from paddle_ext._runtime.arrays import Array, Draws, to_array, to_tensor
from paddle_ext._runtime.compat import Tensor

_TOLERANCE = 0.03  # Of the largest value. bfloat16 rounds each step to 0.004.


def has_gpu() -> bool:
    """Whether the current device is one."""
    return paddle.get_device() != "cpu"


def _results(function: Callable[..., Tensor], arrays: Sequence[Array], dtype: str) -> list[Array]:
    """The function's result, and a gradient for each input."""
    inputs = [to_tensor(array.astype(dtype), None, trainable=True) for array in arrays]
    out = function(*inputs)
    out.backward(to_tensor(Draws().normal(0, 1, out.shape).astype(to_array(out).dtype), None))
    return [to_array(each).astype("float32") for each in (out, *(x.grad for x in inputs))]


def agrees(
    fused: Callable[..., Tensor],
    plain: Callable[..., Tensor],
    shapes: Sequence[Sequence[int]],
    dtype: str,
) -> bool:
    """On random inputs of these shapes, forward and backward. `plain` gets them in float32."""
    rng = Draws()
    arrays = [rng.normal(0, 1, shape).astype(dtype) for shape in shapes]
    with compat.eager_mode(), paddle.enable_grad(), paddle.amp.auto_cast(False):
        state = paddle.get_rng_state()
        try:
            pairs = zip(
                _results(fused, arrays, dtype), _results(plain, arrays, "float32"), strict=True
            )
            return all(np.abs(a - b).max() <= _TOLERANCE * np.abs(b).max() for a, b in pairs)
        except Exception:  # Paddle has no one error for a kernel that it lacks.
            return False
        finally:
            paddle.set_rng_state(state)
