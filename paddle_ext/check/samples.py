"""Descriptions of random inputs, and seeded NumPy samples of them.

The benchmark reads the same descriptions, and draws its much larger samples on the GPU.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from paddle_ext._runtime.arrays import Array
from paddle_ext.check import reference
from paddle_ext.formats import INT2, INT4, INT8, INT25, Format
from paddle_ext.formats.two_bit import Packed

Rng = np.random.Generator

# Roughly how many times its scale a format's random weight is.
_SPANS = {INT8.algo: 256, INT4.algo: 16, INT2.algo: 100, INT25.algo: 1000}


@dataclass(frozen=True)
class Input:
    shape: Sequence[int]
    dtype: str

    def values(self, rng: Rng) -> Array:
        raise NotImplementedError

    def sample(self, rng: Rng) -> Array:
        return np.asarray(self.values(rng)).astype(self.dtype)


Inputs = Mapping[str, Input | None]


@dataclass(frozen=True)
class Normal(Input):
    mean: float = 0
    spread: float = 1

    def values(self, rng: Rng) -> Array:
        return rng.normal(self.mean, self.spread, self.shape)


class Quarters(Normal):
    """Stands in for normal values where sums must be exact, in float32 and in TF32."""

    def values(self, rng: Rng) -> Array:
        return rng.integers(-8, 9, self.shape) / 4


class OffCentreRows(Normal):
    """Normal rows whose variance is exactly 1, however narrow, and whose mean is far from 0."""

    def values(self, rng: Rng) -> Array:
        x, column = rng.normal(size=self.shape), (self.shape[0], 1)
        if self.shape[1] > 1:
            x = reference.layer_norm(x, None, None, 0)[0]
        return x + rng.uniform(1, 2, column) * rng.choice([-1, 1], column)


@dataclass(frozen=True)
class Uniform(Input):
    low: float
    high: float

    def values(self, rng: Rng) -> Array:
        return rng.uniform(self.low, self.high, self.shape)


class Scales(Uniform):
    """Uniform in their logarithm, so that the scale of the wrong group is far off."""

    def values(self, rng: Rng) -> Array:
        return 2 ** rng.uniform(np.log2(self.low), np.log2(self.high), self.shape)


class Codes(Input):
    """Any value of an integer dtype."""

    def values(self, rng: Rng) -> Array:
        limits = np.iinfo(self.dtype)
        return rng.integers(limits.min, limits.max + 1, self.shape, np.dtype(self.dtype))


@dataclass(frozen=True)
class Table(Input):
    """Indices that must agree with each other, which `make` draws."""

    make: Callable[[Rng], Array]

    def values(self, rng: Rng) -> Array:
        return self.make(rng)


def sample(inputs: Inputs, rng: Rng) -> dict[str, Array]:
    return {name: None if each is None else each.sample(rng) for name, each in inputs.items()}


def packed_weight(
    kind: Format,
    k: int,
    n: int,
    dtype: str,
    group_size: int = -1,
    stack: Sequence[int] = (),
    size: float = 1,
) -> dict[str, Input | None]:
    """Random codes for each of a format's tensors. The weights come out at about `size`."""
    inputs: dict[str, Input | None] = dict.fromkeys(kind.tensors._fields)
    for name, (shape, held_as) in replace(kind, group_size=group_size).layout(k, n, dtype).items():
        shape, scale = [*stack, *shape], size / _SPANS[kind.algo]
        if "int" in held_as:
            inputs[name] = Codes(shape, held_as)
        elif name != kind.scale:  # int2's map from bytes to codes.
            inputs[name] = Uniform(
                shape, held_as, *((80, 128) if "scale" in name else (-100, 2000))
            )
        elif kind.tensors is Packed:
            inputs[name] = Normal(shape, held_as, 0, scale)
        else:
            inputs[name] = Scales(shape, held_as, scale / 32, scale)
    return inputs


def int2_weight(rng: Rng, k: int, n: int, dtype: str) -> list[Array]:
    """The five tensors of one int2 matrix."""
    return list(sample(packed_weight(INT2, k, n, dtype), rng).values())


def int25_weight(rng: Rng, k: int, n: int, dtype: str) -> list[Array]:
    return list(sample(packed_weight(INT25, k, n, dtype), rng).values())


def expert_stack(kind: Format, experts: int, k: int, n: int, dtype: str) -> dict[str, Input | None]:
    """A stack of matrices, scaled so that a product is about as large as its input."""
    size = (0.6 if kind is INT2 else 8) / max(k, 1) ** 0.5
    return packed_weight(kind, k, n, dtype, stack=[experts], size=size)


def int2_experts(rng: Rng, experts: int, k: int, n: int, dtype: str) -> list[Array]:
    return list(sample(expert_stack(INT2, experts, k, n, dtype), rng).values())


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


def page_views(rng: Rng, rows: int, max_rank: int, sizes: Sequence[int]) -> Array:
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
