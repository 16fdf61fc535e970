"""How the tools change a layer: the object stays, and its class and contents change.

So every reference to the layer follows the change, and its hooks, training mode and attributes stay
as they are. A user's class lives on as a base class, and keeps its other methods.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any, ClassVar

import numpy as np
import paddle
from paddle.nn import Layer

from paddle_ext import nn
from paddle_ext._runtime import compat
from paddle_ext._runtime.arrays import Array, for_paddle, to_tensor
from paddle_ext._runtime.compat import Tensor
from paddle_ext._runtime.dispatch import dtype_name
from paddle_ext.models.layers import parallel
from paddle_ext.models.layers.kinds import (
    KNOWN,
    PATCH_TARGETS,
    PLAIN,
    Kind,
    is_transposed,
    known,
    role_of,
)
from paddle_ext.models.layers.roles import Mixin
from paddle_ext.nn.dense import BareLinear
from paddle_ext.nn.quantized import stored_weight

BEFORE_PATCH = "_before_patch"
"""The attribute in which `patch` keeps what `unpatch` needs."""

TRAINED_AS = "_trained_as"  # The optimizer's options for the weight that a quantized layer had.

# What describes a linear layer's weight, and so goes wherever the weight goes.
_WEIGHT_STATE = (*nn.QuantizedLinear.SETTINGS, "grad_precision", "bias", BEFORE_PATCH, TRAINED_AS)


class _Combined(Mixin):
    """The base of a class that joins one of ours to one of the user's."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """pickle cannot find a class that was made at run time, so it makes the class again."""
        return _blank, (self._ours, self._theirs), vars(self)


class _Mapped(_Combined):
    """For a class with its own forward, which `patch` has tried on one input of its weight's dtype.

    Any other call means what only that class knows, so it goes to that forward.
    """

    _takes_more: ClassVar[bool]
    weight: Any

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        cls, values = type(self), [*args, *kwargs.values()]
        if len(values) > 1 and not cls._takes_more:  # Our own `residual`.
            return cls._ours.forward(self, *args, **kwargs)
        if len(values) == 1 and not _mixes_dtypes(cls._ours, self, values[0]):
            return cls._ours.forward(self, values[0])
        return cls._theirs.forward(self, *args, **kwargs)

    def extra_repr(self) -> str:
        """A float layer of ours would read attributes that the user's class lacks."""
        return (self._theirs if self._ours in PATCH_TARGETS else self._ours).extra_repr(self)


def _mixes_dtypes(ours: type, layer: Any, x: Any) -> bool:
    return ours in PATCH_TARGETS and x.dtype != layer.weight.dtype and not compat.in_auto_cast()


def _blank(ours: type, theirs: type) -> Layer:
    return object.__new__(_combine(ours, theirs))


def _has_known_forward(cls: type[Layer]) -> bool:
    return any(entry.cls and cls.forward is entry.cls.forward for entry in KNOWN)


@functools.cache
def _combine(ours: Any, theirs: Any) -> type[Layer]:
    if theirs is paddle.nn.Linear or issubclass(ours, theirs):
        return ours
    if issubclass(theirs, ours):
        return theirs
    parameters = list(inspect.signature(theirs.forward).parameters.values())[1:]
    takes_more = len(parameters) > 1 or any(p.kind is p.VAR_POSITIONAL for p in parameters)
    members = {"_ours": ours, "_theirs": theirs, "_takes_more": takes_more}
    if not _has_known_forward(theirs):
        return type(theirs.__name__, (_Mapped, ours, theirs), members)
    role = role_of(theirs)
    mixins = role.mixins + (() if ours is BareLinear else role.mixins_without_weight)
    return type(theirs.__name__, (*mixins, _Combined, ours, theirs), members)


def _users_class(layer: Layer) -> Any:
    if isinstance(layer, _Combined):
        return layer._theirs
    is_plain = type(layer) in (nn.Linear, BareLinear) or isinstance(
        layer, nn.QuantizedLinear | nn.LoRALinear
    )
    return paddle.nn.Linear if is_plain else type(layer)


def set_class(layer: Layer, ours: Any) -> None:
    """Makes the layer one of `ours`, on top of whatever class the user gave it."""
    compat.set_class(layer, _combine(ours, _users_class(layer)))


def has_own_forward(layer: Layer) -> bool:
    """Whether a layer of a known class computes something else than that class does."""
    entry, mixins = known(layer), (_Mapped, *role_of(type(layer)).mixins)
    ours = [vars(mixin).get("forward") for mixin in mixins]
    expected = entry is not None and type(layer).forward in (entry.cls.forward, *ours)
    return not expected or compat.overrides_forward(layer)


def not_a_matrix_reason(layer: Layer) -> str | None:
    """Paddle's Linear broadcasts other shapes, and our ops do not."""
    shape, bias = list(layer.weight.shape), getattr(layer, "bias", None)
    outputs = shape[:1] if is_transposed(layer) else shape[1:]
    if len(shape) == 2 and (bias is None or list(bias.shape) == outputs):
        return None
    return "its weight is not [K, N], or its bias is not [N]"


