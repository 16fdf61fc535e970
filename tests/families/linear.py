"""The dense linear layer."""

import numpy as np
from support import FLOATS, subsets

from families.base import Family, attribute, factors, family, option, size
from paddle_ext import ops
from paddle_ext.check import reference


@family
class Linear(Family):
    rows: int = size(67, 1200)
    k: int = size(72, 400)
    n: int = size(40, 400)
    dtype: str = option(*FLOATS)
    bias: str = option("row", "scalar", None)
    transposed: bool = attribute(False, True)
    tf32: bool = attribute(False, True)
    wanted: tuple = option(*subsets(("input", "weight", "bias"))[:0:-1])

    def inputs(self, rng):
        columns = 1 if self.bias == "scalar" else self.n
        draw = factors(rng, self.dtype, (self.rows, self.k, columns), self.tf32)
        return {
            "x": draw(self.rows, self.k),
            "weight": draw(self.n, self.k) if self.transposed else draw(self.k, self.n),
            "bias": draw(columns) if self.bias else None,
            "dy": draw(self.rows, self.n),
        }

    def run(self, x, weight, bias, dy):
        options = {"transpose_weight": self.transposed, "allow_tf32": self.tf32}
        grads = ops.linear_v2_grad(x, weight, bias, dy, **options, wanted=self.wanted)
        return [ops.linear_v2(x, weight, bias, **options), *grads]

    def exact(self, x, weight, bias, dy):
        upright = np.transpose if self.transposed else np.asarray
        x_grad, weight_grad, bias_grad = reference.linear_grad(x, upright(weight), dy)
        if bias is None or bias.shape != bias_grad.shape:
            bias_grad = None if bias is None else bias_grad.sum().reshape(bias.shape)
        grads = {"input": x_grad, "weight": upright(weight_grad), "bias": bias_grad}
        out = reference.linear(x, upright(weight), bias)
        return [out, *(grad if name in self.wanted else None for name, grad in grads.items())]

    @staticmethod
    def variants():
        yield Linear(rows=531, k=248, n=200, dtype="bfloat16", transposed=True)
        yield Linear(rows=1031, k=376, n=328)
        yield Linear(rows=41, k=264, n=24)
        yield Linear(rows=1031, k=19, n=33, dtype="float32")
        yield Linear(rows=1031, k=8, n=40, dtype="float64", wanted=("bias",))
        yield Linear(bias="scalar")

    @staticmethod
    def large():
        yield Linear(rows=32, k=256, n=256), "rows", 2**24 + 32, 90
        yield Linear(rows=32, k=768, n=768), "rows", 2**32 // 768 + 32, 90
        yield Linear(rows=32, k=264, n=4096), "rows", 2**20 + 32, 80
        yield Linear(rows=32, k=16, n=4096, wanted=("bias",)), "rows", 2**20 + 32, 90


@family
class ParamGradAdd(Family):
    rows: int = size(67, 1200)
    k: int = size(24, 300)
    n: int = size(40, 300)
    dtype: str = option(*FLOATS)
    multi_precision: bool = attribute(True, False)
    has_bias: bool = option(True, False)

    def inputs(self, rng):
        draw = factors(rng, self.dtype, (self.rows, self.k, self.n))
        return {"x": draw(self.rows, self.k), "dy": draw(self.rows, self.n)}

    def run(self, x, dy):
        options = (self.multi_precision, self.has_bias)
        first = ops.linear_param_grad_add(x, dy, None, None, *options)
        return list(ops.linear_param_grad_add(x, dy, *first, *options))

    def exact(self, x, dy):
        _, weight_grad, bias_grad = reference.linear_grad(x, np.zeros((0, dy.shape[-1])), dy)
        return [2 * weight_grad, 2 * bias_grad if self.has_bias else None]

    @staticmethod
    def variants():
        yield ParamGradAdd(rows=1031, k=7, n=33, dtype="bfloat16")

    @staticmethod
    def large():
        yield ParamGradAdd(rows=32, k=8, n=4096), "rows", 2**20 + 32, 90
