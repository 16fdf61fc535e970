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
