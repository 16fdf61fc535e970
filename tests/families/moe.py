"""The mixture of experts."""

import numpy as np
from support import HALVES

from families.base import Family, attribute, family, normal, option, size
from paddle_ext import ops
from paddle_ext.check import reference, samples


@family
class Routing(Family):
    rows: int = size(37, 600)
    width: int = size(24, 200)
    experts: int = option(5, 70)
    dtype: str = option(*HALVES)
    top_k: int = attribute(2, 1, 5)
    normalize: bool = attribute(False, True)

    codes = ("logits",)  # They choose the rows. test_moe.py has their NaN and Inf.

    def inputs(self, rng):
        x = normal(rng, (self.rows, self.width), self.dtype)
        return {"x": x, "logits": normal(rng, (self.rows, self.experts), "float32")}

    def run(self, x, logits):
        by_expert, _, weights, rows = ops.moe_dispatch(
            x, logits, self.top_k, normalize=self.normalize
        )
        return [by_expert, weights, ops.moe_combine(by_expert, weights, rows)]

    def exact(self, x, logits):
        _, weights, rows = reference.route(logits, self.top_k, None, self.normalize)
        by_expert = x[np.argsort(rows, None) // self.top_k]
        return [by_expert, weights, reference.combine(by_expert, weights, rows)]

    @staticmethod
    def variants():
        yield Routing(rows=531, width=13, experts=70, dtype="bfloat16", normalize=True)

    @staticmethod
    def large():
        yield Routing(rows=6, width=4096, experts=1, top_k=1), "rows", 2**20 + 6, 90


@family
class Experts(Family):
    rows: int = size(20, 600)
    hidden: int = size(64, 320, step=64)
    inner: int = size(64, 320, step=64)
    experts: int = option(2, 1, 9)
    dtype: str = option(*HALVES)
    has_bias: bool = option(True, False)
    low_latency: bool = attribute(False, True)

    codes = ("code_scale1", "code_zp1", "code_scale2", "code_zp2")

    def inputs(self, rng):
        sizes = [(self.hidden, 2 * self.inner), (self.inner, self.hidden)]
        stacks = [samples.int2_experts(rng, self.experts, k, n, self.dtype) for k, n in sizes]
        bias = normal(rng, (self.experts, 2 * self.inner), self.dtype) if self.has_bias else None
        shape, counts = (
            (self.rows, self.hidden),
            np.sort(rng.integers(0, self.rows + 1, self.experts)),
        )
        if self.low_latency:
            shape = (self.experts, *shape)
        else:
            counts[-1] = self.rows
        names = [
            "w1",
            "w2",
            "bias",
            "scale1",
            "scale2",
            "local1",
            *self.codes[:2],
            "local2",
            *self.codes[2:],
        ]
        weights = dict(zip(names, samples.expert_arguments(*stacks, bias), strict=True))
        return {"x": normal(rng, shape, self.dtype), "counts": counts, **weights}

    def run(self, **tensors):
        return [ops.moe_expert_ffn_wint2(*tensors.values(), self.low_latency)]

    def exact(self, x, counts, bias, **weights):
        def dense(layer):
            count, rows, columns = weights[f"w{layer}"].shape
            blocks = weights[f"w{layer}"].reshape(count, columns // 8, rows // 16, 8, 16)
            plain = blocks.transpose(0, 2, 4, 1, 3).reshape(count, rows, columns)
            scales = [
                weights[f"{name}{layer}"] for name in ("local", "code_scale", "code_zp", "scale")
            ]
            return reference.unshuffle(reference.unzip(plain, *scales))

        out, slack = np.zeros((2, *x.shape))
        if counts.max() > x.shape[-2]:  # Only a GPU gets here.
            return [out + np.nan]
        for e, (up_gate, down) in enumerate(zip(dense(1), dense(2), strict=True)):
            rows = (
                (e, slice(counts[e])) if self.low_latency else slice(e and counts[e - 1], counts[e])
            )
            out[rows], slack[rows] = reference.expert_ffn(
                x[rows], up_gate, down, None if bias is None else bias[e]
            )
        return [(out, slack)]

    def spread_apart(self, arrays, gap):
        return arrays | {"counts": arrays["counts"] + gap * (arrays["counts"] > self.rows // 2)}

    @staticmethod
    def variants():
        yield Experts(rows=7, experts=9, hidden=192, low_latency=True)
        for index, rows in enumerate([45, 90, 210, 290, 430]):
            yield Experts(rows=rows, hidden=192, inner=320, dtype=HALVES[index % 2])

    @staticmethod
    def large():
        for arch in (80, 90):
            yield Experts(rows=6, hidden=4096), "rows", 2**20 + 6, arch
