"""One descriptor for each packed weight format. Layers and model tools know a format only by it."""

from __future__ import annotations

from collections.abc import Container

from paddle_ext.formats.base import Format, Layout, half_for
from paddle_ext.formats.two_bit import INT2, INT25
from paddle_ext.formats.weight_only import INT4, INT8, WITH_ZERO_POINT

__all__ = [
    "FORMATS",
    "INT2",
    "INT4",
    "INT8",
    "INT25",
    "Format",
    "Layout",
    "format_named",
    "format_of",
    "half_for",
]

FORMATS: dict[str, Format] = {each.algo: each for each in (INT8, INT4, INT2, INT25)}


def format_named(
    algo: str, among: tuple[str, ...] = tuple(FORMATS), *, zero_point: bool = False
) -> Format:
    if not isinstance(algo, str) or algo not in among:
        raise ValueError(f"algo is {algo!r}; it must be {' or '.join(map(repr, among))}")
    if not isinstance(zero_point, bool):
        raise ValueError(f"zero_point is {zero_point!r}; it must be True or False")
    if zero_point and algo not in WITH_ZERO_POINT:
        raise ValueError(f"zero_point is True; it must be False for {algo}")
    return WITH_ZERO_POINT[algo] if zero_point else FORMATS[algo]


def format_of(algo: str, tensors: Container[str]) -> Format:
    """The format of a packed weight that has the tensors of these names."""
    return WITH_ZERO_POINT[algo] if "zero_point" in tensors else FORMATS[algo]
