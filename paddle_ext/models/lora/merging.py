"""Folds LoRA adapters into their weights, unless rounding would erase the update."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from paddle_ext import nn
from paddle_ext._runtime import compat
from paddle_ext._runtime.arrays import is_finite, to_array
from paddle_ext._runtime.compat import Tensor
from paddle_ext.models.layers import in_place, originals
from paddle_ext.models.layers.kinds import Kind, kind_of
from paddle_ext.models.layers.report import Report, warn
from paddle_ext.models.layers.walk import adapted_layers, prepare_to_change
from paddle_ext.models.lora import freezing
from paddle_ext.models.quantization.fitting import Fit, describe, fit, fit_layers
from paddle_ext.models.quantization.forwards import listed_batches
from paddle_ext.models.quantization.hessians import Statistics
from paddle_ext.nn.quantized import float_dtype, quantize_weight

_LEAST_SHARE = 0.5


def _unmergeable_reason(layer: Layer) -> str | None:
    if in_place.has_own_forward(layer):
        return f"{type(layer).__name__} has its own forward"
    if reason := in_place.unchangeable_reason(layer.base):
        return f"its base cannot be merged: {reason}"
    if any(compat.forward_hooks(layer.base)):
        return "its base has hooks, which would be lost"
    return None


def _dot(first: Tensor, second: Tensor) -> float:
    rows = np.einsum("kn,kn->k", to_array(first), to_array(second))
    return float(rows.sum(dtype="float64"))


def _sums(layer: Layer, merged: Tensor, inner: Callable[[Tensor, Tensor], float] = _dot) -> Any:
    """For the update U and the change C that merging makes: <U, U>, <C, U> and <C, C>."""
    before = layer.folded(share=0).astype("float32")
    update, change = (
        layer.folded("float32") - layer.folded("float32", 0),
        merged.astype("float32") - before,
    )
    return np.array([inner(update, update), inner(change, update), inner(change, change)])


def _check_share(sums: Iterable[Any], how: str, advice: str) -> None:
    update, along, change = sum(sums, np.zeros(3))
    if not update:
        return
    # A change that lands further from the tuned weights than no change would keeps nothing.
    share = along / update if change <= 2 * along else 0.0
    if share < _LEAST_SHARE:
        raise ValueError(
            f"merge_lora: rounding {how} would keep {share:.0%} of the update, and must keep at "
            f"least {_LEAST_SHARE:.0%}; {advice}, or leave the adapters unmerged"
        )


def _rounded(layer: Layer) -> nn.QuantizedLinear:
    has_update = to_array(layer.lora_b).any()
    return quantize_weight(layer.folded(), layer.base.quant_config) if has_update else layer.base


def _requantized(model: Layer, layers: dict[str, Layer], batches: list[Any]) -> dict[str, Fit]:
    if not batches or not layers:
        fits = {name: Fit(_rounded(layer), None, []) for name, layer in layers.items()}
        sums = (_sums(layers[name], each.layer.dequantized()) for name, each in fits.items())
        _check_share(sums, "to the base's format", "give calibration=, merge without requantize")
        return fits
    in_outputs = {}

    def fitted(name: str, statistics: Statistics) -> Fit:
        layer = layers[name]
        found = fit(layer.folded("float32"), statistics, _rounded(layer), always=True)
        if found.error:
            in_outputs[name] = _sums(layer, found.layer.dequantized(), statistics.inner)
        return found

    fits = fit_layers(model, layers, batches, fitted, False)
    print("SUMS", sum(in_outputs.values()))
    return fits


def merge_lora(
    model: Layer, *, requantize: bool = False, calibration: Iterable[Any] | None = None
) -> Report:
    """Turn each LoRALinear into a float Linear with the update folded in, in place.

    With `requantize`, a layer whose base was quantized gets that format again. `calibration` is as
    in `quantize`, and aims at the tuned model's outputs. If rounding would keep less than half of
    the update, this raises and changes nothing. Once no adapter is left, what `add_lora` froze is
    trainable again.
    """
    if calibration is not None and not requantize:
        raise ValueError("requantize is False; it must be True for calibration")
    batches = [] if calibration is None else listed_batches(calibration)
    adapted, report = adapted_layers(model), Report()
    report.skipped = {n: why for n, layer in adapted.items() if (why := _unmergeable_reason(layer))}
    layers = {name: layer for name, layer in adapted.items() if name not in report.skipped}
    for name, layer in layers.items():
        if not is_finite(layer.lora_a) or not is_finite(layer.lora_b):
            raise ValueError(f"the adapter of {name} holds NaN or Inf; it must be finite")
    packed = {n: m for n, m in layers.items() if requantize and kind_of(m.base) is Kind.QUANTIZED}
    halves = [m for n, m in layers.items() if n not in packed and "16" in float_dtype(m.base)]
    with paddle.no_grad():
        sums = (_sums(layer, layer.folded()) for layer in halves)
        _check_share(sums, "to the model's 16-bit dtype", "cast the model to float32 first")
        describe(fits := _requantized(model, packed, batches), report)

    prepare_to_change(model)
    if not report.skipped:
        freezing.thaw(model)
        originals.forget(model)
    for name, layer in layers.items():
        base = layer.base
        in_place.become_merged(layer)
        report.replaced[name] = "paddle_ext.nn.Linear"
        if name in fits:
            fits[name].layer.float_dtype = base.float_dtype
            in_place.become_quantized(layer, fits.pop(name).layer)
            layer.grad_precision, report.replaced[name] = base.grad_precision, base.algo
    if report.skipped or not adapted:
        warn(f"merge_lora: {report}" if adapted else "merge_lora: the model has no adapters")
    return report
