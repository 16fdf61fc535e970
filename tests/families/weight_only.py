"""int8 and int4 weights."""

import numpy as np
from support import HALVES

from families.base import Family, attribute, family, normal, option, size
from paddle_ext import ops, quant
from paddle_ext.check import reference


@family
class WeightOnly(Family):
    rows: int = size(9, 300)
    k: int = size(192, 768, step=64)
    n: int = size(80, 640, step=16)
    dtype: str = option(*HALVES)
    has_bias: bool = option(True, False)
    weight_dtype: str = attribute("int8", "int4")
    group_size: int = attribute(-1, 64, 128)

    def inputs(self, rng):
        bits = int(self.weight_dtype[3:])
        scales = self.n if self.group_size < 0 else (-(-self.k // self.group_size), self.n)
        return {
            "x": normal(rng, (self.rows, self.k), self.dtype),
            "weight": rng.integers(-128, 128, (self.n * bits // 8, self.k), "int8"),
            "bias": normal(rng, self.n, self.dtype) if self.has_bias else None,
            "scale": (2 ** rng.uniform(-5, 0, scales) / 2**bits).astype(self.dtype),
            "dy": normal(rng, (self.rows, self.n), self.dtype),
        }

    def run(self, x, weight, bias, scale, dy):
        inputs, options = (x, weight, bias, scale), (self.weight_dtype, None, self.group_size)
        return [
            ops.weight_only_linear(*inputs, *options),
            ops.weight_only_linear_grad(*inputs, dy, *options),
        ]

    def exact(self, x, weight, bias, scale, dy):
        bits = int(self.weight_dtype[3:])
        dense = reference.weight_dequantize(weight, scale, bits, self.group_size)
        return [reference.linear(x, dense, bias), reference.linear(dy, dense.T)]

    @staticmethod
    def variants():
        int4 = {"weight_dtype": "int4", "dtype": "bfloat16"}
        for rows, options in [
            (15, {"group_size": 128}),
            (31, int4),
            (50, {"group_size": 64}),
            (120, {"group_size": 128, **int4}),
            (170, {}),
            (250, {"group_size": 64, **int4}),
            (261, {"group_size": 128}),
        ]:
            yield WeightOnly(rows=rows, k=448, n=400, **options)
        yield WeightOnly(rows=3, k=3136, n=48, **int4)  # Split along the depth.

    @staticmethod
    def large():
        for rows, arch in [*((m, 90) for m in (16, 31, 50, 120, 170, 250)), (16, 80), (50, 80)]:
            yield WeightOnly(rows=rows, k=4096, n=32), "n", 2**20 + 32, arch
        yield WeightOnly(rows=257, k=4096, n=32), "n", 2**20 + 32, 80
        yield WeightOnly(rows=6, k=4096, n=6160), "rows", 2**20 + 6, 90


@family
class Packing(Family):
    k: int = size(192, 512, step=64)
    n: int = size(48, 256, step=16)
    dtype: str = option(*HALVES)
    algo: str = attribute("weight_only_int8", "weight_only_int4")
    group_size: int = attribute(-1, 64, 128)
    through_arch70: bool = option(False, True)

    def inputs(self, rng):
        return {"x": normal(rng, (self.k, self.n), self.dtype)}

    def run(self, x):
        arch = 70 if self.through_arch70 else None
        packed, scale = quant.weight_quantize(x, self.algo, arch, self.group_size)
        packed = quant.convert_arch70(packed, self.algo) if arch else packed
        return [scale, quant.weight_dequantize(packed, scale, self.algo, self.group_size)]

    def exact(self, x):
        """The rule of docs/formats.md, whose divisions are in float32."""
        limit, wide = np.float32(2 ** (int(self.algo[-1]) - 1) - 1), x.astype("float32")
        group = max(len(x), 1) if self.group_size < 0 else self.group_size
        peaks = np.maximum.reduceat(np.abs(wide), np.arange(0, len(x), group))
        scale = (peaks / limit).astype(x.dtype).astype("float32")
        steps = scale[np.arange(len(x)) // group]
        ratio = (wide / steps).astype("float64")
        levels = np.clip(np.trunc(ratio + np.copysign(0.5, ratio)), -limit, limit)
        return [scale.sum(0) if self.group_size < 0 else scale, (levels * steps).astype(x.dtype)]

    @staticmethod
    def variants():
        yield Packing(algo="weight_only_int4", group_size=128, through_arch70=True)

    @staticmethod
    def large():
        yield Packing(k=256, n=4096, group_size=128, through_arch70=True), "k", 2**20 + 256, 90
