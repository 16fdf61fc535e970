"""The layer that serves each quantization algo. The tools know nothing else of a format."""

from __future__ import annotations

from paddle_ext import nn

_CLASSES: list[type[nn.QuantizedLinear]] = [nn.WeightOnlyLinear, nn.WintxLinear]
_LAYERS = {algo: layer for layer in _CLASSES for algo in layer.ALGOS}


def layer_for(algo: str, group_size: int) -> type[nn.QuantizedLinear]:
    """Refuses bad options."""
    if not isinstance(algo, str) or algo not in _LAYERS:
        raise ValueError(f"algo is {algo!r}; it must be {' or '.join(map(repr, _LAYERS))}")
    _LAYERS[algo].layout(0, 0, algo, group_size)
    return _LAYERS[algo]
