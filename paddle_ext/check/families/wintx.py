"""The 2-bit formats."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from paddle_ext import formats, quant
from paddle_ext._runtime.arrays import Array
from paddle_ext._runtime.compat import Tensor
from paddle_ext.check import reference, samples
from paddle_ext.check.families.base import (
    HALVES,
    Family,
    attribute,
    option,
    rounds_weights,
    size,
)
from paddle_ext.check.samples import Inputs, Normal, Uniform
from paddle_ext.formats import INT2, INT25


@dataclass(frozen=True, kw_only=True)
class Unzip(Family):
    batch: int = size(2, 4)
    k: int = size(192, 384, step=64)
    n: int = size(40, 300)
    dtype: str = option(*HALVES)
    method: str = attribute(INT2.algo, INT25.algo)

    codes = ("code_scale", "code_zp")

    def described(self) -> Inputs:
        kind = formats.FORMATS[self.method]
        return samples.packed_weight(kind, self.k, self.n, self.dtype, stack=[self.batch])

    def run(self, **weight: Tensor) -> list[Tensor]:
        return [self.ops.winx_unzip(**weight, quant_method=self.method)]

    def exact(self, **weight: Array) -> list[Array]:
        """The entries are decoded side by side, as the columns of one matrix."""
        if self.method == INT25.algo:
            weight |= dict.fromkeys(("local_scale", *self.codes))
        columns = self.batch * self.n
        arrays = (
            None if a is None else np.moveaxis(a, 0, -2).reshape(*a.shape[1:-1], columns)
            for a in weight.values()
        )
        return [reference.unzip(*arrays).reshape(self.k, self.batch, self.n).swapaxes(0, 1)]


@dataclass(frozen=True, kw_only=True)
class Zip(Family):
    """The encoder is lossy, so this finds only misplaced values. Other tests judge its quality."""

    n: int = size(13, 40)
    k: int = size(192, 256, step=64)
    dtype: str = option(*HALVES)
    weighted: bool = option(False, True)
    method: str = attribute(INT25.algo, INT2.algo)

    def described(self) -> Inputs:
        importance = Uniform((self.k,), "float32", 1, 2) if self.weighted else None
        return {"weight": Normal((self.k, self.n), self.dtype), "importance": importance}

    def run(self, weight: Tensor, importance: Tensor) -> list[Tensor]:
        return [
            self.ops.winx_unzip(*quant.zip_unchecked(weight, self.method, importance), self.method)
        ]

    def exact(self, weight: Array, importance: Array) -> list[Array]:
        peaks = np.abs(weight.astype("float64")).max(-2, keepdims=True, initial=0)
        marks = 0 * peaks + (0 if importance is None else 0 * importance.sum())
        return [(weight + marks, 0.75 * peaks)]


@dataclass(frozen=True, kw_only=True)
class WintxLinear(Family):
    rows: int = size(9, 300)
    k: int = size(192, 768, step=64)
    n: int = size(80, 400)
    dtype: str = option(*HALVES)
    has_bias: bool = option(True, False)
    method: str = attribute(INT2.algo, INT25.algo)

    codes = Unzip.codes

    def described(self) -> Inputs:
        return {
            "x": Normal((self.rows, self.k), self.dtype),
            **samples.packed_weight(formats.FORMATS[self.method], self.k, self.n, self.dtype),
            "bias": Normal((self.n,), self.dtype) if self.has_bias else None,
            "dy": Normal((self.rows, self.n), self.dtype),
        }

    def run(self, x: Tensor, bias: Tensor, dy: Tensor, **weight: Tensor) -> list[Tensor]:
        return [
            self.ops.wintx_linear(x, **weight, quant_method=self.method, bias=bias),
            self.ops.wintx_linear_grad(x, **weight, out_grad=dy, quant_method=self.method),
        ]

    def exact(self, x: Array, bias: Array, dy: Array, **weight: Array) -> list[Array]:
        tensors = list(weight.values())
        dense = reference.unzip(*tensors)
        rounded = rounds_weights(self.method, math.prod(x.shape[:-1]), dense.shape[-1])
        forward = dense if rounded else reference.dequantize(self.method, tensors, rounded)
        return [reference.linear(x, forward, bias), reference.linear(dy, dense.T)]

    def flops(self, op: str) -> int:
        return 2 * self.rows * self.k * self.n
