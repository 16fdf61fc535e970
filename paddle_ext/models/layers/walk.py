"""Finding the layers of a model."""

from __future__ import annotations

from paddle.nn import Layer

from paddle_ext._runtime import compat
from paddle_ext._runtime.compat import Tensor
from paddle_ext.models.layers.kinds import Kind, kind_of

ADAPTERS_ARE_OFF = "the model is inside adapters_off; it must be saved or changed outside of it"
# Attributes of a layer whose experts are separate layers for the while (experts.py): a mark, and by
# name a reference to each stack that it had.
SEPARATED, FORMER_STACKS = "_has_separated_experts", "_former_stacks"


def named_layers(model: Layer) -> list[tuple[str, Layer]]:
    """The model and each layer in it, once."""
    if not isinstance(model, Layer):
        raise TypeError(f"model is a {type(model).__name__}; it must be a paddle.nn.Layer")
    return list(model.named_sublayers(include_self=True))


def layers_of_kind(model: Layer, kind: Kind) -> dict[str, Layer]:
    return {name: layer for name, layer in named_layers(model) if kind_of(layer) is kind}


def adapted_layers(model: Layer) -> dict[str, Layer]:
    """For a tool that saves or changes them."""
    layers = layers_of_kind(model, Kind.ADAPTED)
    if not all(layer.adapter_is_on for layer in layers.values()):
        raise ValueError(ADAPTERS_ARE_OFF)
    return layers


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


def prepare_to_change(model: Layer) -> None:
    """Call this before a change, so that no program that `to_static` has traced outlives it."""
    held = (vars(layer).get(FORMER_STACKS, {}) for _, layer in named_layers(model))
    stacks = [reference() for each in held for reference in each.values()]
    compat.forget_traced_programs([*model.parameters(), *model.buffers(), *stacks])
