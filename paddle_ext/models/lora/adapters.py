"""LoRA adapters for a whole model."""

from __future__ import annotations

import numpy as np
from paddle.nn import Layer

from paddle_ext._runtime import compat
from paddle_ext._runtime.arrays import to_array
from paddle_ext._runtime.compat import Tensor
from paddle_ext.models.layers import in_place
from paddle_ext.models.layers.kinds import Kind, kind_of
from paddle_ext.models.layers.patterns import Patterns, named_by
from paddle_ext.models.layers.report import Report, warn
from paddle_ext.models.layers.selection import choose_linear_layers
from paddle_ext.models.layers.walk import (
    join,
    layers_of_kind,
    named_layers,
    prepare_to_change,
)
from paddle_ext.models.lora import freezing
from paddle_ext.nn.lora import checked_dropout, scaling_for
from paddle_ext.nn.quantized import quantize_weight


def _described(rank: int, scaling: float, dropout: float) -> str:
    return f"rank {rank} and alpha {rank * scaling:g}" + (
        f", with dropout {dropout:g}" if dropout else ""
    )


def _parameters_to_train(model: Layer, patterns: Patterns) -> dict[int, Tensor]:
    """Those that a pattern names, or whose layer or any parent it names. The keys are their ids."""
    found, names = {}, {}
    for name, layer in named_layers(model):
        for key, parameter in compat.own_parameters(layer).items():
            if parameter is None or key in compat.running_statistics(layer):
                continue
            whole = join(name, key)
            found[whole], parts = parameter, whole.split(".")
            names[whole] = [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
            names[whole].append(join(name.removesuffix(".base"), key))
    chosen = named_by("add_lora", "also_train", names, patterns, "parameter")
    return {id(found[name]): found[name] for name in chosen}


def add_lora(
    model: Layer,
    rank: int = 8,
    alpha: float | None = None,
    *,
    include: Patterns = "*",
    exclude: Patterns = (),
    dropout: float = 0.0,
    also_train: Patterns = (),
) -> Report:
    """Turn float and quantized linear layers into LoRALinear, and freeze all but the adapters.

    `also_train` has patterns for parameters, or their layers, that are trained and saved as well.
    A layer whose weight is among them gets no adapter.
    """
    wanted, report = _described(rank, scaling_for(rank, alpha), checked_dropout(dropout)), Report()
    trained = _parameters_to_train(model, also_train)
    adapted = layers_of_kind(model, Kind.ADAPTED)
    bases = {id(layer.base) for layer in adapted.values()}
    chosen: dict[str, Layer] = {}
    otherwise: dict[str, str] = {}
    for name, layer in choose_linear_layers("add_lora", model, include, exclude, report).items():
        if kind_of(layer) is Kind.ADAPTED:
            found = _described(layer.lora_a.shape[1], layer.scaling, layer.lora_dropout)
            report.skipped[name] = f"it already has an adapter of {found}"
            otherwise |= {name: found} if found != wanted else {}
        elif id(layer) in bases:
            continue
        elif id(compat.own_parameters(layer).get("weight")) in trained:
            report.skipped[name] = "also_train names its weight"
        elif reason := in_place.no_adapter_reason(layer):
            report.skipped[name] = reason
        else:
            chosen[name] = layer
    for name in adapted:
        report.skipped.pop(join(name, "base"), None)
    if not chosen and not adapted:
        raise ValueError(
            f"include is {include!r}; it must match one of the model's linear layers, "
            f"and exclude must not. {report}"
        )
    if otherwise:
        name, found = next(iter(otherwise.items()))
        warn(
            f"add_lora: {len(otherwise)} layers already have other adapters, and do not get "
            f"{wanted}; {name or 'the model'} keeps {found}. Call merge_lora first"
        )
    prepare_to_change(model)
    for name, layer in chosen.items():
        in_place.become_adapted(layer, rank, alpha, dropout)
        report.replaced[name] = f"LoRA of rank {rank}"
    freezing.freeze_all_but_adapters(model)
    for parameter in trained.values():
        parameter.trainable = True
    return report


def _unmergeable_reason(layer: Layer) -> str | None:
    if in_place.has_own_forward(layer):
        return f"{type(layer).__name__} has its own forward"
    if reason := in_place.unchangeable_reason(layer.base):
        return f"its base cannot be merged: {reason}"
    if any(compat.forward_hooks(layer.base)):
        return "its base has hooks, which would be lost"
    return None


def _merge_and_requantize(layer: Layer) -> str:
    base = layer.base
    packed = quantize_weight(layer.merged().weight, base.quant_config)
    in_place.become_merged(layer)
    in_place.become_quantized(layer, packed)
    layer.grad_precision = base.grad_precision
    return base.algo


def merge_lora(model: Layer, *, requantize: bool = False) -> Report:
    """Turn each LoRALinear into a float Linear with the update folded in, in place.

    With `requantize`, a layer whose base was quantized is rounded to that format again, before the
    next is merged. Once no adapter is left, what `add_lora` froze is trainable again.
    """
    adapted, report = layers_of_kind(model, Kind.ADAPTED), Report()
    report.skipped = {n: why for n, layer in adapted.items() if (why := _unmergeable_reason(layer))}
    for name, layer in adapted.items() if requantize else ():
        if not all(np.isfinite(to_array(t)).all() for t in (layer.lora_a, layer.lora_b)):
            raise ValueError(f"the adapter of {name} holds NaN or Inf; it must be finite")
    prepare_to_change(model)
    if not report.skipped:
        freezing.thaw(model)
    for name, layer in adapted.items():
        if name in report.skipped:
            continue
        if requantize and kind_of(layer.base) is Kind.QUANTIZED:
            report.replaced[name] = _merge_and_requantize(layer)
        else:
            in_place.become_merged(layer)
            report.replaced[name] = "paddle_ext.nn.Linear"
    if report.skipped or not adapted:
        warn(f"merge_lora: {report}" if adapted else "merge_lora: the model has no adapters")
    return report
