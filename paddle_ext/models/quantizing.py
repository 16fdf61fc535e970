"""Turns a model's Linear layers into quantized ones."""

from __future__ import annotations

from collections import Counter

from paddle.nn import Layer
from tqdm import tqdm

from paddle_ext._runtime import compat
from paddle_ext.formats import format_named
from paddle_ext.models import in_place
from paddle_ext.models.kinds import Kind, kind_of, matrix_of, quantized_class
from paddle_ext.models.patterns import Patterns
from paddle_ext.models.report import Report, describe_format, warn
from paddle_ext.models.walk import choose_linear_layers, join, named_layers, prepare_to_change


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
        elif reason := in_place.why_unchangeable(layer, "algo", "group_size"):
            report.skipped[name] = reason
        elif owners[id(layer.weight)] > 1:
            report.skipped[name] = "its weight is tied to another layer's"
        elif not compat.has_values(layer.weight):
            raise ValueError(
                f"{join(name, 'weight')} was made under LazyGuard and has no values; it must be "
                "initialized first. load_quantized fills such a model from a file"
            )
        else:
            chosen[name] = layer
    for name, layer in layers:
        if kind_of(layer) is Kind.ADAPTED:
            report.skipped.pop(name, None)
    return chosen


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
) -> Report:
    """Turn Linear layers into the quantized layer for `algo`, in place.

    Each float weight is let go before the next layer is touched. `include` and `exclude` are
    shell-style patterns for a layer's name or its last parts, such as "lm_head" or "layers.0.*".
    `grad_precision="fp8"` gives the chosen layers an 8-bit gradient, also those that are already
    quantized to `algo`.
    """
    cls, report = quantized_class(algo, group_size), Report()
    wanted = describe_format(algo, group_size, ["zero_point"] if zero_point else [])
    format_named(algo, zero_point=zero_point).check_grad_precision(grad_precision)
    chosen = _choose(model, include, exclude, report)
    prepare_to_change(model)
    otherwise: dict[str, str] = {}
    for name, layer in tqdm(chosen.items(), "quantizing", disable=not progress):
        if kind_of(layer) is Kind.QUANTIZED:
            found = describe_format(layer.algo, layer.group_size, layer.packed())
            report.skipped[name] = f"it is already {found}"
            otherwise |= {name: found} if found != wanted else {}
            if found == wanted and grad_precision:
                layer.grad_precision = grad_precision
            continue
        try:
            in_place.become_quantized(
                layer,
                cls.from_weight(matrix_of(layer), None, algo, group_size, zero_point=zero_point),
            )
        except ValueError as error:
            raise ValueError(f"{join(name, 'weight')}: {error}") from None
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
    return report
