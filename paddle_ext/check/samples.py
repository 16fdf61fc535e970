"""Seeded random inputs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from paddle_ext.check.arrays import Array


def page_views(rng: np.random.Generator, rows: int, max_rank: int, sizes: Sequence[int]) -> Array:
    """A canonical rank table. Each page view shows ranks 1 to one of `sizes`, in a random order."""
    table = np.full((rows, 2 * max_rank + 1), -1, np.int32)
    first = 0
    while first < rows:
        ranks = rng.permutation(min(sizes[int(rng.integers(len(sizes)))], rows - first)) + 1
        shown = np.nonzero(ranks <= max_rank)[0]
        table[first + shown, 0] = ranks[shown]
        table[(first + shown)[:, None], 2 * ranks[shown] - 1] = ranks[shown]
        table[(first + shown)[:, None], 2 * ranks[shown]] = first + shown
        first += len(ranks)
    return table


def int2_weight(rng: np.random.Generator, k: int, n: int, dtype: str) -> list[Array]:
    """The five tensors of one int2 matrix."""
    return [
        rng.integers(0, 256, (k // 4, n), np.uint8),
        rng.integers(0, 256, (-(-k // 128), n), np.uint8),
        rng.uniform(80, 128, n).astype(np.float32),
        rng.uniform(-100, 2000, n).astype(np.float32),
        rng.normal(0, 1e-2, n).astype(dtype),
    ]


def int25_weight(rng: np.random.Generator, k: int, n: int, dtype: str) -> list[Array]:
    zipped = rng.integers(-(2**15), 2**15, (k // 64 * 10, n), np.int16)
    return [zipped, None, None, None, rng.normal(0, 1e-3, n).astype(dtype)]


def int2_experts(rng: np.random.Generator, experts: int, k: int, n: int, dtype: str) -> list[Array]:
    """A stack of int2 matrices, scaled so that a product is about as large as its input."""
    matrices = [int2_weight(rng, k, n, dtype)[:4] for _ in range(experts)]
    scales = rng.normal(0, 1 / (160 * max(k, 1) ** 0.5), (experts, n)).astype(dtype)
    return [*map(np.stack, zip(*matrices, strict=True)), scales]


def expert_arguments(
    up_gate: Sequence[Array], down: Sequence[Array], bias: Array = None
) -> list[Array]:
    """What `moe_expert_ffn_wint2` takes after the counts, from two stacks in the plain layout."""

    def interleaved(zipped: Array) -> Array:
        experts, rows, columns = zipped.shape
        p, n = np.ogrid[:rows, :columns]
        flat = np.empty((experts, rows * columns), np.uint8)
        flat[:, ((n // 8 * (rows // 16) + p // 16) * 8 + n % 8) * 16 + p % 16] = zipped
        return flat.reshape(zipped.shape)

    weights = [interleaved(up_gate[0]), interleaved(down[0])]
    return [*weights, bias, up_gate[4], down[4], *up_gate[1:4], *down[1:4]]
