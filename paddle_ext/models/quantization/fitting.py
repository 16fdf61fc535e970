"""Quantizes layers from the statistics of their inputs, in any format."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from paddle.nn import Layer
from tqdm import tqdm

from paddle_ext import nn
from paddle_ext._runtime import compat
from paddle_ext._runtime.arrays import to_tensor
from paddle_ext._runtime.compat import Tensor
from paddle_ext._runtime.dispatch import dtype_name
from paddle_ext.formats.weight_only import WeightOnlyFormat
from paddle_ext.models.layers.report import OutputError, Report
from paddle_ext.models.quantization import gptq
from paddle_ext.models.quantization.calibration import calibrate
from paddle_ext.models.quantization.hessians import Statistics
from paddle_ext.nn.quantized import from_packed, padded_halves, stored_weight


class Fit(NamedTuple):
    layer: nn.QuantizedLinear
    error: OutputError | None
    notes: list[str]


def _encoded(
    target: Tensor, statistics: Statistics, like: nn.QuantizedLinear
) -> nn.QuantizedLinear:
    kind, half = like.quant_config.format, dtype_name(stored_weight(like))
    if isinstance(kind, WeightOnlyFormat):
        arrays = kind.from_levels(gptq.choose_levels(target, statistics.factors, kind, half), half)
        packed = {key: to_tensor(array, target.place) for key, array in arrays.items()}
    else:  # The 2-bit encoders choose a whole column at once, and so take no error feedback.
        (k, n), energies = kind.padded_sizes(*target.shape), statistics.damped_energies()
        importance = to_tensor(np.pad(energies, (0, k - len(energies))), target.place)
        halves = padded_halves(target.astype(half), k, n)
        packed = kind.pack(halves, importance)._asdict()
    layer = from_packed(like.packed_spec(), packed)
    layer.float_dtype = like.float_dtype
    return layer


def fit(
    weight: Tensor, statistics: Statistics, rounded: nn.QuantizedLinear, *, always: bool = False
) -> Fit:
    """`rounded` is `weight` without calibration. Unless `always`, it stays if it is no worse."""
    energies, notes = statistics.energies(), []
    if not energies.any() or 0 in weight.shape:
        cause = "its inputs were all zero" if statistics.samples else "no batch reached it"
        return Fit(rounded, None, [f"not calibrated, as {cause}"])
    if dead := np.count_nonzero(energies == 0):
        notes.append(f"{dead} of its {len(energies)} input features were always zero")
    if statistics.samples < len(energies):
        notes.append(f"only {statistics.samples} samples for {len(energies)} input features")
    with compat.creating_on(weight.place):
        weight = weight.detach().astype("float32")
        target = statistics.target(weight)
        layer = _encoded(target, statistics, rounded)
        error = statistics.output_error(layer.dequantized(), target)
        plain = statistics.output_error(rounded.dequantized(), weight)
    if not error < plain and not always:
        notes.append("not calibrated, as that was no better")
        layer, error = rounded, plain
    return Fit(layer, OutputError(error, plain), notes)


def fit_layers(
    model: Layer,
    layers: Mapping[str, Layer],
    batches: list[Any],
    fit_one: Callable[[str, Statistics], Fit],
    progress: bool,
    see_blocks: Callable[[dict[str, str]], None] = lambda blocks: None,
) -> dict[str, Fit]:
    """Takes the layers through calibration. The model does not change."""
    fits: dict[str, Fit] = {}

    def solve(name: str, statistics: Statistics, note: str | None) -> Tensor:
        bar.update(name not in fits)
        fits[name] = found = fit_one(name, statistics)
        found.notes.extend([note] if note and found.error else [])
        return found.layer.dequantized()

    with tqdm(None, "calibrating", len(layers), disable=not progress, unit=" layers") as bar:
        calibrate(model, layers, batches, solve, see_blocks)
    return fits


def describe(fits: Mapping[str, Fit], report: Report) -> None:
    report.errors = {name: each.error for name, each in fits.items() if each.error}
    report.notes = {name: "; ".join(each.notes) for name, each in fits.items() if each.notes}
