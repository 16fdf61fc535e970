"""The one op of a quantized layer, which pads and casts for any sizes and any float dtype."""

from __future__ import annotations

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import paddle

from paddle_ext import formats
from paddle_ext._runtime.arrays import Array
from paddle_ext._runtime.compat import Tensor
from paddle_ext.check import reference, samples
from paddle_ext.check.families.base import (
    HALVES,
    Family,
    layer_scales,
    leaf,
    option,
    rounds_weights,
    size,
)
from paddle_ext.check.samples import Inputs, Normal


@dataclass(frozen=True, kw_only=True)
class PaddedLayer(Family):
    rows: int = size(9, 100)
    k: int = size(100, 300)
    n: int = size(23, 200)
    dtype: str = option("float32", *HALVES, "float64")
    half: str = option(*HALVES)
    bias_dtype: str | None = option("float32", *HALVES, None)
    algo: str = option(*formats.FORMATS)
    autograd: bool = option(False, True)

    codes = ("code_scale", "code_zp")

    def described(self) -> Inputs:
        kind = formats.FORMATS[self.algo]
        return {
            "x": Normal((self.rows, self.k), self.dtype),
            **samples.packed_weight(kind, *kind.padded_sizes(self.k, self.n), self.half, size=0.1),
            "bias": Normal((self.n,), self.bias_dtype) if self.bias_dtype else None,
            "dy": Normal((self.rows, self.n), self.dtype) if self.autograd else None,
        }

    def run(self, x: Tensor, bias: Tensor, dy: Tensor, **weight: Tensor) -> list[Tensor]:
        kind = formats.FORMATS[self.algo]
        x, bias = map(leaf, (x, bias)) if self.autograd else (x, bias)
        out = kind.linear(x, kind.weight(weight), bias, (self.k, self.n))
        if not self.autograd:
            return [out]
        return [out, *paddle.grad(out, [t for t in (x, bias) if t is not None], dy)]

    def exact(self, x: Array, bias: Array, dy: Array, **weight: Array) -> list[Array]:
        """The GEMM's inputs and results are rounded to its dtype, whatever theirs is."""
        kind = formats.FORMATS[self.algo]
        weight[kind.scale] = layer_scales(weight[kind.scale], x)
        half, (k, _) = weight[kind.scale].dtype, kind.sizes(kind.weight(weight))
        dense = reference.dequantize(self.algo, list(weight.values()))
        rounded = rounds_weights(self.algo, math.prod(x.shape[:-1]), dense.shape[-1])
        forward = reference.dequantize(self.algo, list(weight.values()), rounded)
        x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, k - self.k)])
        x, bias, dy = (None if a is None else reference.cast(a, half) for a in (x, bias, dy))
        outputs = [reference.linear(x, forward[:, : self.n], bias)]
        if self.autograd:
            dy = np.pad(dy, [(0, 0), (0, dense.shape[1] - self.n)])
            x_grad, _, bias_grad = reference.linear_grad(x, dense, dy)
            outputs += [x_grad[:, : self.k], bias_grad[: self.n]][: 1 if bias is None else 2]
        limits = ml_dtypes.finfo(half)
        rounding, least = float(limits.eps) / 2, float(limits.smallest_subnormal)
        return [(output, rounding * np.abs(output) + least) for output in outputs]
