"""Finding the layers of a model."""

from __future__ import annotations

from collections import defaultdict

from paddle.nn import Layer

from paddle_ext._runtime import compat
from paddle_ext._runtime.compat import Tensor
from paddle_ext.models import qlora
from paddle_ext.models.kinds import (
    LINEAR_KINDS,
    Kind,
    Role,
    kind_of,
    looks_like,
    role_of,
    why_unknown,
)
from paddle_ext.models.patterns import LEFT_OUT, Patterns, choose, singles_out
from paddle_ext.models.report import Report


def named_layers(model: Layer) -> list[tuple[str, Layer]]:
    """The model and each layer in it, once."""
    if not isinstance(model, Layer):
        raise TypeError(f"model is a {type(model).__name__}; it must be a paddle.nn.Layer")
    return list(model.named_sublayers(include_self=True))


def layers_of_kind(model: Layer, kind: Kind) -> dict[str, Layer]:
    return {name: layer for name, layer in named_layers(model) if kind_of(layer) is kind}


def distinct_tensors(model: Layer) -> dict[str, Tensor]:
    """The model's state, with a tied tensor under its first name alone."""
    state = model.state_dict()
    first = {id(tensor): name for name, tensor in reversed(state.items())}
    return {name: tensor for name, tensor in state.items() if first[id(tensor)] == name}


def join(prefix: str, name: str) -> str:
    """The model itself has the empty name."""
    return f"{prefix}.{name}" if prefix else name


def layer_at(model: Layer, name: str) -> Layer | None:
    """By any of its names: a model may hold a layer twice."""
    layer = model
    for key in name.split(".") if name else []:
        layer = None if layer is None else compat.own_sublayers(layer).get(key)
    return layer


def _all_names(model: Layer) -> dict[int, list[str]]:
    """By a layer's id. An adapter and its base are one layer to a user, so each has both names."""
    names = defaultdict(list)

    def visit(layer: Layer, name: str, parents: tuple[int, ...]) -> None:
        names[id(layer)].append(name)
        if kind_of(layer) is Kind.ADAPTED:
            names[id(layer)].append(join(name, "base"))
            names[id(layer.base)].append(name)
        for key, child in compat.own_sublayers(layer).items():
            if child is not None and id(child) not in parents:
                visit(child, join(name, key), (*parents, id(child)))

    visit(model, "", (id(model),))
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
    heads = [layer for layer in layers.values() if role_of(type(layer)) is Role.HEAD]
    heads += [head.base for head in heads if kind_of(head) is Kind.ADAPTED]
    for name, layer in layers.items():
        if name not in chosen:
            report.skipped[name] = LEFT_OUT
        elif layer in heads and not singles_out(names[id(layer)], include):
            report.skipped[name] = "it is the model's head, and include does not name it"
        elif qlora.is_quantization_linear(layer):
            report.skipped[name] = "PaddleFormers has quantized it; patch gives it our product"
        elif not kind_of(layer):
            report.skipped[name] = why_unknown(layer, Kind.LINEAR)
    return {name: layer for name, layer in layers.items() if name not in report.skipped}


def prepare_to_change(model: Layer) -> None:
    """Call this before a change, so that no program that `to_static` has traced outlives it."""
    from paddle_ext.models.pretrained import take_over_saving  # It needs the modules that need us.

    take_over_saving()
    compat.forget_traced_programs([*model.parameters(), *model.buffers()])
