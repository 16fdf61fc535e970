"""The matrices and norm parameters that the check runs on: a checkpoint's, or random ones."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paddle_ext._runtime.arrays import Array
from paddle_ext.checkpoint import Checkpoint


class Weight(NamedTuple):
    """A matrix, or a norm's 1-D scale; with its layer's bias, if it has one."""

    name: str
    values: Array
    bias: Array | None


def random_weights(rng: np.random.Generator) -> list[Weight]:
    return [
        Weight("norm", rng.normal(1, 0.3, 1024), rng.normal(0, 0.3, 1024)),
        Weight("matrix", rng.normal(0, 0.05, (1024, 2048)), rng.normal(0, 0.3, 2048)),
    ]


def checkpoint_weights(path: Path) -> Iterator[Weight]:
    """Reads one tensor at a time."""
    file = Checkpoint(path)
    shapes = {name: spec.shape for name, spec in sorted(file.specs.items()) if spec.is_float}
    for name, shape in shapes.items():
        is_norm = len(shape) == 1 and name.endswith(("weight", "gamma"))
        if 0 in shape or not (is_norm or len(shape) == 2):
            continue
        bias_name = name.removesuffix("weight").removesuffix("gamma")
        bias_name += "beta" if name.endswith("gamma") else "bias"
        values = file.read(name)
        if not np.isfinite(values).all():
            raise ValueError(f"{name} in {path} holds NaN or Inf; it must be finite")
        if shapes.get(bias_name) not in (shape[:1], shape[-1:]):
            yield Weight(name, values, None)
            continue
        bias = file.read(bias_name)
        # The bias tells [N, K] from [K, N].
        yield Weight(name, values if len(bias) == shape[-1] else values.T, bias)
