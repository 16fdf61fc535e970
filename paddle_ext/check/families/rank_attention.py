"""Rank attention."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from paddle_ext import functional
from paddle_ext._runtime.arrays import Array
from paddle_ext._runtime.compat import Tensor
from paddle_ext.check import reference, samples
from paddle_ext.check.families.base import (
    Family,
    attribute,
    factors,
    option,
    size,
)
from paddle_ext.check.samples import Inputs, Rng, Table


@dataclass(frozen=True, kw_only=True)
class RankAttention(Family):
    rows: int = size(67, 400)
    d: int = size(12, 140)  # So narrow that the typical inputs are exact in TF32 too.
    c: int = size(28, 140)
    dtype: str = option("float32", "float64")
    index_dtype: str = option("int32", "int64")
    pages: tuple[int, ...] | None = option((1, 2, 3, 4), None)
    """The sizes of the page views. With None, slots are not ranks and peers come from anywhere."""
    hot_rows: bool = option(False, True)
    """Without pages: the peers are the first few rows, which many pairs then name."""
    with_helpers: bool = option(True, False)
    max_rank: int = attribute(3, 1, 2, 5)
    max_size: int = attribute(0, 100)
    tf32: bool = attribute(False, True)

    def _table(self, rng: Rng) -> Array:
        if self.pages:
            return samples.page_views(rng, self.rows, self.max_rank, self.pages)
        table = rng.integers(0, self.max_rank + 1, (self.rows, 2 * self.max_rank + 1))
        table[:, 2::2] = rng.integers(0, max(self.rows, 1), (self.rows, self.max_rank))
        if self.hot_rows:
            table[:, 2::2] = np.sqrt(table[:, 2::2]) // 4
        table[[0, -1][: self.rows], :2] = 1
        return table

    def described(self) -> Inputs:
        draw = factors((self.rows, self.d, self.c), self.tf32)
        return {
            "x": draw((self.rows, self.d), self.dtype),
            "table": Table((self.rows, 2 * self.max_rank + 1), self.index_dtype, self._table),
            "param": draw((self.max_rank**2 * self.d, self.c), self.dtype),
            "dy": draw((self.rows, self.c), self.dtype),
        }

    def run(self, x: Tensor, table: Tensor, param: Tensor, dy: Tensor) -> list[Tensor]:
        options: dict[str, Any] = {
            "max_rank": self.max_rank,
            "allow_tf32": self.tf32,
            "input_grad": True,
        }
        if self.with_helpers:
            features, out, ranks = self.ops.rank_attention(
                x, table, param, max_size=self.max_size, **options
            )
        else:
            features, out, ranks = None, functional.rank_attention(x, table, param, **options), None
        grads = self.ops.rank_attention_grad(x, table, param, features, ranks, dy, **options)
        return [features, ranks, out, *grads]

    def exact(self, x: Array, table: Array, param: Array, dy: Array) -> list[Array]:
        helpers: list[Array] = [None, None]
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

    def flops(self, op: str) -> int:
        """For a table in which every slot is live."""
        return 2 * (1 + op.endswith("_grad")) * self.rows * self.max_rank * self.d * self.c
