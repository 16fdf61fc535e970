"""LoRA adapters for a whole model."""

from __future__ import annotations

import paddle
from paddle.nn import Layer

from paddle_ext import nn
from paddle_ext._dispatch import Tensor
from paddle_ext.checkpoint import PathLike
from paddle_ext.models import files
from paddle_ext.models.walk import (
    Patterns,
    Report,
    named_layers,
    replace,
    why_skipped,
)


def _adapted(model: Layer) -> dict[str, nn.LoRALinear]:
    return {name: layer for name, layer in named_layers(model) if isinstance(layer, nn.LoRALinear)}


def _adapters(model: Layer) -> dict[str, Tensor]:
    layers = _adapted(model)
    return {
        f"{name}.{key}".removeprefix("."): getattr(layers[name], key)
        for name in layers
        for key in ("lora_a", "lora_b")
    }


def add_lora(
    model: Layer,
    rank: int = 8,
    alpha: float | None = None,
    *,
    include: Patterns = "*",
    exclude: Patterns = (),
) -> Report:
    """Wrap float and quantized linear layers in LoRALinear, and freeze all but the adapters."""
    report, new = Report(), {}
    wrapped = {id(layer.base) for layer in _adapted(model).values()}
    for name, layer in named_layers(model):
        if not isinstance(layer, paddle.nn.Linear | nn.QuantizedLinear) or id(layer) in wrapped:
            continue
        if reason := why_skipped(name, layer, include, exclude):
            report.skipped[name] = reason
        else:
            new[layer] = nn.LoRALinear(layer, rank, alpha)
            report.replaced[name] = f"LoRA of rank {rank}"
    replace(model, new)
    adapters = {id(tensor) for tensor in _adapters(model).values()}
    if not adapters:
        raise ValueError(
            f"include is {include!r}; "
            "it must match one of the model's linear layers, and exclude must not"
        )
    for parameter in model.parameters():
        parameter.trainable = id(parameter) in adapters
    return report


def save_lora(model: Layer, path: PathLike) -> None:
    """Write the adapters alone."""
    layers = {name: {"scaling": layer.scaling} for name, layer in _adapted(model).items()}
    if not layers:
        raise ValueError("model has no adapters; it must have been through add_lora")
    files.save(path, "lora", _adapters(model), layers)


def load_lora(model: Layer, path: PathLike) -> None:
    """Load into a model that `add_lora` has given adapters of the same rank."""
    file, described = files.open_file(path, "lora")
    adapters, layers = _adapters(model), _adapted(model)
    for name, tensor in adapters.items():
        files.check_tensor(file, name, files.spec_of(tensor))
    files.refuse_extra(file, file.specs.keys() - adapters.keys())
    for name in layers:
        scaling = described.get(name, {}).get("scaling")
        if not isinstance(scaling, int | float) or not abs(scaling) < 1e38:
            raise ValueError(
                f"{name} in {path} has scaling {scaling!r:.40}; it must be a finite number"
            )
    for name, tensor in adapters.items():
        files.assign(tensor, file.read(name))
    for name, layer in layers.items():
        layer.scaling = described[name]["scaling"]


def merge_lora(model: Layer) -> Report:
    """Replace each LoRALinear by a float Linear with the update folded in."""
    report = Report()
    for name, layer in _adapted(model).items():
        if not name:
            report.skipped[name] = "it has no parent to hold its replacement; call its merged()"
            continue
        replace(model, {layer: layer.merged()})
        report.replaced[name] = "paddle_ext.nn.Linear"
    return report
