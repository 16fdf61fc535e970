"""The 2-bit formats."""

import numpy as np
from support import HALVES

from families.base import Family, attribute, family, normal, option, size
from paddle_ext import ops, quant
from paddle_ext.check import reference, samples


@family
class Unzip(Family):
    batch: int = size(2, 4)
    k: int = size(192, 384, step=64)
    n: int = size(40, 300)
    dtype: str = option(*HALVES)
    method: str = attribute("weight_only_int2", "weight_only_int2.5")

    codes = ("code_scale", "code_zp")

    def inputs(self, rng):
        draw = samples.int25_weight if self.method.endswith(".5") else samples.int2_weight
        arrays = draw(rng, self.k, self.batch * self.n, self.dtype)
        names = ("zipped", "local_scale", "code_scale", "code_zp", "scale")
        return dict(zip(names, map(self._stacked, arrays), strict=True))

    def _stacked(self, array):
        """From entries that stand side by side, as the columns of one matrix."""
        if array is not None:
            return np.moveaxis(array.reshape(*array.shape[:-1], self.batch, self.n), -2, 0).copy()

    def _side_by_side(self, array):
        return np.moveaxis(array, 0, -2).reshape(*array.shape[1:-1], self.batch * self.n)

    def run(self, zipped, local_scale, code_scale, code_zp, scale):
        return [ops.winx_unzip(zipped, local_scale, code_scale, code_zp, scale, self.method)]

    def exact(self, zipped, local_scale, code_scale, code_zp, scale):
        if self.method.endswith(".5"):
            weight = reference.unzip_int25(*map(self._side_by_side, (zipped, scale)))
        else:
            arrays = (zipped, local_scale, code_scale, code_zp, scale)
            weight = reference.unzip_int2(*map(self._side_by_side, arrays))
        return [self._stacked(weight)]

    @staticmethod
    def variants():
        yield Unzip(n=13)
        yield Unzip(n=264, method="weight_only_int2.5", dtype="bfloat16")
        yield Unzip(n=13, method="weight_only_int2.5")

    @staticmethod
    def large():
        for method in ("weight_only_int2", "weight_only_int2.5"):
            for n in (1024, 1027):
                yield Unzip(k=1024, n=n, method=method), "batch", 2**12 + 2, 90


@family
class Zip(Family):
    """It is lossy, so this finds only misplaced values. test_winx_zip.py judges its quality."""

    n: int = size(13, 40)
    k: int = size(192, 256, step=64)
    dtype: str = option(*HALVES)
    weighted: bool = option(False, True)
    method: str = attribute("weight_only_int2.5", "weight_only_int2")

    def inputs(self, rng):
        importance = rng.uniform(1, 2, self.k).astype("float32") if self.weighted else None
        return {"weight": normal(rng, (self.k, self.n), self.dtype), "importance": importance}

    def run(self, weight, importance):
        return [ops.winx_unzip(*quant._encode(weight, self.method, importance), self.method)]

    def exact(self, weight, importance):
        peaks = np.abs(weight.astype("float64")).max(-2, keepdims=True, initial=0)
        marks = 0 * peaks + (0 if importance is None else 0 * importance.sum())
        return [(weight + marks, 0.75 * peaks)]

    @staticmethod
    def variants():
        yield Zip(method="weight_only_int2", weighted=True, dtype="bfloat16")

    @staticmethod
    def large():
        yield Zip(k=128, n=4096), "k", 2**20 + 128, 90


@family
class WintxLinear(Family):
    rows: int = size(9, 300)
    k: int = size(192, 768, step=64)
    n: int = size(80, 400)
    dtype: str = option(*HALVES)
    has_bias: bool = option(True, False)
    method: str = attribute("weight_only_int2", "weight_only_int2.5")

    codes = Unzip.codes

    def inputs(self, rng):
        draw = samples.int25_weight if self.method.endswith(".5") else samples.int2_weight
        names = ("zipped", "local_scale", "code_scale", "code_zp", "scale")
        return {
            "x": normal(rng, (self.rows, self.k), self.dtype),
            **dict(zip(names, draw(rng, self.k, self.n, self.dtype), strict=True)),
            "bias": normal(rng, self.n, self.dtype) if self.has_bias else None,
            "dy": normal(rng, (self.rows, self.n), self.dtype),
        }

    def run(self, x, bias, dy, **weight):
        return [
            ops.wintx_linear(x, *weight.values(), self.method, bias=bias),
            ops.wintx_linear_grad(x, *weight.values(), dy, self.method),
        ]

    def exact(self, x, bias, dy, **weight):
        dense = reference.unzip(*weight.values())
        return [reference.linear(x, dense, bias), reference.linear(dy, dense.T)]

    @staticmethod
    def variants():
        yield WintxLinear(n=77, method="weight_only_int2.5")
        for method, dtypes in [("weight_only_int2", HALVES), ("weight_only_int2.5", HALVES[::-1])]:
            for index, rows in enumerate([15, 31, 50, 120, 170, 250]):
                yield WintxLinear(rows=rows, k=448, n=400, method=method, dtype=dtypes[index % 2])
        yield WintxLinear(rows=3, k=3136, n=48)  # Split along the depth.

    @staticmethod
    def large():
        for method, arch in [("weight_only_int2", 90), ("weight_only_int2.5", 80)]:
            yield WintxLinear(rows=6, k=256, n=4112, method=method), "k", 2**23 + 256, arch
        yield WintxLinear(rows=6, k=4096, n=48), "rows", 2**20 + 6, 90
