"""Puts packed matrices side by side. Their codes and scales are moved, and never rounded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from paddle_ext._runtime.arrays import to_tensor
from paddle_ext.formats.base import Weight
from paddle_ext.formats.config import QuantConfig
from paddle_ext.formats.weight_only import Levels, WeightOnlyFormat


def _common_config(configs: set[QuantConfig]) -> QuantConfig:
    """The most bits and the smallest groups, which hold each of the weights exactly."""
    if not all(isinstance(each.format, WeightOnlyFormat) for each in configs):
        raise ValueError(f"they are {' and '.join(sorted(map(str, configs)))}")
    return QuantConfig(
        max((each.algo for each in configs), key=lambda algo: algo.endswith("8")),
        min((each.group_size for each in configs if each.group_size > 0), default=-1),
        any(each.zero_point for each in configs),
    )


def _widened(weight: Weight, kind: Any, wider: Any) -> Weight:
    levels, scales, zeros = kind.to_levels(weight)
    k = len(levels)
    groups = np.arange(0, k, wider.rows_per_group(k)) // kind.rows_per_group(k)
    arrays = wider.from_levels(Levels(levels, scales[groups], zeros[groups]), scales.dtype.name)
    return wider.weight({key: to_tensor(a, weight[0].place) for key, a in arrays.items()})


def join_columns(parts: Sequence[tuple[QuantConfig, Weight]]) -> tuple[QuantConfig, Weight]:
    """int8 and int4 parts may differ in their bits, groups and zero points."""
    if len({getattr(weight, each.format.scale).dtype for each, weight in parts}) > 1:
        raise ValueError("their scales differ in dtype")
    configs = {each for each, _ in parts}
    config = _common_config(configs) if len(configs) > 1 else configs.pop()
    weights = [
        weight if each == config else _widened(weight, each.format, config.format)
        for each, weight in parts
    ]
    return config, config.format.join_columns(weights)
