"""One descriptor for each packed weight format. Layers and model tools know a format only by it."""

from __future__ import annotations

from paddle_ext.formats.base import Format, Layout, half_for
from paddle_ext.formats.two_bit import INT2, INT25
from paddle_ext.formats.weight_only import INT4, INT8

__all__ = [
    "FORMATS",
    "INT2",
    "INT4",
    "INT8",
    "INT25",
    "Format",
    "Layout",
    "format_named",
    "half_for",
]

FORMATS: dict[str, Format] = {each.algo: each for each in (INT8, INT4, INT2, INT25)}


def format_named(algo: str, among: tuple[str, ...] = tuple(FORMATS)) -> Format:
    if not isinstance(algo, str) or algo not in among:
        raise ValueError(f"algo is {algo!r}; it must be {' or '.join(map(repr, among))}")
    return FORMATS[algo]
