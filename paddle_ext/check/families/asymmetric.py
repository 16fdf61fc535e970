"""What GPTQ and AWQ add to int8 and int4 weights: zero points, and a permutation of the rows."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import paddle

from paddle_ext import formats, quant
from paddle_ext._runtime.arrays import Array
from paddle_ext._runtime.compat import Tensor
from paddle_ext.check import reference, samples
from paddle_ext.check.families.base import (
    FLOATS,
    HALVES,
    Family,
    attribute,
    leaf,
    option,
    rounds_weights,
    size,
)
from paddle_ext.check.samples import Input, Inputs, Normal, Rng, Table
from paddle_ext.ops.weight_only import permute_features


@dataclass(frozen=True)
class Levels(Input):
    """Any signed integer of so many bits."""

    bits: int

    def values(self, rng: Rng) -> Array:
        return rng.integers(-(1 << self.bits - 1), 1 << self.bits - 1, self.shape)


def dequantize_asymmetric(
    packed: Array, scale: Array, zero_point: Array, bits: int, group_size: int, rounded: bool = True
) -> Array:
    """(q - z) * scale as [K, N]. It is float64 if it is not `rounded` to the scale's dtype."""
    levels = reference.weight_levels(packed, bits)
    if zero_point is not None:
        levels = levels - reference.scale_of_each(zero_point, len(levels), group_size)
    exact = levels * reference.scale_of_each(reference.wide(scale), len(levels), group_size)
    return exact.astype(scale.dtype) if rounded else exact


@dataclass(frozen=True, kw_only=True)
class ZeroPoint(Family):
    rows: int = size(9, 300)
    k: int = size(192, 768, step=64)
    n: int = size(80, 640, step=16)
    dtype: str = option(*HALVES)
    has_bias: bool = option(True, False)
    dequantizes: bool = option(True, False)
    weight_dtype: str = attribute("int4", "int8")
    group_size: int = attribute(-1, 32, 64, 128)

    def described(self) -> Inputs:
        kind = formats.QuantConfig(f"weight_only_{self.weight_dtype}", self.group_size).format
        shape = kind.layout(self.k, self.n)[kind.scale][0]
        return {
            "x": Normal((self.rows, self.k), self.dtype),
            **samples.packed_weight(kind, self.k, self.n, self.dtype, self.group_size),
            "zero_point": Levels(shape, "int8", int(self.weight_dtype[3:])),
            "bias": Normal((self.n,), self.dtype) if self.has_bias else None,
            "dy": Normal((self.rows, self.n), self.dtype),
        }

    def run(
        self,
        x: Tensor,
        quant_weight: Tensor,
        weight_scale: Tensor,
        zero_point: Tensor,
        bias: Tensor,
        dy: Tensor,
    ) -> list[Tensor]:
        inputs = (x, quant_weight, bias, weight_scale)
        options, extra = (self.weight_dtype, None, self.group_size), {"zero_point": zero_point}
        algo = f"weight_only_{self.weight_dtype}"
        return [
            self.ops.weight_only_linear(*inputs, *options, **extra),
            self.ops.weight_only_linear_grad(*inputs, dy, *options, **extra),
            quant.weight_dequantize(
                quant_weight, weight_scale, algo, None, self.group_size, **extra
            )
            if self.dequantizes
            else None,
        ]

    def exact(
        self,
        x: Array,
        quant_weight: Array,
        weight_scale: Array,
        zero_point: Array,
        bias: Array,
        dy: Array,
    ) -> list[Array]:
        weight = quant_weight, weight_scale, zero_point, int(self.weight_dtype[3:]), self.group_size
        dense, algo = dequantize_asymmetric(*weight), f"weight_only_{self.weight_dtype}"
        rounded = rounds_weights(algo, math.prod(x.shape[:-1]), dense.shape[1])
        forward = dense if rounded else dequantize_asymmetric(*weight, rounded=False)
        return [
            reference.linear(x, forward, bias),
            reference.linear(dy, dense.T),
            dense if self.dequantizes else None,
        ]

    def flops(self, op: str) -> int:
        return 2 * self.rows * self.k * self.n


@dataclass(frozen=True, kw_only=True)
class Permute(Family):
    rows: int = size(9, 100)
    width: int = size(77, 600)
    dtype: str = option(*FLOATS)
    axis: int = attribute(-1, 0)
    inverse: bool = option(False, True)
    autograd: bool = option(False, True)

    def described(self) -> Inputs:
        shape = (self.rows, self.width)
        count = shape[self.axis]
        return {
            "x": Normal(shape, self.dtype),
            "permutation": Table((count,), "int32", lambda rng: rng.permutation(count)),
            "dy": Normal(shape, self.dtype) if self.autograd else None,
        }

    def run(self, x: Tensor, permutation: Tensor, dy: Tensor) -> list[Tensor]:
        x = leaf(x) if self.autograd else x
        out = permute_features(x, permutation, self.axis, self.inverse)
        return [out, *paddle.grad(out, x, dy)] if self.autograd else [out]

    def exact(self, x: Array, permutation: Array, dy: Array) -> list[Array]:
        axis, permutation = int(self.axis), np.argsort(permutation) if self.inverse else permutation
        out = x.take(permutation, axis)
        return [out, dy.take(np.argsort(permutation), axis)] if self.autograd else [out]
