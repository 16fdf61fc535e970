"""The mixins that keep a class's `Role` once a tool has changed a layer of it."""

from __future__ import annotations

from typing import Any, ClassVar

from paddle_ext._runtime.compat import Tensor
from paddle_ext.models.layers.kinds import Kind, Known, Role, is_transposed, register
from paddle_ext.nn.dense import BareLinear
from paddle_ext.nn.read_only import computed_weight


class Mixin:
    """`in_place` makes a class from the role's mixins, our class and the original one."""

    _ours: ClassVar[Any]
    _theirs: ClassVar[Any]


class TransposedWeight(Mixin):
    @computed_weight
    def weight(self) -> Tensor:
        """The weight that the layer computes with, as [N, K] if its class stores it so."""
        weight = self._ours.weight.fget(self)
        return weight.T.contiguous() if is_transposed(self) else weight


_FUSED = Role((), (TransposedWeight,), is_transposed=lambda layer: bool(layer.transpose_weight))
register(Known("paddle.incubate.nn.FusedLinear", Kind.LINEAR, BareLinear, _FUSED))
