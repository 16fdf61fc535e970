"""The dense linear layer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from paddle_ext._runtime.arrays import Array
from paddle_ext._runtime.compat import Tensor
from paddle_ext.check import reference
from paddle_ext.check.families.base import (
    FLOATS,
    Family,
    OpCall,
    any_of,
    attribute,
    backward_of,
    factors,
    option,
    size,
)
from paddle_ext.check.samples import Inputs


@dataclass(frozen=True, kw_only=True)
class Linear(Family):
    rows: int = size(67, 1200)
    k: int = size(72, 400)
    n: int = size(40, 400)
    dtype: str = option(*FLOATS)
    bias: str | None = option("row", "scalar", None)
    transposed: bool = attribute(False, True)
    tf32: bool = attribute(False, True)
    wanted: tuple[str, ...] = any_of("input", "weight", "bias")

    def described(self) -> Inputs:
        columns = 1 if self.bias == "scalar" else self.n
        draw = factors((self.rows, self.k, columns), self.tf32)
        return {
            "x": draw((self.rows, self.k), self.dtype),
            "weight": draw((self.n, self.k) if self.transposed else (self.k, self.n), self.dtype),
            "bias": draw((columns,), self.dtype) if self.bias else None,
            "dy": draw((self.rows, self.n), self.dtype),
        }

    def run(self, x: Tensor, weight: Tensor, bias: Tensor, dy: Tensor) -> list[Tensor]:
        options = {"transpose_weight": self.transposed, "allow_tf32": self.tf32}
        options = {name: value for name, value in options.items() if value is not False}
        grads = self.ops.linear_v2_grad(x, weight, bias, dy, **options, wanted=self.wanted)
        return [self.ops.linear_v2(x, weight, bias, **options), *grads]

    def exact(self, x: Array, weight: Array, bias: Array, dy: Array) -> list[Array]:
        upright = weight.T if self.transposed else weight
        x_grad, weight_grad, bias_grad = reference.linear_grad(x, upright, dy)
        if bias is None or bias.shape != bias_grad.shape:
            bias_grad = None if bias is None else bias_grad.sum().reshape(bias.shape)
        weight_grad = weight_grad.T if self.transposed else weight_grad
        grads = {"input": x_grad, "weight": weight_grad, "bias": bias_grad}
        out = reference.linear(x, upright, bias)
        return [out, *(grad if name in self.wanted else None for name, grad in grads.items())]

    def flops(self, op: str) -> int:
        gemms = len({"input", "weight"} & set(self.wanted)) if op.endswith("_grad") else 1
        return 2 * gemms * self.rows * self.k * self.n

    def builtin(self, call: OpCall) -> Callable[[], Any] | None:
        linear = paddle.nn.functional.linear
        if self.transposed:
            return None
        if call.op == "linear_v2":
            return lambda: linear(*call.args)
        return backward_of(linear, call.args[:3], call.args[3])


@dataclass(frozen=True, kw_only=True)
class ParamGradAdd(Family):
    rows: int = size(67, 1200)
    k: int = size(24, 300)
    n: int = size(40, 300)
    dtype: str = option(*FLOATS)
    multi_precision: bool = attribute(True, False)
    has_bias: bool = option(True, False)

    def described(self) -> Inputs:
        draw = factors((self.rows, self.k, self.n))
        return {
            "x": draw((self.rows, self.k), self.dtype),
            "dy": draw((self.rows, self.n), self.dtype),
        }

    def run(self, x: Tensor, dy: Tensor) -> list[Tensor]:
        options = (self.multi_precision, self.has_bias)
        first = self.ops.linear_param_grad_add(x, dy, None, None, *options)
        return list(self.ops.linear_param_grad_add(x, dy, *first, *options))

    def exact(self, x: Array, dy: Array) -> list[Array]:
        _, weight_grad, bias_grad = reference.linear_grad(x, np.zeros((0, dy.shape[-1])), dy)
        return [2 * weight_grad, 2 * bias_grad if self.has_bias else None]

    def flops(self, op: str) -> int:
        return 2 * self.rows * self.k * self.n
