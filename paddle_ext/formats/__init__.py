"""The packed weight formats. Layers and model tools reach one only through a `QuantConfig`."""

from paddle_ext.formats.base import Format, Layout, half_for
from paddle_ext.formats.config import FORMATS, LayerSpec, QuantConfig
from paddle_ext.formats.two_bit import INT2, INT25
from paddle_ext.formats.weight_only import INT4, INT8

__all__ = [
    "FORMATS",
    "INT2",
    "INT4",
    "INT8",
    "INT25",
    "Format",
    "LayerSpec",
    "Layout",
    "QuantConfig",
    "half_for",
]
