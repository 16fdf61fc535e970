"""Saves and loads what LoRA fine-tuning changes, in our format or another library's."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paddle.nn import Layer

from paddle_ext.checkpoint import PathLike
from paddle_ext.models import files, formers_adapters, peft_adapters, roles
from paddle_ext.models.kinds import Kind
from paddle_ext.models.tuning import (
    ADAPTER_KEYS,
    Adapter,
    Tuning,
    checked_scaling,
    install,
    read_pair,
    statistics,
    tuning_of,
    without_base,
)
from paddle_ext.models.walk import join, layers_of_kind, named_layers

_OTHERS: dict[str, Any] = {"peft": peft_adapters, "paddleformers": formers_adapters}


def describe_adapters(model: Layer) -> files.Layers:
    return {
        n: {"scaling": layer.scaling} for n, layer in layers_of_kind(model, Kind.ADAPTED).items()
    }


def read_scalings(model: Layer, described: Mapping[str, Any], path: PathLike) -> dict[Layer, float]:
    """The scaling that a file gives each of the model's adapters."""
    return {
        layer: checked_scaling(described.get(name, {}).get("scaling"), name, path)
        for name, layer in layers_of_kind(model, Kind.ADAPTED).items()
    }


def _refuse_tensor_parallel(model: Layer, format: str) -> None:
    for name, layer in named_layers(model):
        if roles.split_axis(layer) is not None:
            raise ValueError(
                f"{name} is split across ranks; the format {format!r} needs the whole model. "
                "In the default format, each rank saves and loads a file of its own"
            )


def save_lora(model: Layer, path: PathLike, *, format: str = "paddle_ext") -> None:
    """Write the adapters, and whatever else training changes, such as a head that is trainable.

    `path` is a file. With the `format` "peft" or "paddleformers", it is a folder for that library.
    """
    if format not in ("paddle_ext", *_OTHERS):
        raise ValueError(
            f"format is {format!r}; it must be 'paddle_ext', 'peft' or 'paddleformers'"
        )
    if not (layers := layers_of_kind(model, Kind.ADAPTED)):
        raise ValueError("model has no adapters; it must have been through add_lora")
    if format in _OTHERS:
        _refuse_tensor_parallel(model, format)
        _OTHERS[format].write(model, tuning_of(model), Path(path))
        return
    tensors = {
        join(name, key): getattr(layers[name], key) for name in layers for key in ADAPTER_KEYS
    }
    tensors |= {name: p for name, p in model.named_parameters() if not p.stop_gradient}
    files.save(path, tensors | statistics(model), files.describe("lora", describe_adapters(model)))


def _read_ours(path: Path) -> Tuning:
    file, described = files.open_file(path, "lora")
    tuning, rest = Tuning(), set(file.specs)
    for owner, _, key in (name.rpartition(".") for name in file.specs):
        if key == ADAPTER_KEYS[0]:
            described.setdefault(owner, {})
    for name, options in described.items():
        down, up = (join(name, key) for key in ADAPTER_KEYS)
        scaling = checked_scaling(options.get("scaling"), name, path)
        tuning.adapters[name] = Adapter(*read_pair(file, down, up, False), scaling)
        rest -= {down, up}
    tuning.tensors = {without_base(name, described): file.read(name) for name in sorted(rest)}
    return tuning


def load_lora(model: Layer, path: PathLike) -> None:
    """Load what `save_lora` wrote, or the folder of a PEFT or PaddleFormers adapter.

    A layer that has no adapter yet gets one, as from `add_lora`. The file's other parameters become
    trainable, as they were when it was saved.
    """
    path = Path(path)
    named_layers(model)  # Refuses what is no model.
    found = [name for name, other in _OTHERS.items() if (path / other.CONFIG).is_file()]
    if len(found) > 1:
        raise ValueError(f"{path} has the configs of {' and '.join(found)}; it must have only one")
    if found:
        _refuse_tensor_parallel(model, found[0])
    install(model, _OTHERS[found[0]].read(model, path) if found else _read_ours(path), path)
