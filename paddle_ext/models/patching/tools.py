"""`patch` gives layers our kernels. It changes their class and nothing else."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import paddle
from paddle.nn import Layer

from paddle_ext import nn
from paddle_ext._runtime import compat
from paddle_ext.models.layers import experts, in_place
from paddle_ext.models.layers.integrations import router_of
from paddle_ext.models.layers.kinds import (
    PATCH_TARGETS,
    PLAIN,
    Kind,
    known,
    looks_like,
    role_of,
    unknown_reason,
)
from paddle_ext.models.layers.report import Report, warn
from paddle_ext.models.layers.walk import named_layers, prepare_to_change
from paddle_ext.models.patching import blocks, mlps
from paddle_ext.models.patching.probing import difference_reason
from paddle_ext.nn.dense import BareLinear

_EPSILON_NAMES = ("_epsilon", "epsilon", "eps", "variance_epsilon", "_eps")
_PATCHED_KINDS = (Kind.LINEAR, Kind.NORM)


class _Skip(Exception):
    """Holds the reason why a layer cannot be ours."""


def _state_to_add(layer: Layer, ours: type[Layer]) -> dict[str, Any]:
    """What our forward reads and the layer lacks."""
    weight = getattr(layer, "weight", None)
    if weight is None and not isinstance(layer, paddle.nn.LayerNorm):
        raise _Skip("it has no `weight`")
    state: dict[str, Any] = {} if issubclass(ours, nn.RMSNorm) else {"bias": None}
    if ours in (nn.Linear, BareLinear):
        role = role_of(type(layer))
        reason = role.unsupported_reason(layer) or role.slower_reason(layer)
        if reason := in_place.not_a_matrix_reason(layer) or reason:
            raise _Skip(reason)
    else:
        epsilon = next((getattr(layer, n) for n in _EPSILON_NAMES if hasattr(layer, n)), None)
        if epsilon is None:
            raise _Skip(f"it has none of {', '.join(_EPSILON_NAMES)}")
        if not 0 <= epsilon <= 1e-3:
            raise _Skip(f"its epsilon is {epsilon}, and the op takes 0 to 0.001")
        state |= compat.norm_attributes(getattr(weight, "shape", []), epsilon)
    return {name: value for name, value in state.items() if not hasattr(layer, name)}


def _target(layer: Layer, mapping: Mapping[type, type]) -> Any:
    """A class with a role is known better than a mapping can say."""
    entry = known(layer)
    if entry and entry.role is not PLAIN and not in_place.has_own_forward(layer):
        return entry.patched
    return mapping.get(type(layer), entry and entry.patched)


def _patch_layer(layer: Layer, ours: type[Layer], is_mapped: bool) -> None:
    theirs = type(layer)
    if compat.overrides_forward(layer) if is_mapped else in_place.has_own_forward(layer):
        raise _Skip(f"{theirs.__name__} has its own forward")
    state = _state_to_add(layer, ours)
    is_builtin = not in_place.has_own_forward(layer) and known(layer).patched is ours  # type: ignore[union-attr]
    if not is_builtin and (reason := difference_reason(layer, ours, state)):
        warn(f"patch: {reason}, so such layers are left alone")
        raise _Skip(reason)
    vars(layer).update(state, **{in_place.BEFORE_PATCH: (theirs, list(state))})
    in_place.set_class(layer, ours)


def _block_for(layer: Layer, mapping: Mapping[type, type]) -> blocks.Block | str | None:
    """A string says why a mapped layer cannot be one."""
    block = blocks.known_block(layer)
    if block or mapping.get(type(layer)) is not nn.GatedMLP:
        return block
    mapped = mlps.mapped_block(layer)
    if isinstance(mapped, str):
        warn(f"patch: {mapped}, so such layers are left alone")
    return mapped


def patch(model: Layer, mapping: Mapping[type, type] | None = None) -> Report:
    """Put our norms, linear layers and gated MLP into `model`, in place.

    Parameters, tied weights, hooks and `state_dict` keys stay as they are. A class with its own
    `forward` is left alone unless `mapping` names it, as in `{LlamaRMSNorm: nn.RMSNorm}`. Each such
    layer is first tried on a small input, and left alone if it computes something else.
    """
    mapping, layers, report = mapping or {}, named_layers(model), Report()
    for theirs, target in mapping.items():
        if target not in (*PATCH_TARGETS, nn.GatedMLP):
            raise ValueError(
                f"mapping takes {theirs!r} to {target!r}; "
                "it must be paddle_ext.nn's LayerNorm, RMSNorm, ZeroCenteredRMSNorm, Linear "
                "or GatedMLP"
            )
        if not isinstance(theirs, type):
            raise TypeError(f"mapping has the key {theirs!r}; its keys must be layer classes")
        if not any(isinstance(layer, theirs) for _, layer in layers):
            warn(f"patch: mapping names {theirs.__name__}, and the model has no such layer")
    prepare_to_change(model)
    has_ours = False
    for name, layer in layers:
        entry = known(layer)
        if (
            (entry and not entry.patched)
            or blocks.class_before_patch(layer)
            or experts.is_stacked(layer)
        ):
            has_ours = True
        elif block := _block_for(layer, mapping):
            if why := block if isinstance(block, str) else blocks.patch_block(layer, block):
                report.skipped[name] = why
            elif not isinstance(block, str):
                report.replaced[name] = block.shown
        elif type(layer) not in mapping and (other := router_of(layer)):
            if why := other.patch(layer):
                report.skipped[name] = why
            else:
                report.replaced[name] = f"paddle_ext's {other.routes(layer)}"
        elif ours := _target(layer, mapping):
            try:
                _patch_layer(layer, ours, type(layer) in mapping)
                shown = nn.Linear if ours is BareLinear else ours
                report.replaced[name] = f"paddle_ext.nn.{shown.__name__}"
            except _Skip as reason:
                report.skipped[name] = str(reason)
        elif kind := looks_like(layer):
            report.skipped[name] = unknown_reason(layer, kind)
    blocks.rebind_forwards(layer for _, layer in layers)
    if not report.replaced and not has_ours:
        warn(f"patch replaced nothing: {report}")
    return report


def unpatch(model: Layer) -> Report:
    """Undo `patch`. A layer that has since been quantized stays as it is."""
    layers, report = named_layers(model), Report()
    prepare_to_change(model)
    for name, layer in layers:
        entry = known(layer)
        if in_place.BEFORE_PATCH in vars(layer) and entry and entry.kind in _PATCHED_KINDS:
            theirs, added = vars(layer).pop(in_place.BEFORE_PATCH)
            compat.set_class(layer, theirs)
            for attribute in added:
                vars(layer).pop(attribute, None)
            report.replaced[name] = theirs.__name__
        elif any(map(experts.is_grouped_list, layer.children())):
            continue  # Its own forward cannot call those.
        elif theirs := blocks.class_before_patch(layer):
            compat.set_class(layer, theirs)
            report.replaced[name] = theirs.__name__
        elif (other := router_of(layer)) and other.unpatch(layer):
            report.replaced[name] = type(layer).__name__
    return report
