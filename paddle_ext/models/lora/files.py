"""Saves and loads what LoRA fine-tuning changes, in our format or another library's."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from paddle.nn import Layer

from paddle_ext.checkpoint import Checkpoint, PathLike
from paddle_ext.models.io import model_files
from paddle_ext.models.io.model_files import checked_scaling
from paddle_ext.models.io.writing import write_file
from paddle_ext.models.layers import experts, originals, parallel
from paddle_ext.models.layers.walk import adapted_layers, join, named_layers
from paddle_ext.models.lora import peft
from paddle_ext.models.lora.state import (
    Adapter,
    Tuning,
    install,
    read_pair,
    statistics,
    tuning_of,
    without_base,
)
from paddle_ext.nn.lora import ADAPTER_KEYS

IN_A_FOLDER = "paddle_ext.lora.safetensors"
"""The name of our file in a folder, such as a trainer's checkpoint."""
FOLDER_FORMATS: dict[str, Any] = {"peft": peft}
"""Other libraries' formats. Each is a module with `CONFIG`, `read` and `write`, as `peft` is."""


def _refuse_tensor_parallel(model: Layer, format: str) -> None:
    for name, layer in named_layers(model):
        if parallel.split_axis(layer) is not None:
            raise ValueError(
                f"{name} is split across ranks; the format {format!r} needs the whole model. "
                "In the default format, each rank saves and loads a file of its own"
            )


def save_lora(model: Layer, path: PathLike, *, format: str = "paddle_ext") -> None:
    """Write the adapters, and whatever else training changes, such as a head that is trainable.

    `path` is a file. With the `format` "peft" or "paddleformers", it is a folder for that library.
    """
    if format not in (names := ("paddle_ext", *FOLDER_FORMATS)):
        raise ValueError(f"format is {format!r}; it must be {' or '.join(map(repr, names))}")
    with experts.separated(model, experts.stacks_for_files):
        _save(model, path, format)


def _save(model: Layer, path: PathLike, format: str) -> None:
    if not (layers := adapted_layers(model)):
        raise ValueError("model has no adapters; it must have been through add_lora")
    if format in FOLDER_FORMATS:
        _refuse_tensor_parallel(model, format)
        FOLDER_FORMATS[format].write(model, tuning_of(model), Path(path))
        return
    tensors = {
        join(name, key): getattr(layers[name], key) for name in layers for key in ADAPTER_KEYS
    }
    tensors |= {name: p for name, p in model.named_parameters() if not p.stop_gradient}
    metadata = model_files.describe_adapters(model)
    write_file(path, model_files.contents_of(tensors | statistics(model), metadata))


def _read_ours(path: Path) -> Tuning:
    """Of a whole model with adapters, this reads what was being trained."""
    file, tuning = (
        Checkpoint(path / IN_A_FOLDER if (path / IN_A_FOLDER).exists() else path),
        Tuning(),
    )
    if model_files.TRAINED in file.metadata:
        model_files.layers_in(file, "quantized")  # Checks the version.
        described = model_files.described_layers(file, "adapters")
        rest = set(json.loads(file.metadata[model_files.TRAINED]))
    else:
        described, rest = model_files.layers_in(file, "lora"), set(file.specs)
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
    """Load what `save_lora` or a Trainer wrote, or the folder of a PEFT or PaddleFormers adapter.

    A layer that has no adapter yet gets one, as from `add_lora`. The file's other parameters become
    trainable, as they were when it was saved. What an earlier adapter had trained is undone.
    """
    path = Path(path)
    found = [name for name, other in FOLDER_FORMATS.items() if (path / other.CONFIG).is_file()]
    with experts.separated(model, experts.stacks_for_files):
        adapted_layers(model)  # Refuses a model whose adapters are off.
        if len(found) > 1:
            raise ValueError(
                f"{path} has the configs of {' and '.join(found)}; it must have only one"
            )
        if found:
            _refuse_tensor_parallel(model, found[0])
        with originals.going_back(model):
            tuning = FOLDER_FORMATS[found[0]].read(model, path) if found else _read_ours(path)
            with experts.separated(model, experts.stacks_with_layers_in(tuning.adapters)):
                install(model, tuning, path)
