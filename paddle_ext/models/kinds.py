"""The one table of the layer classes that the tools know, and what they make of the others."""

from __future__ import annotations

import enum
from typing import NamedTuple

import paddle
from paddle.nn import Layer

from paddle_ext import formats, nn
from paddle_ext._runtime import compat


class Kind(enum.Enum):
    """What a layer computes, and so how it holds its weight."""

    LINEAR = "a float `weight` of shape [K, N]"
    QUANTIZED = "packed tensors in place of that weight"
    ADAPTED = "a `base` of one of the two kinds above, and the adapters"
    NORM = "a 1-D `weight`, or none"


LINEAR_KINDS = (Kind.LINEAR, Kind.QUANTIZED, Kind.ADAPTED)


class Known(NamedTuple):
    cls: type[Layer]
    kind: Kind
    patched: type[Layer] | None = None
    """For one of Paddle's classes, ours that computes the same."""


# The first match counts. A user's subclass of Linear stays one when it is quantized or adapted.
KNOWN = (
    Known(nn.LoRALinear, Kind.ADAPTED),
    Known(nn.QuantizedLinear, Kind.QUANTIZED),
    Known(nn.Linear, Kind.LINEAR),
    Known(nn.LayerNorm, Kind.NORM),
    Known(nn.RMSNorm, Kind.NORM),
    Known(paddle.nn.Linear, Kind.LINEAR, nn.Linear),
    Known(paddle.nn.LayerNorm, Kind.NORM, nn.LayerNorm),
)
QUANTIZED_CLASSES = (nn.WeightOnlyLinear, nn.WintxLinear)
PATCH_TARGETS = (nn.LayerNorm, nn.RMSNorm, nn.Linear)

# Paddle's modules whose layers have a weight, and are plainly neither of what we replace.
_OTHER_MODULES = ("activation", "conv", "loss", "norm", "rnn")


def known(layer: Layer | None) -> Known | None:
    return next((entry for entry in KNOWN if isinstance(layer, entry.cls)), None)


def kind_of(layer: Layer | None) -> Kind | None:
    entry = known(layer)
    return entry.kind if entry else None


def quantized_class(algo: str, group_size: int) -> type[nn.QuantizedLinear]:
    """The layer for a format. Refuses an algo or a group size that no format has."""
    formats.format_named(algo).layout(0, 0, group_size)
    return next(cls for cls in QUANTIZED_CLASSES if algo in cls.ALGOS)


def is_embedding(layer: Layer) -> bool:
    return isinstance(layer, paddle.nn.Embedding) or "Embedding" in type(layer).__name__


def looks_like(layer: Layer) -> Kind | None:
    """A guess at a layer of an unknown class, so that a report can say that it was passed over."""
    name, modules = type(layer).__name__, {cls.__module__ for cls in type(layer).__mro__}
    is_other = any(f"paddle.nn.layer.{module}" in modules for module in _OTHER_MODULES)
    shapes = {key: p.shape for key, p in compat.own_parameters(layer).items() if p is not None}
    if is_embedding(layer) or (is_other and "RMSNorm" not in name):
        return None
    if any(len(shape) in (2, 3) and min(shape) > 1 for shape in shapes.values()):
        return Kind.LINEAR
    is_named_norm = "Norm" in name and not compat.own_sublayers(layer)
    return Kind.NORM if is_named_norm or len(shapes.get("weight", ())) == 1 else None


def why_unknown(layer: Layer, kind: Kind) -> str:
    what = "a norm" if kind is Kind.NORM else "a linear layer"
    return (
        f"{type(layer).__name__} looks like {what} and is not a class that we know; "
        "name it in patch's mapping if it computes the same as one"
    )
