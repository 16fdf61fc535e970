"""Folds LoRA adapters into their weights, unless rounding would erase the update."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from paddle_ext import nn
from paddle_ext._runtime import compat
from paddle_ext._runtime.arrays import Array, is_finite, to_array
from paddle_ext._runtime.compat import Tensor
from paddle_ext._runtime.dispatch import dtype_name
from paddle_ext.models.layers import experts, in_place, originals
from paddle_ext.models.layers.kinds import Kind, kind_of
from paddle_ext.models.layers.report import Report, warn
from paddle_ext.models.layers.walk import adapted_layers, prepare_to_change
from paddle_ext.models.lora import freezing
from paddle_ext.models.quantization import forwards
from paddle_ext.models.quantization.fitting import Fit, describe, fit, fit_layers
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


def _sums(before: Array, tuned: Array, merged: Array) -> Array:
    """For the update U and the change C that merging makes: <U, U>, <C, U> and <C, C>."""
    update, change = tuned - before, merged - before
    pairs = [(update, update), (change, update), (change, change)]
    return np.array([np.einsum("kn,kn->k", *pair).sum(dtype="float64") for pair in pairs])


def _in_weights(layer: Layer, merged: Tensor) -> Array:
    weights = layer.folded(share=0), layer.folded("float32"), merged
    return _sums(*(to_array(each).astype("float32") for each in weights))


def _outputs(model: Layer, batch: Any, bases: dict[Layer, Layer]) -> Array:
    """The model's float results in one row, while these adapted layers multiply as `bases` do."""
    with forwards.for_inference(model), contextlib.ExitStack() as stack:
        for layer, base in bases.items():
            stack.enter_context(forwards.in_place_of_adapter(layer, base.dequantized))
        results = paddle.utils.flatten(forwards.feed(model, batch))
    is_real = forwards.real_tokens(model, batch)
    floats = [t for t in results if isinstance(t, paddle.Tensor) and "float" in dtype_name(t)]
    rows = (to_array(forwards.without_padding(t.reshape(t.shape or [1]), is_real)) for t in floats)
    return np.hstack([np.zeros(0, "float32"), *(each.ravel() for each in rows)])[None]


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
        sums = (_in_weights(layers[name], each.layer.dequantized()) for name, each in fits.items())
        _check_share(sums, "to the base's format", "give calibration=, merge without requantize")
        return fits

    def fitted(name: str, statistics: Statistics) -> Fit:
        return fit(layers[name].folded("float32"), statistics, _rounded(layers[name]), always=True)

    # Each layer makes up for those before it, so only the model's outputs show what is kept.
    fits = fit_layers(model, layers, batches, fitted, False)
    before = {layer: layer.base for layer in layers.values()}
    after = {layer: fits[name].layer for name, layer in layers.items()}
    sums = (_sums(*(_outputs(model, b, bases) for bases in (before, {}, after))) for b in batches)
    _check_share(sums, "with calibration", "give more batches, merge without requantize")
    return fits


def _merge(model: Layer, requantize: bool, batches: list[Any], report: Report) -> None:
    adapted = adapted_layers(model)
    report.skipped = {n: why for n, layer in adapted.items() if (why := _unmergeable_reason(layer))}
    layers = {name: layer for name, layer in adapted.items() if name not in report.skipped}
    for name, layer in layers.items():
        if not is_finite(layer.lora_a) or not is_finite(layer.lora_b):
            raise ValueError(f"the adapter of {name} holds NaN or Inf; it must be finite")
    packed = {n: m for n, m in layers.items() if requantize and kind_of(m.base) is Kind.QUANTIZED}
    halves = [m for n, m in layers.items() if n not in packed and "16" in float_dtype(m.base)]
    with paddle.no_grad():
        sums = (_in_weights(layer, layer.folded()) for layer in halves)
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
    batches = [] if calibration is None else forwards.listed_batches(calibration)
    with experts.separated(model, experts.stacks_for_files, report := Report()):
        _merge(model, requantize, batches, report)
    return report
