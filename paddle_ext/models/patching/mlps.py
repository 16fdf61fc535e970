"""A user's own MLP class, which `patch`'s mapping takes to `nn.GatedMLP`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from paddle_ext._runtime import compat
from paddle_ext._runtime.arrays import Draws, to_tensor
from paddle_ext._runtime.compat import Tensor
from paddle_ext.models.layers.kinds import LINEAR_KINDS, features_of, kind_of
from paddle_ext.models.patching.blocks import Block
from paddle_ext.models.patching.probing import LEADING_SIZES, largest_difference
from paddle_ext.nn.fused import gating, try_gated_mlp

SHOWN = "paddle_ext.nn.GatedMLP"
_TOLERANCE = 2e-5  # GELU is further than this from its tanh approximation.
_LAYOUTS = (("gate_proj", "up_proj"), ("gate_up_proj", None), ("up_gate_proj", None))


def _names(layer: Layer) -> tuple[str, str | None, str] | None:
    sublayers = compat.own_sublayers(layer)
    for gate, up in _LAYOUTS:
        if all(sublayers.get(name) is not None for name in (gate, up or gate, "down_proj")):
            return gate, up, "down_proj"
    return None


def _forward(
    activation: str, theirs: Callable[..., Any], layer: Layer, *args: Any, **kwargs: Any
) -> Any:
    """Any call but one with a single input means what only that class knows."""
    names, values, out = _names(layer), [*args, *kwargs.values()], None
    if names is not None and len(values) == 1 and isinstance(values[0], compat.TENSOR_TYPES):
        gate, up, down = [None if name is None else getattr(layer, name) for name in names]
        out = try_gated_mlp(values[0], gate, up, down, activation)
    return theirs(layer, *args, **kwargs) if out is None else out


def _with_silu(*args: Any, **kwargs: Any) -> Any:
    return _forward("silu", *args, **kwargs)


def _with_gelu(*args: Any, **kwargs: Any) -> Any:
    return _forward("gelu_tanh", *args, **kwargs)


class _StandIn(Layer):
    """A random linear layer of low rank, whose results are about as large as its inputs."""

    def __init__(self, k: int, n: int, rng: Draws, place: Any) -> None:
        super().__init__()
        sizes = [(k, 8), (8, n)]
        arrays = (rng.normal(0, size[0] ** -0.5, size).astype("float32") for size in sizes)
        self.factors = [to_tensor(array, place) for array in arrays]

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.factors[0] @ self.factors[1]


def _twin_of(layer: Layer) -> Layer:
    """The same tensors in other layers, whose training mode may change."""
    twin = compat.shallow_copy(layer)
    sublayers = compat.own_sublayers(twin)
    sublayers.update({name: _twin_of(each) for name, each in sublayers.items() if each is not None})
    return twin


def _activation_of(layer: Layer, names: tuple[str, str | None, str]) -> str | None:
    """The one with which the layer's forward agrees, in training and out of it.

    The layer is tried on stand-ins for its linear layers, with inputs up to 30 in size, which would
    show a clamp.
    """
    twin, rng = _twin_of(layer), Draws()
    place = compat.place_of(next(iter(layer.state_dict().values())))
    sublayers = compat.own_sublayers(twin)
    for name in filter(None, names):
        sublayers[name] = _StandIn(*features_of(getattr(layer, name)), rng, place)
    stand_ins: list[Any] = [name and sublayers[name] for name in names]
    gate, up, down = stand_ins
    k, spreads = len(gate.factors[0]), np.array([[0.3], [1], [1], [2], [5], [30]])
    x = to_tensor((rng.normal(0, 1, (6, k)) * spreads).astype("float32"), place)
    x, results = x.reshape([*LEADING_SIZES[0], k]), []
    for set_mode in (twin.eval, twin.train):
        set_mode()
        results.append(twin.forward(x.clone()))
    for activation in ("silu", "gelu_tanh"):
        ours = down(gating(gate(x), up and up(x), activation))
        if all(largest_difference(theirs, ours, rows=6) <= _TOLERANCE for theirs in results):
            return activation
    return None


def mapped_block(layer: Layer) -> Block | str:
    """The block that computes what the layer does, or the reason why there is none."""
    name, names = type(layer).__name__, _names(layer)
    if names is None:
        return f"{name} must have down_proj, and gate_proj and up_proj or else gate_up_proj"
    if not all(kind_of(getattr(layer, each)) in LINEAR_KINDS for each in names if each):
        return f"{name} has a projection that is not a linear layer that we know"
    random_state = paddle.get_rng_state()
    try:
        with compat.eager_mode(), paddle.no_grad(), paddle.amp.auto_cast(False):
            activation = _activation_of(layer, names)
    except Exception as error:  # It is the user's code, which may raise anything.
        return f"{name} could not be tried on a small input ({str(error).strip():.100})"
    finally:
        paddle.set_rng_state(random_state)
    if activation is None:
        return f"{name} computes something else than {SHOWN}"
    return Block(type(layer), _with_silu if activation == "silu" else _with_gelu, SHOWN)
