"""Tries whether a class that the user has mapped computes what ours does."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from paddle.nn import Layer

from paddle_ext import nn
from paddle_ext._runtime import compat
from paddle_ext._runtime.arrays import Array, Draws, to_array, to_tensor
from paddle_ext._runtime.dispatch import dtype_name

LEADING_SIZES = ((2, 3), (6,), (1, 2, 3))  # A class may take only inputs of one rank.
_NORM_TOLERANCE = 1e-4
_LINEAR_TOLERANCE = 5e-3  # Paddle's matmul may round float32 to TF32.


class _Trial:
    """A copy of a layer whose parameters are all random, since real ones may be zeros or ones."""

    def __init__(self, layer: Layer, dtype: str) -> None:
        self.rng, self.dtype = Draws(), dtype
        self.place = compat.place_of(layer.weight)
        self.layer = self._randomized(layer)

    def _tensor(self, values: Array) -> Any:
        return to_tensor(values.astype(self.dtype), self.place)

    def _randomized(self, layer: Layer) -> Layer:
        twin = compat.shallow_copy(layer)
        parameters, buffers = compat.own_parameters(twin), compat.own_buffers(twin)
        for name, parameter in parameters.items():
            if parameter is not None and "float" in dtype_name(parameter):
                # A large matrix repeats a prime number of values, which is much faster to make.
                values = self.rng.normal(0.25, 0.5, [min(math.prod(parameter.shape), 65537)])
                values = np.resize(values.astype(self.dtype), parameter.shape)
                parameters[name] = compat.as_parameter(to_tensor(values, self.place))
        buffers.update(copy.deepcopy(buffers))
        sublayers = compat.own_sublayers(twin)
        sublayers.update({n: self._randomized(s) for n, s in sublayers.items() if s is not None})
        return twin

    def inputs(self, sizes: list[int], epsilon: float) -> Iterator[Any]:
        """Rows whose mean is not zero, some large, and some so small that epsilon matters."""
        spreads = np.array([1, 1, 30, 0.1, *[max(epsilon, 1e-8) ** 0.5] * 2])
        rows = self.rng.normal(0.7, 1, (len(spreads), math.prod(sizes))) * spreads[:, None]
        return (self._tensor(rows.reshape(*leading, *sizes)) for leading in LEADING_SIZES)


def largest_difference(theirs: Any, ours: Any, rows: int) -> float:
    """The largest difference in a row, as a share of that row's largest value."""
    if not isinstance(theirs, paddle.Tensor) or (theirs.shape, theirs.dtype) != (
        ours.shape,
        ours.dtype,
    ):
        return math.inf
    first, second = (to_array(t).astype(np.float64).reshape(rows, -1) for t in (theirs, ours))
    return float(np.max(np.abs(first - second).max(1) / np.abs(second).max(1)))


def _compare(layer: Layer, ours: type[Layer], state: dict[str, Any], dtype: str) -> float:
    """The largest difference over the inputs that the class takes. Raises if it takes none."""
    trial = _Trial(layer, dtype)
    twin = trial.layer
    vars(twin).update(state)
    sizes, epsilon = (twin.weight.shape[:1], 1) if ours is nn.Linear else compat.norm_settings(twin)
    differences, failure = [], None
    for x in trial.inputs(list(sizes), epsilon):
        for set_mode in (twin.eval, twin.train):
            set_mode()
            try:
                theirs = twin.forward(x.clone())
            except Exception as error:  # It is the user's code, which may raise anything.
                failure = error
            else:
                differences.append(largest_difference(theirs, ours.forward(twin, x), rows=6))
    if not differences:
        raise RuntimeError(f"{type(failure).__name__}: {str(failure).strip():.100}")
    return float(np.max(differences))


def difference_reason(layer: Layer, ours: type[Layer], state: dict[str, Any]) -> str | None:
    """None if the layer's forward agrees with that of `ours`, once the layer has `state`.

    The trial is in float32 where the class allows it. It changes neither the layer nor Paddle's
    random state.
    """
    name, random_state = type(layer).__name__, paddle.get_rng_state()
    tolerance = _LINEAR_TOLERANCE if ours is nn.Linear else _NORM_TOLERANCE
    failure = None
    for dtype in dict.fromkeys(["float32", dtype_name(layer.weight)]):
        try:
            with compat.eager_mode(), paddle.no_grad(), paddle.amp.auto_cast(False):
                difference = _compare(layer, ours, state, dtype)
        except (RuntimeError, ValueError, TypeError) as error:
            failure = f"{name} could not be tried on a small input ({error})"
        else:
            if difference <= max(tolerance, 4 * float(ml_dtypes.finfo(dtype).eps)):
                return None
            failure = f"{name} computes something else than paddle_ext.nn.{ours.__name__}"
            if math.isfinite(difference):  # Otherwise the result's dtype may be what differs.
                break
        finally:
            paddle.set_rng_state(random_state)
    return failure
