"""Calibrates a model whose linear layers have no float weights, by reading each when it is needed.

All of calibration's forwards wait before the same layer, so one float weight at a time is enough.
Where forwards are rewound, they run a block again and again, and that block's weights stay.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

from paddle.nn import Layer

from paddle_ext._runtime import compat
from paddle_ext._runtime.arrays import is_finite
from paddle_ext._runtime.compat import Tensor
from paddle_ext._runtime.replacing import replacing_item
from paddle_ext.formats import QuantConfig
from paddle_ext.models.layers import in_place
from paddle_ext.models.layers.kinds import matrix_of
from paddle_ext.models.layers.report import Report
from paddle_ext.models.layers.walk import layer_at
from paddle_ext.models.quantization.fitting import Fit, describe, fit, fit_layers
from paddle_ext.models.quantization.hessians import Statistics
from paddle_ext.nn.quantized import quantize_weight


def calibrate_unloaded(
    model: Layer,
    configs: Mapping[str, QuantConfig],
    read: Callable[[str], Tensor],
    batches: list[Any],
    progress: bool,
) -> Report:
    """Quantizes the layers that `configs` names. `read` gives one's weight, as it stores it."""
    layers: dict[str, Any] = {name: layer_at(model, name) for name in configs}

    held: dict[str, Tensor] = {}
    blocks: dict[str, str] = {}

    def weight_of(name: str) -> Tensor:
        if name not in held:
            for other in [n for n in held if blocks.get(n, n) != blocks.get(name)]:
                del held[other]
            if not is_finite(weight := read(name)):
                raise ValueError(f"{name}.weight: the weight holds NaN or Inf; it must be finite")
            held[name] = weight
        return held[name]

    def loaded(name: str) -> contextlib.AbstractContextManager[None]:
        """Calibration may have given the layer a weight of its own for the while."""
        if compat.has_values(layers[name].weight):
            return contextlib.nullcontext()
        return replacing_item(compat.own_parameters(layers[name]), "weight", weight_of(name))

    def forward(name: str, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with loaded(name):
            return inner(*args, **kwargs)

    def fitted(name: str, statistics: Statistics) -> Fit:
        with loaded(name):
            weight = matrix_of(layers[name])
        return fit(weight, statistics, quantize_weight(weight, configs[name]))

    with contextlib.ExitStack() as stack:
        for name, layer in layers.items():
            loading = functools.partial(forward, name, layer.forward)
            stack.enter_context(replacing_item(vars(layer), "forward", loading))
        fits = fit_layers(model, layers, batches, fitted, progress, blocks.update)
    for name, layer in layers.items():
        in_place.become_quantized(layer, fits[name].layer)
    describe(fits, report := Report({name: str(config) for name, config in configs.items()}))
    return report
