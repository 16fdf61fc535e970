"""The registry of formats, and the frozen config that chooses one."""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from paddle_ext.formats.base import Format, Layout
from paddle_ext.formats.two_bit import INT2, INT25
from paddle_ext.formats.weight_only import ASYMMETRIC_INT4, ASYMMETRIC_INT8, INT4, INT8

_REGISTRY = {
    (each.algo, each.has_zero_point): each
    for each in (INT8, INT4, INT2, INT25, ASYMMETRIC_INT8, ASYMMETRIC_INT4)
}
FORMATS = {algo: each for (algo, zero_point), each in _REGISTRY.items() if not zero_point}
"""Each algo's format, with one scale a channel and no zero points."""

PERMUTATION = "permutation"
"""The tensor by which a layer of any format may hold its rows in another order (act-order)."""


def check_algo(algo: str, among: Collection[str] = FORMATS) -> str:
    if not isinstance(algo, str) or algo not in among:
        raise ValueError(f"algo is {algo!r}; it must be {' or '.join(map(repr, among))}")
    return algo


@dataclass(frozen=True)
class QuantConfig:
    """How a weight is quantized. Making one refuses what no format has."""

    algo: str = INT8.algo
    group_size: int = -1
    zero_point: bool = False
    format: Format = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.zero_point, bool):
            raise ValueError(f"zero_point is {self.zero_point!r}; it must be True or False")
        if (found := _REGISTRY.get((check_algo(self.algo), self.zero_point))) is None:
            raise ValueError(f"zero_point is True; it must be False for {self.algo}")
        if type(self.group_size) is not int:
            raise ValueError(f"group_size is {self.group_size!r}; it must be an int")
        object.__setattr__(self, "format", replace(found, group_size=self.group_size))

    def __str__(self) -> str:
        groups = f", groups of {self.group_size}" if self.group_size > 0 else ""
        return self.algo + groups + (", zero points" if self.zero_point else "")


@functools.cache
def format_for(*fields: Any) -> Format:
    """`QuantConfig(*fields).format`, quickly enough for each call of a layer."""
    return QuantConfig(*fields).format


@dataclass(frozen=True)
class LayerSpec:
    """All that describes a quantized layer's weight, but for its tensors. Sizes are unpadded."""

    config: QuantConfig
    in_features: int
    out_features: int
    permuted: bool = False

    @property
    def features(self) -> tuple[int, int]:
        return self.in_features, self.out_features

    def layout(self, half: str) -> Layout:
        kind = self.config.format
        order = {PERMUTATION: ([self.in_features], "int32")} if self.permuted else {}
        return kind.layout(*kind.padded_sizes(*self.features), half) | order

    def __str__(self) -> str:
        return f"{self.config}, act-order" if self.permuted else str(self.config)
