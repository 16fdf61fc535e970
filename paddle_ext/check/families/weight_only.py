"""int8 and int4 weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from paddle_ext import formats, quant
from paddle_ext._runtime.arrays import Array
from paddle_ext._runtime.compat import Tensor
from paddle_ext.check import reference, samples
from paddle_ext.check.families.base import (
    HALVES,
    Family,
    OpCall,
    attribute,
    backward_of,
    option,
    size,
)
from paddle_ext.check.samples import Inputs, Normal


@dataclass(frozen=True, kw_only=True)
class WeightOnly(Family):
    rows: int = size(9, 300)
    k: int = size(192, 768, step=64)
    n: int = size(80, 640, step=16)
    dtype: str = option(*HALVES)
    has_bias: bool = option(True, False)
    weight_dtype: str = attribute("int8", "int4")
    group_size: int = attribute(-1, 64, 128)

    def described(self) -> Inputs:
        kind = formats.FORMATS[f"weight_only_{self.weight_dtype}"]
        return {
            "x": Normal((self.rows, self.k), self.dtype),
            **samples.packed_weight(kind, self.k, self.n, self.dtype, self.group_size),
            "bias": Normal((self.n,), self.dtype) if self.has_bias else None,
            "dy": Normal((self.rows, self.n), self.dtype),
        }

    def run(
        self, x: Tensor, quant_weight: Tensor, weight_scale: Tensor, bias: Tensor, dy: Tensor
    ) -> list[Tensor]:
        inputs = (x, quant_weight, bias, weight_scale)
        options = (self.weight_dtype, None, self.group_size)
        return [
            self.ops.weight_only_linear(*inputs, *options),
            self.ops.weight_only_linear_grad(*inputs, dy, *options),
        ]

    def exact(
        self, x: Array, quant_weight: Array, weight_scale: Array, bias: Array, dy: Array
    ) -> list[Array]:
        bits = int(self.weight_dtype[3:])
        dense = reference.weight_dequantize(quant_weight, weight_scale, bits, self.group_size)
        return [reference.linear(x, dense, bias), reference.linear(dy, dense.T)]

    def flops(self, op: str) -> int:
        return 2 * self.rows * self.k * self.n

    def builtin(self, call: OpCall) -> Callable[[], Any] | None:
        """Paddle's needs a GPU. Its gradient refuses groups, and needs N in whole tiles of 64."""
        x, *others = call.args[:4]
        if not x.place.is_gpu_place() or self.group_size > 0 or self.n % 64:
            return None

        def linear(x: Tensor) -> Tensor:
            return paddle.nn.quant.weight_only_linear(x, *others, self.weight_dtype)

        if call.op == "weight_only_linear":
            return lambda: linear(x)
        return backward_of(linear, [x], call.args[4])


@dataclass(frozen=True, kw_only=True)
class Packing(Family):
    k: int = size(192, 512, step=64)
    n: int = size(48, 256, step=16)
    dtype: str = option(*HALVES)
    algo: str = attribute("weight_only_int8", "weight_only_int4")
    group_size: int = attribute(-1, 64, 128)
    through_arch70: bool = option(False, True)

    def described(self) -> Inputs:
        return {"x": Normal((self.k, self.n), self.dtype)}

    def run(self, x: Tensor) -> list[Tensor]:
        arch = 70 if self.through_arch70 else None
        packed, scale = quant.weight_quantize(x, self.algo, arch, self.group_size)
        packed = quant.convert_arch70(packed, self.algo) if arch else packed
        return [scale, quant.weight_dequantize(packed, scale, self.algo, self.group_size)]

    def exact(self, x: Array) -> list[Array]:
        """The rule of docs/formats.md, whose divisions are in float32."""
        limit, wide = np.float32(2 ** (int(self.algo[-1]) - 1) - 1), x.astype("float32")
        group = max(len(x), 1) if self.group_size < 0 else self.group_size
        peaks = np.maximum.reduceat(np.abs(wide), np.arange(0, len(x), group))
        scale = (peaks / limit).astype(x.dtype).astype("float32")
        steps = scale[np.arange(len(x)) // group]
        ratio = (wide / steps).astype("float64")
        levels = np.clip(np.trunc(ratio + np.copysign(0.5, ratio)), -limit, limit)
        return [scale.sum(0) if self.group_size < 0 else scale, (levels * steps).astype(x.dtype)]
