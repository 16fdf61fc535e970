"""float64 values of a chain of steps that round on the way, with how far those roundings move them.

The roundings of different elements are independent, so their bounds add as squares. A result is
allowed `SPREADS` times that root, which is about seven standard deviations.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from paddle_ext._runtime.arrays import Array
from paddle_ext.check import reference

SPREADS = 3


def _finite(array: Array) -> Array:
    return np.nan_to_num(array, posinf=0, neginf=0)


@dataclass(frozen=True)
class Approximate:
    value: Array
    squares: Array

    @classmethod
    def exactly(cls, array: Array) -> Approximate:
        return cls(reference.wide(array), np.zeros(array.shape))

    @classmethod
    def joined(cls, parts: Sequence[Approximate], axis: int) -> Approximate:
        values, squares = [part.value for part in parts], [part.squares for part in parts]
        return cls(np.concatenate(values, axis), np.concatenate(squares, axis))

    def map(self, move: Any) -> Approximate:
        """For a function that only moves elements, or zeroes them."""
        return Approximate(move(self.value), move(self.squares))

    @property
    def T(self) -> Approximate:
        return self.map(np.transpose)

    def rounded(self, dtype: Any) -> Approximate:
        limits = ml_dtypes.finfo(dtype)
        step = max(float(limits.eps) / 2, reference.sum_noise(dtype)) * np.abs(_finite(self.value))
        return Approximate(
            self.value, self.squares + (step + float(limits.smallest_subnormal)) ** 2
        )

    def __add__(self, other: Approximate) -> Approximate:
        return Approximate(self.value + other.value, self.squares + other.squares)

    def __mul__(self, other: Approximate) -> Approximate:
        first, second = _finite(self.value) ** 2, _finite(other.value) ** 2
        return Approximate(
            self.value * other.value,
            first * other.squares + self.squares * (second + other.squares),
        )

    def times(self, other: Approximate, dtype: Any) -> Approximate:
        """The product of two matrices of `dtype`, before it is rounded."""
        first, second = _finite(self.value) ** 2, _finite(other.value) ** 2
        noise = reference.sum_noise(dtype) * (np.sqrt(first) @ np.sqrt(second))
        squares = first @ other.squares + self.squares @ (second + other.squares) + noise**2
        return Approximate(reference.linear(self.value, other.value), squares)

    def through(self, function: Any) -> Approximate:
        """For a smooth elementwise function."""
        value, reach = function(self.value), SPREADS * np.sqrt(self.squares)
        moves = [np.abs(function(self.value + s * reach) - value) for s in (-1, -0.5, 0.5, 1)]
        return Approximate(value, (_finite(np.max(moves, 0)) / SPREADS) ** 2)

    def output(self, shape: Any) -> tuple[Array, Array]:
        """As `Family.exact` returns it."""
        return self.value.reshape(shape), SPREADS * np.sqrt(self.squares).reshape(shape)
