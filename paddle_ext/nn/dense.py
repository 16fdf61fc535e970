"""The layers that `patch` puts into a model. They add no state to Paddle's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import paddle

from paddle_ext import functional
from paddle_ext._runtime.compat import Tensor, norm_attributes, norm_settings


class Linear(paddle.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight, self.bias)


class LayerNorm(paddle.nn.LayerNorm):
    """With `residual`, normalizes input + residual and returns (out, input + residual)."""

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        shape, epsilon = norm_settings(self)
        return functional.layer_norm(
            input, shape, self.weight, self.bias, epsilon, residual=residual
        )


class RMSNorm(paddle.nn.Layer):
    """x / sqrt(mean(x^2) + epsilon) * weight. `residual` is as in `LayerNorm`."""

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
            default_initializer=paddle.nn.initializer.Constant(1.0),
        )

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        shape, epsilon = norm_settings(self)
        return functional.rms_norm(input, shape, self.weight, epsilon, residual=residual)

    def extra_repr(self) -> str:
        return "normalized_shape={}, epsilon={}".format(*norm_settings(self))
