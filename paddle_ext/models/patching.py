"""`patch` changes the class of a layer and nothing else, so all that refers to it stays valid."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import paddle
from paddle.nn import Layer

from paddle_ext import nn
from paddle_ext.models.walk import Report, has_forward_of, named_layers

_OURS = (nn.LayerNorm, nn.RMSNorm, nn.Linear)
_BUILTINS = {paddle.nn.LayerNorm: nn.LayerNorm, paddle.nn.Linear: nn.Linear}
_EPSILON_NAMES = ("_epsilon", "epsilon", "eps", "variance_epsilon", "_eps")


@functools.cache
def _patched_class(original: type, ours: type) -> type:
    """A class of the user's keeps its other methods, and `isinstance` still knows it."""
    return ours if issubclass(ours, original) else type(original.__name__, (ours, original), {})


def _state_to_add(layer: Layer, ours: type) -> dict[str, Any]:
    """What our forward reads and the layer lacks. Raises, with the reason, if it cannot be ours."""
    weight = getattr(layer, "weight", None)
    if weight is None and not isinstance(layer, paddle.nn.LayerNorm):
        raise ValueError("it has no `weight`")
    state: dict[str, Any] = {} if ours is nn.RMSNorm else {"bias": None}
    if ours is not nn.Linear:
        epsilon = next((getattr(layer, n) for n in _EPSILON_NAMES if hasattr(layer, n)), None)
        if epsilon is None:
            raise ValueError(f"it has none of {', '.join(_EPSILON_NAMES)}")
        if not 0 <= epsilon <= 1e-3:
            raise ValueError(f"its epsilon is {epsilon}, and the op takes 0 to 0.001")
        state |= {"_epsilon": epsilon, "_normalized_shape": list(getattr(weight, "shape", []))}
    return {name: value for name, value in state.items() if not hasattr(layer, name)}


def patch(model: Layer, mapping: Mapping[type, type] | None = None) -> Report:
    """Put our LayerNorm and Linear into `model`, in place.

    Parameters, tied weights, hooks and `state_dict` keys stay as they are. A class with its own
    `forward` is left alone unless `mapping` names it, as in `{LlamaRMSNorm: nn.RMSNorm}`.
    """
    mapping = mapping or {}
    for theirs, target in mapping.items():
        if target not in _OURS:
            raise ValueError(
                f"mapping takes {theirs!r} to {target!r}; "
                "it must be paddle_ext.nn's LayerNorm, RMSNorm or Linear"
            )
    report = Report()
    for name, layer in named_layers(model):
        original: type = type(layer)
        builtin = next((c for c in _BUILTINS if isinstance(layer, c)), None)
        ours = mapping.get(original) or _BUILTINS.get(builtin)
        if ours is None or isinstance(layer, _OURS):
            continue
        if not has_forward_of(layer, original if original in mapping else builtin or original):
            report.skipped[name] = f"{original.__name__} has its own forward"
            continue
        try:
            state = _state_to_add(layer, ours)
        except ValueError as reason:
            report.skipped[name] = str(reason)
            continue
        vars(layer).update(state, _before_patch=(original, list(state)))
        layer.__class__ = _patched_class(original, ours)
        report.replaced[name] = f"paddle_ext.nn.{ours.__name__}"
    return report


def unpatch(model: Layer) -> Report:
    """Undo `patch`."""
    report = Report()
    for name, layer in named_layers(model):
        if "_before_patch" in vars(layer):
            layer.__class__, added = vars(layer).pop("_before_patch")
            for attribute in added:
                vars(layer).pop(attribute, None)
            report.replaced[name] = type(layer).__name__
    return report
