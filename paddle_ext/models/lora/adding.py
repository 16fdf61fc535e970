"""Gives a model's linear layers LoRA adapters."""

from __future__ import annotations

from collections.abc import Container

from paddle.nn import Layer

from paddle_ext._runtime import compat
from paddle_ext._runtime.compat import Tensor
from paddle_ext.models.layers import experts, in_place, originals
from paddle_ext.models.layers.kinds import Kind, kind_of
from paddle_ext.models.layers.patterns import Patterns, named_by
from paddle_ext.models.layers.report import Report, warn
from paddle_ext.models.layers.selection import choose_linear_layers
from paddle_ext.models.layers.walk import adapted_layers, join, named_layers, prepare_to_change
from paddle_ext.models.lora import freezing
from paddle_ext.models.lora.state import statistics
from paddle_ext.nn.lora import checked_dropout, scaling_for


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


def _choose(
    model: Layer,
    include: Patterns,
    exclude: Patterns,
    trained: Container[int],
    wanted: str,
    report: Report,
) -> dict[str, Layer]:
    """The layers that get the `wanted` adapter."""
    adapted = adapted_layers(model)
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
    return chosen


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

    def is_frozen(_: str, stacks: Layer) -> bool:
        return trained.keys().isdisjoint(map(id, stacks.parameters()))

    with experts.separated(model, is_frozen, report):
        chosen = _choose(model, include, exclude, trained, wanted, report)
        prepare_to_change(model)
        for name, layer in chosen.items():
            in_place.become_adapted(layer, rank, alpha, dropout)
            report.replaced[name] = f"LoRA of rank {rank}"
    freezing.freeze_all_but_adapters(model)
    originals.remember(model, [*trained.values(), *statistics(model).values()])
    for parameter in trained.values():
        parameter.trainable = True
    return report
