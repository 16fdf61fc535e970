"""Whether calling a linear layer is just its product, so that a larger op may do it instead."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle

from paddle_ext._runtime import compat
from paddle_ext.nn.dense import BareLinear, Linear
from paddle_ext.nn.quantized import QuantizedLinear

PLAIN_FORWARDS: list[Callable[..., Any]] = [
    paddle.nn.Linear.forward,
    Linear.forward,
    BareLinear.forward,
    QuantizedLinear.forward,
]
"""The modules that define further such classes add theirs."""

OPTIONAL_HOOKS: list[Callable[..., Any]] = []
"""Hooks of ours that change no value and no gradient."""


def is_transposed(layer: paddle.nn.Layer) -> bool:
    """Whether a float layer's weight is [N, K]."""
    return isinstance(layer, BareLinear) and layer.transpose_weight


def is_called_plainly(layer: paddle.nn.Layer) -> bool:
    """Whether a call runs the class's `forward`, and nothing else."""
    before, after = compat.forward_hooks(layer)
    if before or (after and any(hook not in OPTIONAL_HOOKS for hook in after.values())):
        return False
    return not compat.overrides_forward(layer)


def is_plain(layer: paddle.nn.Layer) -> bool:
    """For an adapted layer, this says nothing of its base."""
    if type(layer).forward not in PLAIN_FORWARDS or not is_called_plainly(layer):
        return False
    is_float = isinstance(layer, paddle.nn.Linear | BareLinear)
    if not is_float or "weight" not in compat.own_parameters(layer):
        return True
    shape, bias = layer.weight.shape, layer.bias  # Paddle's Linear broadcasts other shapes.
    if len(shape) != 2:
        return False
    return bias is None or list(bias.shape) == [shape[0 if is_transposed(layer) else 1]]
