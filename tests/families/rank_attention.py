"""Rank attention."""

import numpy as np

from families.base import Family, attribute, factors, family, option, size
from paddle_ext import functional, ops
from paddle_ext.check import reference, samples


@family
class RankAttention(Family):
    rows: int = size(67, 400)
    d: int = size(12, 140)  # So narrow that the typical inputs are exact in TF32 too.
    c: int = size(28, 140)
    dtype: str = option("float32", "float64")
    index_dtype: str = option("int32", "int64")
    canonical: bool = option(True, False)
    with_helpers: bool = option(True, False)
    max_rank: int = attribute(3, 1, 2, 5)
    max_size: int = attribute(0, 100)
    tf32: bool = attribute(False, True)

    def inputs(self, rng):
        draw = factors(rng, self.dtype, (self.rows, self.d, self.c), self.tf32)
        table = samples.page_views(rng, self.rows, self.max_rank, [1, 2, 3, 4])
        if not self.canonical:  # Slots that are not ranks, and peers from anywhere.
            table = rng.integers(0, self.max_rank + 1, table.shape)
            table[:, 2::2] = rng.integers(0, max(self.rows, 1), (self.rows, self.max_rank))
            table[[0, -1][: self.rows], :2] = 1
        return {
            "x": draw(self.rows, self.d),
            "table": table.astype(self.index_dtype),
            "param": draw(self.max_rank**2 * self.d, self.c),
            "dy": draw(self.rows, self.c),
        }

    def run(self, x, table, param, dy):
        options = {"max_rank": self.max_rank, "allow_tf32": self.tf32, "input_grad": True}
        if self.with_helpers:
            features, out, ranks = ops.rank_attention(
                x, table, param, max_size=self.max_size, **options
            )
        else:
            features, out, ranks = None, functional.rank_attention(x, table, param, **options), None
        grads = ops.rank_attention_grad(x, table, param, features, ranks, dy, **options)
        return [features, ranks, out, *grads]

    def exact(self, x, table, param, dy):
        helpers = [None, None]
        if self.with_helpers:
            live = (table[:, :1] > 0) & (table[:, 1::2] > 0)
            features = np.where(live[..., None], x[table[:, 2::2] * live], 0)
            padding = [(0, max(self.max_size - len(x), 0)), (0, 0)]
            helpers = [
                np.pad(features.reshape(len(x), self.max_rank * self.d), padding),
                np.pad(table[:, :1], padding, constant_values=-1),
            ]
        out = reference.rank_attention(x, table, param)
        return [*helpers, out, *reference.rank_attention_grad(x, table, param, dy)]

    def spread_apart(self, arrays, gap):
        table = arrays["table"].copy()
        table[:, 2::2] += gap * (table[:, 2::2] >= self.rows // 2)
        return arrays | {"table": table}

    @staticmethod
    def variants():
        yield RankAttention(d=7, c=13, dtype="float64", canonical=False, max_size=100)
        yield RankAttention(rows=331, d=127, c=125, max_rank=2, with_helpers=False)
        yield RankAttention(rows=331, d=124, c=68, max_rank=2, tf32=True)

    @staticmethod
    def large():
        one = {"rows": 8, "max_rank": 1, "canonical": False}
        for tf32 in (False, True):
            yield RankAttention(d=8, c=4096, tf32=tf32, **one), "rows", 2**20 + 8, 90
        yield RankAttention(d=4096, c=8, **one), "rows", 2**20 + 8, 90
