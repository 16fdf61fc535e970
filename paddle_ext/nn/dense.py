"""The layers that `patch` puts into a model. They add no state to Paddle's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import paddle

from paddle_ext import functional, ops
from paddle_ext._runtime import amp
from paddle_ext._runtime.compat import (
    Tensor,
    cublas_allows_tf32,
    norm_attributes,
    norm_settings,
    traceable,
)
from paddle_ext._runtime.dispatch import dtype_name


class Linear(paddle.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight, self.bias)


@traceable
def _times_transposed(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    x, weight, bias = amp.cast_for_matmul(x, weight, bias)
    return ops.linear_v2(x, weight, bias, True, allow_tf32=cublas_allows_tf32())


class BareLinear(paddle.nn.Layer):
    """The product of a linear layer that is no `paddle.nn.Linear`, and must not pass for one.

    Only the model tools make one. With `transpose_weight`, its weight is [N, K].
    """

    transpose_weight = False

    def forward(self, input: Tensor) -> Tensor:
        return self._multiply(input)

    def _multiply(self, x: Tensor, add_bias: bool = True) -> Tensor:
        bias = self.bias if add_bias else None
        if self.transpose_weight:
            return _times_transposed(x, self.weight, bias)
        return functional.linear(x, self.weight, bias)


class LayerNorm(paddle.nn.LayerNorm):
    """With `residual`, normalizes input + residual and returns (out, input + residual)."""

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        shape, epsilon = norm_settings(self)
        return functional.layer_norm(
            input, shape, self.weight, self.bias, epsilon, residual=residual
        )


class RMSNorm(paddle.nn.Layer):
    """x / sqrt(mean(x^2) + epsilon) * weight. `residual` is as in `LayerNorm`."""

    _INITIAL_WEIGHT = 1.0

    def __init__(
        self, normalized_shape: int | Sequence[int], epsilon: float = 1e-5, weight_attr: Any = None
    ) -> None:
        super().__init__()
        shape = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
        self.__dict__.update(norm_attributes(shape, epsilon))
        self.weight = self.create_parameter(
            [math.prod(shape)],
            weight_attr,
            paddle.get_default_dtype(),
            default_initializer=paddle.nn.initializer.Constant(self._INITIAL_WEIGHT),
        )

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        shape, epsilon = norm_settings(self)
        return functional.rms_norm(input, shape, self.weight, epsilon, residual=residual)

    def extra_repr(self) -> str:
        return "normalized_shape={}, epsilon={}".format(*norm_settings(self))


@traceable
def _one_plus(weight: Tensor) -> Tensor:
    """In 16 bits, the sum would lose the low bits of a small weight."""
    return (weight if dtype_name(weight) == "float64" else weight.astype("float32")) + 1


class ZeroCenteredRMSNorm(RMSNorm):
    """Gemma's norm, which scales by 1 + weight."""

    _INITIAL_WEIGHT = 0.0

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        shape, epsilon = norm_settings(self)
        return functional.rms_norm(input, shape, _one_plus(self.weight), epsilon, residual=residual)
