"""What the tools ask of a model library whose models they work on."""

from __future__ import annotations

from collections.abc import Mapping

from paddle.nn import Layer

from paddle_ext._runtime.arrays import Array
from paddle_ext.models.layers.kinds import Kind, is_transposed, kind_of
from paddle_ext.models.layers.walk import join, layer_at

Parts = dict[str, Array]
"""By the name that each part has in Hugging Face's model, its columns in the fused layer."""


class Integration:
    """A library's subclass overrides what it needs, and passes over models that are not its own."""

    def quantized_by(self, layer: Layer) -> str | None:
        """The library's name, if it has quantized the layer itself."""
        return None

    def routes(self, layer: Layer) -> str | None:
        """What `patch` can give a layer of the library's own, while it keeps its class."""
        return None

    def patch(self, layer: Layer) -> str | None:
        """Routes such a layer to our ops. Returns the reason if it cannot."""
        raise NotImplementedError

    def unpatch(self, layer: Layer) -> bool:
        """Undoes `patch`. Returns False if there was nothing to undo."""
        raise NotImplementedError

    def fused_layers(self, model: Layer) -> Mapping[str, Parts]:
        """The model's layers that are several layers in Hugging Face's model."""
        return {}

    def is_transposed_in_pytorch(self, model: Layer, name: str) -> bool:
        """For a layer of an unknown class: whether PyTorch stores its weight transposed."""
        return False


INTEGRATIONS: list[Integration] = []
"""An integration adds itself here, and its layer classes with `kinds.register`."""


def quantizer_of(layer: Layer) -> Integration | None:
    return next((each for each in INTEGRATIONS if each.quantized_by(layer)), None)


def router_of(layer: Layer) -> Integration | None:
    return next((each for each in INTEGRATIONS if each.routes(layer)), None)


def fused_layers(model: Layer) -> dict[str, Parts]:
    return {n: parts for each in INTEGRATIONS for n, parts in each.fused_layers(model).items()}


def is_transposed_in_pytorch(model: Layer, name: str, array: Array) -> bool:
    """Whether PyTorch holds the model's tensor transposed."""
    owner, _, key = name.rpartition(".")
    layer = layer_at(model, owner)
    if key != "weight" or array.ndim != 2:
        return False
    if kind_of(layer) in (Kind.LINEAR, Kind.ADAPTED):
        return not is_transposed(layer)
    return any(each.is_transposed_in_pytorch(model, owner) for each in INTEGRATIONS)


def as_in_pytorch(
    model: Layer, owner: str, key: str, whole: Array, fused: Mapping[str, Parts]
) -> dict[str, Array]:
    """A layer's tensor in PyTorch's layout, by the name of each layer that has a part of it."""
    parts = {part: whole[..., columns] for part, columns in fused.get(owner, {}).items()}
    is_turned = is_transposed_in_pytorch(model, join(owner, key), whole)
    return {part: a.T if is_turned else a for part, a in (parts or {owner: whole}).items()}
