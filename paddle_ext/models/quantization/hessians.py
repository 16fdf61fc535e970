"""What calibration keeps of a linear layer's inputs."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
import paddle

from paddle_ext import ops
from paddle_ext._runtime.arrays import Array, to_tensor
from paddle_ext._runtime.compat import Tensor
from paddle_ext._runtime.dispatch import dtype_name

# Two rows that differ by more than this share of their norm are taken to be different tokens, as
# after a router has chosen otherwise.
_LARGEST_DRIFT = 0.7


class Factors(NamedTuple):
    """The damped Hessian is `root @ root.T`, with its features in `order` and `root` upper."""

    order: Tensor
    inverse_order: Tensor
    root: Tensor
    unit: float
    """What the Hessian was divided by."""


class Statistics:
    """Sums in float32, on the inputs' device. X is the inputs, and F those of the float model."""

    def __init__(self) -> None:
        self.samples = 0
        self.hessian: Tensor = None
        """X^T X"""
        self.drift: Tensor = None
        """X^T (F - X), or None"""

    def add(self, x: Tensor, in_float: Tensor | None = None) -> None:
        if 0 in x.shape:
            return
        # Products of 16-bit values are exact in float32, and a GPU's tensor cores take those.
        dtype = dtype_name(x) if "16" in dtype_name(x) else "float32"
        rows = (x if dtype_name(x) == dtype else x.astype(dtype)).reshape([-1, x.shape[-1]])
        self.samples += len(rows)
        self.hessian = ops.linear_param_grad_add(rows, rows, self.hessian, has_bias=False)[0]
        if in_float is not None and in_float.shape == x.shape:
            wide = rows.astype("float32")
            change = in_float.astype("float32").reshape(rows.shape) - wide
            is_near = change.square().sum(1) < _LARGEST_DRIFT**2 * wide.square().sum(1)
            change = (change * is_near.astype("float32").unsqueeze(1)).astype(dtype)
            self.drift = ops.linear_param_grad_add(rows, change, self.drift, has_bias=False)[0]

    def energies(self) -> Array:
        """Each feature's sum of squares."""
        return self.hessian.diagonal().numpy().astype("float64") if self.samples else np.zeros(0)

    def damped_energies(self) -> Array:
        """The damped Hessian's diagonal, over the mean energy. Few samples get more damping."""
        energies = self.energies()
        doubt = 0.3 * len(energies) / self.samples
        return (energies / energies.mean() * (1.002 + doubt) + 0.02 + doubt).astype("float32")

    @functools.cached_property
    def factors(self) -> Factors:
        """Features are in order of falling energy, so that the weak ones absorb the errors."""
        energies, place = self.energies(), self.hessian.place
        order, unit = np.argsort(-energies, kind="stable"), float(energies.mean())
        damping = to_tensor((self.damped_energies() - energies / unit).astype("float32"), place)
        rising = to_tensor(order[::-1], place)
        # One name for all steps, so that each [K, K] is freed as soon as the next exists.
        root = self.hessian.index_select(rising, 0).index_select(rising, 1) / unit
        root = root + paddle.diag(damping.index_select(rising))
        root = paddle.linalg.cholesky(root)
        indices = (to_tensor(each, place) for each in (order, np.argsort(order)))
        return Factors(next(indices), next(indices), root.flip([0, 1]), unit)

    def target(self, weight: Tensor) -> Tensor:
        """The T that minimizes |X T - F W|, with the damping holding T to W."""
        if self.drift is None:
            return weight
        order, inverse_order, root, unit = self.factors
        change = ops.linear_v2(self.drift, weight).index_select(order) / unit
        change = paddle.linalg.triangular_solve(root, change)
        change = paddle.linalg.triangular_solve(root, change, transpose=True)
        return weight + change.index_select(inverse_order)

    def output_error(self, quantized: Tensor, weight: Tensor) -> float:
        """|X quantized - X weight| / |X weight|"""
        squares = (ops.linear_v2(self.hessian, m) * m for m in (quantized - weight, weight))
        error, total = (max(float(each.sum(0).astype("float64").sum()), 0.0) for each in squares)
        return (error / total) ** 0.5 if total else 0.0
