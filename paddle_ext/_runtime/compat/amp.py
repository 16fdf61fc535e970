"""The state of Paddle's automatic mixed precision."""

from __future__ import annotations

from typing import NamedTuple

from paddle.amp.auto_cast import amp_state
from paddle.base import core, framework
from paddle.nn import Layer

in_auto_cast = amp_state
"""Falsy outside every `auto_cast` block. Asking for the settings costs twenty times as much."""


class Amp(NamedTuple):
    level: str
    dtype: str
    promotes: bool
    white_list: set[str]
    black_list: set[str]


def amp_settings() -> Amp | None:
    """None when AMP is off."""
    if not in_auto_cast():
        return None
    in_core = hasattr(core, "_get_amp_op_list")
    state = core._get_amp_attrs() if in_core else framework._dygraph_tracer()
    if state is None or state._amp_level == core.AmpLevel.O0:
        return None
    lists = (core if in_core else state)._get_amp_op_list()
    return Amp(state._amp_level.name, state._amp_dtype, state._use_promote, *lists)


def exempt_from_decorate(layer: Layer, exempt: bool = True) -> None:
    """Keeps `amp.decorate` from casting the layer's tensors. Paddle 2.6 has the second spelling."""
    layer._cast_to_low_precision = layer._cast_to_low_precison = not exempt
