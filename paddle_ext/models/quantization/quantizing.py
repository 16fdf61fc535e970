"""Turns a model's Linear layers into quantized ones."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from paddle.nn import Layer
from tqdm import tqdm

from paddle_ext import nn
from paddle_ext._runtime import compat
from paddle_ext._runtime.arrays import is_finite
from paddle_ext.formats import QuantConfig
from paddle_ext.models.layers import experts, in_place, originals
from paddle_ext.models.layers.kinds import Kind, kind_of, matrix_of
from paddle_ext.models.layers.patterns import Patterns
from paddle_ext.models.layers.report import Report, warn
from paddle_ext.models.layers.selection import choose_linear_layers
from paddle_ext.models.layers.walk import join, named_layers, prepare_to_change
from paddle_ext.models.quantization.fitting import Fit, describe, fit, fit_layers
from paddle_ext.models.quantization.forwards import listed_batches
from paddle_ext.models.quantization.hessians import Statistics
from paddle_ext.nn.quantized import quantize_weight


def _choose(model: Layer, include: Patterns, exclude: Patterns, report: Report) -> dict[str, Layer]:
    """The float and quantized layers to work on. An adapter is among them by way of its base."""
    layers = named_layers(model)
    owners = Counter(id(p) for _, layer in layers for p in compat.own_parameters(layer).values())
    chosen = {}
    for name, layer in choose_linear_layers("quantize", model, include, exclude, report).items():
        if kind_of(layer) is Kind.QUANTIZED:
            chosen[name] = layer
        elif kind_of(layer) is Kind.ADAPTED:
            continue
        elif reason := in_place.unchangeable_reason(layer, "algo", "group_size", "quant_config"):
            report.skipped[name] = reason
        elif owners[id(layer.weight)] > 1:
            report.skipped[name] = "its weight is tied to another layer's"
        elif originals.is_trained(layer, "weight"):
            report.skipped[name] = "its weight is trained beside the adapters"
        elif not compat.has_values(layer.weight):
            raise ValueError(
                f"{join(name, 'weight')} was made under LazyGuard and has no values; it must be "
                "initialized first. load_quantized fills such a model from a file"
            )
        elif not is_finite(layer.weight):
            raise ValueError(
                f"{join(name, 'weight')}: the weight holds NaN or Inf; it must be finite"
            )
        else:
            chosen[name] = layer
    for name, layer in layers:
        if kind_of(layer) is Kind.ADAPTED:
            report.skipped.pop(name, None)
    return chosen


def _quantize(
    model: Layer,
    chosen: dict[str, Layer],
    config: QuantConfig,
    calibration: Iterable[Any] | None,
    grad_precision: str | None,
    progress: bool,
    report: Report,
) -> None:
    wanted = str(config)

    def rounded(name: str) -> nn.QuantizedLinear:
        return quantize_weight(matrix_of(chosen[name]), config)

    def fitted(name: str, statistics: Statistics) -> Fit:
        return fit(matrix_of(chosen[name]), statistics, rounded(name))

    floats = {name: layer for name, layer in chosen.items() if kind_of(layer) is Kind.LINEAR}
    batches = [] if calibration is None else listed_batches(calibration)
    fits = fit_layers(model, floats, batches, fitted, progress) if batches and floats else {}
    describe(fits, report)
    prepare_to_change(model)
    otherwise: dict[str, str] = {}
    for name, layer in tqdm(chosen.items(), "quantizing", disable=not progress or bool(fits)):
        if kind_of(layer) is Kind.QUANTIZED:
            found = str(layer.packed_spec())
            report.skipped[name] = f"it is already {found}"
            otherwise |= {name: found} if found != wanted else {}
            if found == wanted and grad_precision:
                layer.grad_precision = grad_precision
            continue
        in_place.become_quantized(layer, fits[name].layer if fits else rounded(name))
        layer.grad_precision = grad_precision
        report.replaced[name] = wanted
    if otherwise:
        name, found = next(iter(otherwise.items()))
        warn(
            f"quantize: {len(otherwise)} layers are already quantized in another way, and do not "
            f"become {wanted}; {name or 'the model'} stays {found}. Start from the float model"
        )
    elif not chosen:
        warn(f"quantize replaced nothing: {report}")


def quantize(
    model: Layer,
    algo: str = "weight_only_int8",
    group_size: int = -1,
    *,
    include: Patterns = "*",
    exclude: Patterns = (),
    progress: bool = True,
    grad_precision: str | None = None,
    zero_point: bool = False,
    calibration: Iterable[Any] | None = None,
) -> Report:
    """Turn Linear layers into the quantized layer for `algo`, in place.

    Each float weight is let go before the next layer is touched. `include` and `exclude` are
    shell-style patterns for a layer's name or its last parts, such as "lm_head" or "layers.0.*".
    `grad_precision="fp8"` gives the chosen layers an 8-bit gradient, also those that are already
    quantized to `algo`. `zero_point` gives int8 and int4 a zero point beside each scale.

    With `calibration`, the model runs on those batches, and each layer gets the codes that best
    keep its outputs (docs/accuracy.md). A batch is passed as `model(batch)`, a tuple or list as
    `*batch`, and a dict as `**batch`. No layer changes until all are done.
    """
    config, report = QuantConfig(algo, group_size, zero_point), Report()
    config.format.check_grad_precision(grad_precision)
    with experts.separated(model, experts.stacks_of_models, report):
        chosen = _choose(model, include, exclude, report)
        _quantize(model, chosen, config, calibration, grad_precision, progress, report)
    return report
