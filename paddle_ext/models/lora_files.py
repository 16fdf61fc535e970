"""Saves and loads what LoRA fine-tuning changes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from paddle.nn import Layer

from paddle_ext._runtime import compat
from paddle_ext._runtime.compat import Tensor
from paddle_ext.checkpoint import PathLike
from paddle_ext.models import files
from paddle_ext.models.kinds import Kind
from paddle_ext.models.state import Assignments
from paddle_ext.models.walk import join, layers_of_kind, named_layers, prepare_to_change

_ADAPTERS = ("lora_a", "lora_b")


def describe_adapters(model: Layer) -> files.Layers:
    return {
        n: {"scaling": layer.scaling} for n, layer in layers_of_kind(model, Kind.ADAPTED).items()
    }


def read_scalings(model: Layer, described: Mapping[str, Any], path: PathLike) -> dict[Layer, float]:
    """The scaling that a file gives each of the model's adapters."""
    scalings = {}
    for name, layer in layers_of_kind(model, Kind.ADAPTED).items():
        scalings[layer] = scaling = described.get(name, {}).get("scaling")
        if not isinstance(scaling, int | float) or not abs(scaling) < 1e38:
            raise ValueError(
                f"{name} in {path} has scaling {scaling!r:.40}; it must be a finite number"
            )
    return scalings


def _adapters(model: Layer) -> dict[str, Tensor]:
    layers = layers_of_kind(model, Kind.ADAPTED)
    return {join(name, key): getattr(layers[name], key) for name in layers for key in _ADAPTERS}


def _statistics(model: Layer) -> dict[str, Tensor]:
    """Batch norm's running statistics, which training changes although they are frozen."""
    return {
        join(name, key): tensor
        for name, layer in named_layers(model)
        for key, tensor in compat.running_statistics(layer).items()
    }


def save_lora(model: Layer, path: PathLike) -> None:
    """Write the adapters, and whatever else training changes, such as a head that is trainable."""
    if not (layers := describe_adapters(model)):
        raise ValueError("model has no adapters; it must have been through add_lora")
    trained = {name: p for name, p in model.named_parameters() if not p.stop_gradient}
    files.save(
        path, _adapters(model) | trained | _statistics(model), files.describe("lora", layers)
    )


def load_lora(model: Layer, path: PathLike) -> None:
    """Load into a model that `add_lora` has given adapters of the same rank.

    The file's other parameters become trainable, as they were when it was saved.
    """
    adapters = _adapters(model)
    file, described = files.open_file(path, "lora")
    others = {name: t for name, t in model.state_dict().items() if name in file.specs}
    assignments = Assignments(file, model, adapters | others)
    files.refuse_extra(file, file.specs.keys() - adapters.keys() - others.keys())
    scalings = read_scalings(model, described, path)
    prepare_to_change(model)
    assignments.apply()
    for layer, scaling in scalings.items():
        layer.scaling = scaling
    for name in others.keys() - adapters.keys() - _statistics(model).keys():
        others[name].stop_gradient = False
