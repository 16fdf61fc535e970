"""The one table of the layer classes that the tools know, and what they make of the others."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import paddle
from paddle.nn import Layer

from paddle_ext import nn
from paddle_ext._runtime import compat
from paddle_ext._runtime.compat import Tensor
from paddle_ext.nn.dense import BareLinear
from paddle_ext.nn.quantized import features


class Kind(enum.Enum):
    """What a layer computes, and so how it holds its weight."""

    LINEAR = "a float `weight` of shape [K, N], or [N, K] where `is_transposed`"
    QUANTIZED = "packed tensors in place of that weight"
    ADAPTED = "a `base` of one of the two kinds above, and the adapters"
    NORM = "a 1-D `weight`, or none"


LINEAR_KINDS = (Kind.LINEAR, Kind.QUANTIZED, Kind.ADAPTED)


@dataclass(frozen=True, eq=False)
class Role:
    """What a class does around the computation that we replace, and how that is kept."""

    mixins: tuple[type, ...] = ()
    """Subclasses of `roles.Mixin`, which precede our class and the layer's original one."""
    mixins_without_weight: tuple[type, ...] = ()
    """Further ones for a quantized or adapted layer, which computes its `weight`."""
    is_head: bool = False
    split_axis: int | None = None
    """The axis of [K, N] of which a tensor-parallel layer holds one rank's part."""
    is_transposed: Callable[[Any], bool] = lambda layer: False
    unsupported_reason: Callable[[Any], str | None] = lambda layer: None
    """Why our product cannot take the place of a layer's."""
    slower_reason: Callable[[Any], str | None] = lambda layer: None
    """Why it should not, as long as the layer stays in float."""


PLAIN = Role()


def class_named(source: type[Layer] | str) -> Any:
    """None while its module has not been imported, and so no layer can be one."""
    if not isinstance(source, str):
        return source
    module, _, name = source.rpartition(".")
    return getattr(sys.modules.get(module), name, None)


class Known(NamedTuple):
    source: type[Layer] | str
    """A class, or its full name where we must not import its module."""
    kind: Kind
    patched: type[Layer] | None = None
    """For a class that is not ours, ours that computes the same."""
    role: Role = PLAIN

    @property
    def cls(self) -> Any:
        return class_named(self.source)

    def includes(self, cls: type) -> bool:
        return self.cls is not None and issubclass(cls, self.cls)


# The first match counts. A user's subclass of Linear stays one when it is quantized or adapted.
KNOWN = [
    Known(nn.LoRALinear, Kind.ADAPTED),
    Known(nn.QuantizedLinear, Kind.QUANTIZED),
    Known(nn.Linear, Kind.LINEAR),
    Known(BareLinear, Kind.LINEAR),
    Known(nn.LayerNorm, Kind.NORM),
    Known(nn.ZeroCenteredRMSNorm, Kind.NORM),
    Known(nn.RMSNorm, Kind.NORM),
    Known(paddle.nn.Linear, Kind.LINEAR, nn.Linear),
    Known(paddle.nn.LayerNorm, Kind.NORM, nn.LayerNorm),
]
PATCH_TARGETS = (nn.LayerNorm, nn.RMSNorm, nn.ZeroCenteredRMSNorm, nn.Linear)

ROUTERS = ("gate", "router", "shared_expert_gate")
"""The usual names of the small layers that choose experts, which are best left in float."""

# Paddle's modules whose layers have a weight, and are plainly neither of what we replace.
_OTHER_MODULES = ("activation", "conv", "loss", "norm", "rnn")


def register(*entries: Known) -> None:
    KNOWN.extend(entries)


def known(layer: Layer | None) -> Known | None:
    return next((entry for entry in KNOWN if entry.includes(type(layer))), None)


def role_of(cls: type) -> Role:
    """The role stays when a tool has changed the layer, as the class lives on as a base class."""
    return next((e.role for e in KNOWN if e.role is not PLAIN and e.includes(cls)), PLAIN)


def is_transposed(layer: Any) -> bool:
    """Whether the layer's `weight`, stored or computed, is [N, K]."""
    role = role_of(type(layer))
    if role is PLAIN:
        return isinstance(layer, BareLinear) and bool(layer.transpose_weight)
    return role.is_transposed(layer)


def matrix_of(layer: Layer) -> Tensor:
    """A linear layer's float weight as [K, N]."""
    return layer.weight.T.contiguous() if is_transposed(layer) else layer.weight


def features_of(layer: Layer) -> tuple[int, int]:
    """K and N of a linear layer of any kind. Under tensor parallelism they are this rank's."""
    if kind_of(layer) is Kind.ADAPTED:
        return features_of(layer.base)
    k, n = features(layer)
    return (n, k) if kind_of(layer) is Kind.LINEAR and is_transposed(layer) else (k, n)


def kind_of(layer: Layer | None) -> Kind | None:
    entry = known(layer)
    return entry.kind if entry else None


def is_embedding(layer: Layer) -> bool:
    return isinstance(layer, paddle.nn.Embedding) or "Embedding" in type(layer).__name__


def looks_like(layer: Layer) -> Kind | None:
    """A guess at a layer of an unknown class, so that a report can say that it was passed over."""
    name, modules = type(layer).__name__, {cls.__module__ for cls in type(layer).__mro__}
    is_other = any(f"paddle.nn.layer.{module}" in modules for module in _OTHER_MODULES)
    shapes = {key: p.shape for key, p in compat.own_parameters(layer).items() if p is not None}
    if (
        is_embedding(layer)
        or isinstance(layer, nn.GroupedExperts)
        or (is_other and "RMSNorm" not in name)
    ):
        return None
    if any(len(shape) in (2, 3) and min(shape) > 1 for shape in shapes.values()):
        return Kind.LINEAR
    is_named_norm = "Norm" in name and not compat.own_sublayers(layer)
    return Kind.NORM if is_named_norm or len(shapes.get("weight", ())) == 1 else None


def unknown_reason(layer: Layer, kind: Kind) -> str:
    what = "a norm" if kind is Kind.NORM else "a linear layer"
    return (
        f"{type(layer).__name__} looks like {what} and is not a class that we know; "
        "name it in patch's mapping if it computes the same as one"
    )