def unchangeable_reason(layer: Layer, *new_names: str) -> str | None:
    """Why a linear layer cannot become another that has attributes of these names; or None."""
    entry = known(layer)
    if has_own_forward(layer):
        return f"{type(layer).__name__} has its own forward"
    if entry and entry.kind is Kind.LINEAR:
        if compat.own_parameters(layer).get("weight") is None:
            return "its weight is computed, as by weight_norm"
        if reason := not_a_matrix_reason(layer) or role_of(type(layer)).unsupported_reason(layer):
            return reason
    if taken := [name for name in new_names if hasattr(layer, name)]:
        return f"it has an attribute of its own named {taken[0]!r}"
    return None


def no_adapter_reason(layer: Layer) -> str | None:
    return unchangeable_reason(layer, "base", "lora_a", "lora_b", *nn.LoRALinear.SETTINGS)


def weight_names(layer: Layer) -> list[str]:
    """The tensors in which a float or quantized layer stores its weight."""
    return list(layer.packed()) if isinstance(layer, nn.QuantizedLinear) else ["weight"]


def set_values(tensor: Tensor, values: Array) -> None:
    """Also for a parameter that was made under LazyGuard."""
    values = np.asarray(values, dtype_name(tensor), order="C")
    if compat.has_values(tensor):
        tensor.set_value(for_paddle(values))
    else:
        compat.give_values(tensor, to_tensor(values, compat.place_of(tensor)))


def become_quantized(layer: Layer, quantized: nn.QuantizedLinear) -> None:
    """Gives a float or quantized layer the packed weight of `quantized`, and drops its old one."""
    parameters, buffers = compat.own_parameters(layer), compat.own_buffers(layer)
    packed = {
        n: parallel.marked_like(stored_weight(layer), t) for n, t in quantized.packed().items()
    }
    for name in weight_names(layer):
        buffers.pop(name, None)
        if (old := parameters.pop(name, None)) is not None:
            vars(layer)[TRAINED_AS] = compat.training_options(old)
    buffers.update(packed)
    vars(layer).update({name: getattr(quantized, name) for name in quantized.SETTINGS})
    compat.exempt_from_decorate(layer)
    set_class(layer, type(quantized))


def become_adapted(layer: Layer, rank: int, alpha: float | None, dropout: float) -> None:
    """Makes the layer a LoRALinear, whose new `base` holds what the layer held."""
    base, moved = compat.shallow_copy(layer), set(_WEIGHT_STATE)
    if role_of(type(layer)) is not PLAIN:  # The layer keeps its role, and the base has none.
        vars(base).update(transpose_weight=is_transposed(layer))
        vars(base).pop(BEFORE_PATCH, None)
        is_quantized = isinstance(base, nn.QuantizedLinear)
        compat.set_class(base, base._ours if is_quantized else BareLinear)
        moved -= {BEFORE_PATCH, "in_features", "out_features"}
    adapted = nn.LoRALinear(base, rank, alpha, dropout=dropout)
    compat.take_contents(layer, adapted)
    for name in moved:
        vars(layer).pop(name, None)
    vars(layer).update({name: getattr(adapted, name) for name in adapted.SETTINGS})
    compat.exempt_from_decorate(layer, False)
    set_class(layer, nn.LoRALinear)
    parallel.share_adapters(layer)


def become_merged(layer: Layer) -> None:
    """Makes a LoRALinear a float Linear, with the contents of its base and the merged weight."""
    merged, base = layer.merged(), layer.base
    is_quantized = isinstance(base, nn.QuantizedLinear)
    options = vars(base).get(TRAINED_AS) if is_quantized else compat.training_options(base.weight)
    compat.take_contents(layer, base)
    for name in nn.LoRALinear.SETTINGS:
        vars(layer).pop(name, None)
    if BEFORE_PATCH in vars(base):
        vars(layer)[BEFORE_PATCH] = vars(base)[BEFORE_PATCH]
    parameters, buffers = compat.own_parameters(layer), compat.own_buffers(layer)
    others = dict(parameters)  # They follow the weight and the bias, as they did at first.
    for name in [*weight_names(base), "bias"]:
        buffers.pop(name, None)
        others.pop(name, None)
    parameters.clear()
    set_class(layer, nn.Linear if role_of(type(layer)) is PLAIN else BareLinear)
    weight = merged.weight.T.contiguous() if is_transposed(layer) else merged.weight
    layer.weight, layer.bias = compat.as_parameter(weight.detach(), options), merged.bias
    parallel.marked_like(stored_weight(base), layer.weight)
    if (axis := parallel.split_axis(layer)) is not None:
        parallel.mark_as_shard(layer.weight, axis)
    parameters.update(others)
    compat.set_layer_dtype(layer, dtype_name(merged.weight))
