"""int8 and int4 weights."""

from __future__ import annotations

import math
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
    current_gpu,
    option,
    rounds_weights,
    size,
)
from paddle_ext.check.samples import Inputs, Normal
from paddle_ext.library import kernel_for


@dataclass(frozen=True, kw_only=True)
class WeightOnly(Family):
    rows: int = size(9, 300)
    k: int = size(192, 768, step=64)
    n: int = size(80, 640, step=16)
    dtype: str = option(*HALVES)
    has_bias: bool = option(True, False)
    weight_dtype: str = attribute("int8", "int4")
    group_size: int = attribute(-1, 32, 64, 128)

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
        forward = dense
        if not rounds_weights(f"weight_only_int{bits}", math.prod(x.shape[:-1]), dense.shape[1]):
            scale = weight_scale.astype("float64")
            forward = reference.weight_dequantize(quant_weight, scale, bits, self.group_size)
        return [reference.linear(x, forward, bias), reference.linear(dy, dense.T)]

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
class Fp8Grad(WeightOnly):
    def run(
        self, x: Tensor, quant_weight: Tensor, weight_scale: Tensor, bias: Tensor, dy: Tensor
    ) -> list[Tensor]:
        arguments = (
            x,
            quant_weight,
            bias,
            weight_scale,
            dy,
            self.weight_dtype,
            None,
            self.group_size,
        )
        return [self.ops.weight_only_linear_grad(*arguments, precision="fp8")]

    def _gpu_rounds(self, quant_weight: Array, weight_scale: Array, dy: Array) -> bool:
        x = ([*dy.shape[:-1], quant_weight.shape[1]], dy.dtype.name)
        arrays = {"weight": quant_weight, "weight_scale": weight_scale, "out_grad": dy}
        given: dict[str, Any] = {name: (a.shape, a.dtype.name) for name, a in arrays.items()}
        given |= {"weight_dtype": self.weight_dtype, "group_size": self.group_size}
        return "fp8" in kernel_for("weight_only_linear_fp8_grad", x=x, **given).name

    def exact(
        self, x: Array, quant_weight: Array, weight_scale: Array, bias: Array, dy: Array
    ) -> list[Array]:
        """fp8 tensor cores keep 14 bits as they add. Other GPUs than Hopper round to bfloat16."""
        gpu = current_gpu()
        if gpu and not self._gpu_rounds(quant_weight, weight_scale, dy):
            return super().exact(x, quant_weight, weight_scale, bias, dy)[1:]
        bits = int(self.weight_dtype[3:])
        grad, sizes = reference.fp8_grad(dy, quant_weight, weight_scale, bits, self.group_size)
        if not gpu:
            return [grad]
        return [(grad, 2.0**-10 * sizes + (gpu.arch != 90) * 2.0**-8 * np.abs(grad))]

    def builtin(self, call: OpCall) -> None:
        return None


@dataclass(frozen=True, kw_only=True)
class Packing(Family):
    k: int = size(192, 512, step=64)
    n: int = size(48, 256, step=16)
    dtype: str = option(*HALVES)
    algo: str = attribute("weight_only_int8", "weight_only_int4")
    group_size: int = attribute(-1, 32, 64, 128)
    through_arch70: bool = option(False, True)

    def described(self) -> Inputs:
        return {"x": Normal((self.k, self.n), self.dtype)}

    def run(self, x: Tensor) -> list[Tensor]:
        arch = 70 if self.through_arch70 else None
        packed, scale = quant.weight_quantize(x, self.algo, arch, self.group_size)
        packed = quant.convert_arch70(packed, self.algo) if arch else packed
        return [scale, quant.weight_dequantize(packed, scale, self.algo, None, self.group_size)]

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
