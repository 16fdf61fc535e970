"""The one table of the layer classes that the tools know, and what they make of the others."""

from __future__ import annotations

import enum
import sys
from typing import Any, NamedTuple

import paddle
from paddle.nn import Layer

from paddle_ext import formats, nn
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


class Role(enum.Enum):
    """What a class does around the computation that we replace. `roles.py` keeps that."""

    PLAIN = "nothing"
    FUSED = "it may hold its weight as [N, K]"
    HEAD = "it holds its weight as [N, K], and may hand it to the loss"
    COLUMNS = "it holds one rank's columns, between collectives"
    ROWS = "it holds one rank's rows, between collectives"
    CASTS_TO_WEIGHT = "a norm, which returns its weight's dtype"
    CASTS_TO_INPUT = "a norm, which returns its input's dtype under AMP too"


class Known(NamedTuple):
    source: type[Layer] | str
    """A class, or its full name where we must not import its module."""
    kind: Kind
    patched: type[Layer] | None = None
    """For a class that is not ours, ours that computes the same."""
    role: Role = Role.PLAIN

    @property
    def cls(self) -> Any:
        """None while its module has not been imported, and so no layer can be one."""
        if not isinstance(self.source, str):
            return self.source
        module, _, name = self.source.rpartition(".")
        return getattr(sys.modules.get(module), name, None)

    def includes(self, cls: type) -> bool:
        return self.cls is not None and issubclass(cls, self.cls)


_TENSOR_PARALLEL = "paddle.distributed.fleet.layers.mpu.mp_layers"
_SEQUENCE_PARALLEL = "paddle.distributed.fleet.utils.sequence_parallel_utils"
_GEMMA = "paddleformers.transformers.gemma3_text.modeling"

# The first match counts. A user's subclass of Linear stays one when it is quantized or adapted.
KNOWN = (
    Known(nn.LoRALinear, Kind.ADAPTED),
    Known(nn.QuantizedLinear, Kind.QUANTIZED),
    Known(nn.Linear, Kind.LINEAR),
    Known(BareLinear, Kind.LINEAR),
    Known(nn.LayerNorm, Kind.NORM),
    Known(nn.ZeroCenteredRMSNorm, Kind.NORM),
    Known(nn.RMSNorm, Kind.NORM),
    Known(paddle.nn.Linear, Kind.LINEAR, nn.Linear),
    Known(paddle.nn.LayerNorm, Kind.NORM, nn.LayerNorm),
    *(
        Known(name, Kind.LINEAR, BareLinear, role)
        for name, role in [
            ("paddle.incubate.nn.FusedLinear", Role.FUSED),
            (f"{_TENSOR_PARALLEL}.ColumnParallelLinear", Role.COLUMNS),
            (f"{_TENSOR_PARALLEL}.RowParallelLinear", Role.ROWS),
            (f"{_SEQUENCE_PARALLEL}.ColumnSequenceParallelLinear", Role.COLUMNS),
            (f"{_SEQUENCE_PARALLEL}.RowSequenceParallelLinear", Role.ROWS),
            ("paddleformers.nn.lm_head.LMHead", Role.HEAD),
        ]
    ),
    Known("paddleformers.nn.norm.RMSNorm", Kind.NORM, nn.RMSNorm, Role.CASTS_TO_WEIGHT),
    *(
        Known(f"{_GEMMA}.{name}", Kind.NORM, nn.ZeroCenteredRMSNorm, Role.CASTS_TO_INPUT)
        for name in ("Gemma3RMSNormPipe", "Gemma3RMSNorm")
    ),
)
QUANTIZED_CLASSES = (nn.WeightOnlyLinear, nn.WintxLinear)
PATCH_TARGETS = (nn.LayerNorm, nn.RMSNorm, nn.ZeroCenteredRMSNorm, nn.Linear)

ROUTERS = ("gate", "router", "shared_expert_gate")
"""The usual names of the small layers that choose experts, which are best left in float."""

# Paddle's modules whose layers have a weight, and are plainly neither of what we replace.
_OTHER_MODULES = ("activation", "conv", "loss", "norm", "rnn")


def known(layer: Layer | None) -> Known | None:
    return next((entry for entry in KNOWN if entry.includes(type(layer))), None)


def role_of(cls: type) -> Role:
    """It stays when a tool has changed the layer, as the class lives on as a base class."""
    roles = (e.role for e in KNOWN if e.role is not Role.PLAIN and e.includes(cls))
    return next(roles, Role.PLAIN)


def is_transposed(layer: Any) -> bool:
    """Whether the layer's `weight`, stored or computed, is [N, K]."""
    role = role_of(type(layer))
    may_be = role is Role.FUSED or isinstance(layer, BareLinear)
    return role is Role.HEAD or (may_be and bool(layer.transpose_weight))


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
