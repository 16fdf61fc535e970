"""Turns a model's Linear layers into quantized ones."""

from __future__ import annotations

from collections import Counter

import paddle
from paddle.nn import Layer
from tqdm import tqdm

from paddle_ext.models.algos import layer_for
from paddle_ext.models.walk import (
    Patterns,
    Report,
    layer_at,
    named_layers,
    replace,
    why_skipped,
)


def _choose(model: Layer, include: Patterns, exclude: Patterns, report: Report) -> list[str]:
    layers = list(named_layers(model))
    owners = Counter(id(p) for _, layer in layers for p in layer._parameters.values())
    chosen = []
    for name, layer in layers:
        if not isinstance(layer, paddle.nn.Linear):
            continue
        if reason := why_skipped(name, layer, include, exclude):
            report.skipped[name] = reason
        elif owners[id(layer.weight)] > 1:
            report.skipped[name] = "its weight is tied to another layer's"
        else:
            chosen.append(name)
    return chosen


def quantize(
    model: Layer,
    algo: str = "weight_only_int8",
    group_size: int = -1,
    *,
    include: Patterns = "*",
    exclude: Patterns = (),
    progress: bool = True,
) -> Report:
    """Turn Linear layers into the quantized layer for `algo`, in place.

    Each float weight is let go before the next layer is touched. `include` and `exclude` are
    shell-style patterns for a layer's name or its last parts, such as "lm_head" or "layers.0.*".
    """
    kind, report = layer_for(algo, group_size), Report()
    for name in tqdm(_choose(model, include, exclude, report), "quantizing", disable=not progress):
        linear = layer_at(model, name)
        try:
            replace(model, {linear: kind.from_linear(linear, algo, group_size)})
        except ValueError as error:
            raise ValueError(f"{name}.weight: {error}") from None
        report.replaced[name] = algo + (f", groups of {group_size}" if group_size > 0 else "")
    return report
