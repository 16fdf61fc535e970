"""Chooses the linear layers that a tool works on."""

from __future__ import annotations

from collections import defaultdict

from paddle.nn import Layer

from paddle_ext._runtime import compat
from paddle_ext.models.layers.integrations import quantizer_of
from paddle_ext.models.layers.kinds import (
    LINEAR_KINDS,
    Kind,
    kind_of,
    looks_like,
    role_of,
    unknown_reason,
)
from paddle_ext.models.layers.patterns import LEFT_OUT, Patterns, choose, singles_out
from paddle_ext.models.layers.report import Report
from paddle_ext.models.layers.walk import SEPARATED, join, named_layers


def _all_names(model: Layer) -> dict[int, list[str]]:
    """By a layer's id. An adapter and its base are one layer to a user, so each has both names."""
    names, experts = defaultdict(list), {}

    def visit(layer: Layer, name: str, parents: tuple[int, ...]) -> None:
        names[id(layer)].append(name)
        if kind_of(layer) is Kind.ADAPTED:
            names[id(layer)].append(join(name, "base"))
            names[id(layer.base)].append(name)
        for inner in layer.sublayers() if SEPARATED in vars(layer) else ():
            experts[id(inner)] = name
        for key, child in compat.own_sublayers(layer).items():
            if child is not None and id(child) not in parents:
                visit(child, join(name, key), (*parents, id(child)))

    visit(model, "", (id(model),))
    for key, name in experts.items():  # A name for all of a layer's experts.
        names[key].append(name)
    return names


def choose_linear_layers(
    tool: str, model: Layer, include: Patterns, exclude: Patterns, report: Report
) -> dict[str, Layer]:
    """The linear layers that the patterns choose, of every kind. The report gets the others.

    That includes the layers of unknown classes that look like linear ones.
    """
    layers = {
        name: layer
        for name, layer in named_layers(model)
        if (kind_of(layer) or looks_like(layer)) in LINEAR_KINDS
    }
    names = _all_names(model)
    chosen = choose(tool, {n: names[id(layer)] for n, layer in layers.items()}, include, exclude)
    heads = [layer for layer in layers.values() if role_of(type(layer)).is_head]
    heads += [head.base for head in heads if kind_of(head) is Kind.ADAPTED]
    for name, layer in layers.items():
        if name not in chosen:
            report.skipped[name] = LEFT_OUT
        elif layer in heads and not singles_out(names[id(layer)], include):
            report.skipped[name] = "it is the model's head, and include does not name it"
        elif other := quantizer_of(layer):
            library = other.quantized_by(layer)
            report.skipped[name] = f"{library} has quantized it; patch routes it to our GEMM"
        elif not kind_of(layer):
            report.skipped[name] = unknown_reason(layer, Kind.LINEAR)
    return {name: layer for name, layer in layers.items() if name not in report.skipped}
