"""Format-independent LoRA state: what fine-tuning has changed in a model."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from paddle.nn import Layer

from paddle_ext._runtime import compat
from paddle_ext._runtime.arrays import Array, to_array
from paddle_ext._runtime.compat import Tensor
from paddle_ext.checkpoint import Checkpoint
from paddle_ext.models.io.assignments import Assignments
from paddle_ext.models.io.writing import spec_of
from paddle_ext.models.layers import in_place, originals
from paddle_ext.models.layers.kinds import LINEAR_KINDS, Kind, features_of, kind_of
from paddle_ext.models.layers.walk import (
    join,
    layer_at,
    layers_of_kind,
    named_layers,
    prepare_to_change,
)
from paddle_ext.models.lora import freezing
from paddle_ext.nn.lora import ADAPTER_KEYS


class Adapter(NamedTuple):
    """It adds x @ down @ up * scaling."""

    down: Array
    up: Array
    scaling: float

    @property
    def rank(self) -> int:
        return self.down.shape[1]


@dataclass
class Tuning:
    """The names are those of the model without adapters, so no `base` occurs in them."""

    adapters: dict[str, Adapter] = field(default_factory=dict)
    tensors: dict[str, Array] = field(default_factory=dict)
    """The other parameters that were trained, and batch norm's statistics."""
    frozen: set[str] = field(default_factory=set)
    """Those of `tensors` that were saved without having been trained."""


def without_base(key: str, adapted: Any) -> str:
    """A key of `state_dict`, as it was before the layers named in `adapted` got their adapters."""
    parts = key.split(".")
    kept = (p for i, p in enumerate(parts) if p != "base" or ".".join(parts[:i]) not in adapted)
    return ".".join(kept)


def plain_state(model: Layer) -> dict[str, tuple[str, Tensor]]:
    """All tensors but the adapters, by their names in a `Tuning`, each with its present key."""
    adapted = layers_of_kind(model, Kind.ADAPTED)
    adapters = {id(getattr(layer, key)) for layer in adapted.values() for key in ADAPTER_KEYS}
    state = model.state_dict().items()
    return {without_base(k, adapted): (k, t) for k, t in state if id(t) not in adapters}


def statistics(model: Layer) -> dict[str, Tensor]:
    """Batch norm's running statistics, which training changes although they are frozen."""
    return {
        join(name, key): tensor
        for name, layer in named_layers(model)
        for key, tensor in compat.running_statistics(layer).items()
    }


def tuning_of(model: Layer) -> Tuning:
    """A tied parameter occurs under each of its names."""
    tuning, changed = Tuning(), statistics(model)
    for name, layer in layers_of_kind(model, Kind.ADAPTED).items():
        down, up = to_array(layer.lora_a), to_array(layer.lora_b)
        tuning.adapters[name] = Adapter(down, up, layer.scaling)
    for name, (key, tensor) in plain_state(model).items():
        if key in changed or (isinstance(tensor, compat.Parameter) and not tensor.stop_gradient):
            tuning.tensors[name] = to_array(tensor)
    return tuning


def name_or_path(model: Layer) -> str | None:
    """Where a PaddleFormers model was loaded from."""
    return getattr(getattr(model, "config", None), "name_or_path", None) or None


def read_pair(file: Checkpoint, down: str, up: str, transposed: bool) -> tuple[Array, Array]:
    """Two of a file's tensors as [K, rank] and [rank, N]."""
    shapes = []
    for name in (down, up):
        shape, dtype = spec = file.spec(name)
        if not spec.is_float or len(shape) != 2 or not spec.nbytes:
            raise ValueError(f"{name} in {file.path} is {dtype} {shape}; it must be a float matrix")
        shapes.append(shape[::-1] if transposed else shape)
    if shapes[0][1] != shapes[1][0]:
        raise ValueError(
            f"{up} in {file.path} has rank {shapes[1][0]}; it must be {shapes[0][1]}, as in {down}"
        )
    first, second = file.read(down), file.read(up)
    return (first.T, second.T) if transposed else (first, second)


class _InMemory(Checkpoint):
    def __init__(self, path: Path, arrays: dict[str, Array]) -> None:
        self.path, self.metadata, self._arrays = path, {}, arrays
        self.specs = {name: spec_of(array) for name, array in arrays.items()}

    def read(self, name: str) -> Array:
        return self._arrays[name]


def unadaptable_reason(layer: Layer | None) -> str | None:
    if kind_of(layer) not in LINEAR_KINDS:
        return "the model has no such layer" if layer is None else f"it is a {type(layer).__name__}"
    return None if kind_of(layer) is Kind.ADAPTED else in_place.no_adapter_reason(layer)


def _check_adapter(layer: Layer | None, name: str, adapter: Adapter, path: Path) -> None:
    if reason := unadaptable_reason(layer):
        raise ValueError(
            f"{path} has an adapter for {name}; the model must have such a Linear ({reason})"
        )
    assert layer is not None
    k, n = features_of(layer)
    rank = layer.lora_a.shape[1] if kind_of(layer) is Kind.ADAPTED else adapter.rank
    for key, array, needed in zip(ADAPTER_KEYS, adapter[:2], ([k, rank], [rank, n]), strict=True):
        if (shape := list(array.shape)) != needed:
            raise ValueError(
                f"{join(name, key)} in {path} has shape {shape}; the model needs {needed}"
            )


def install(model: Layer, tuning: Tuning, path: Path) -> None:
    """Checks that all fits, and then puts it into the model, which gains the adapters it lacks."""
    layers: dict[str, Any] = {name: layer_at(model, name) for name in tuning.adapters}
    for name, layer in layers_of_kind(model, Kind.ADAPTED).items():
        if layer not in layers.values():
            raise ValueError(f"{path} lacks the tensor {join(name, 'lora_a')}, which the model has")
    for name, adapter in tuning.adapters.items():
        _check_adapter(layers[name], name, adapter, path)
    state = plain_state(model)
    for name in sorted(tuning.tensors.keys() - state.keys()):
        owner = layer_at(model, name.rpartition(".")[0])
        hint = "; that layer must stay in float" if kind_of(owner) is Kind.QUANTIZED else ""
        raise ValueError(f"{path} has the tensor {name}, which the model lacks{hint}")
    file = _InMemory(path, {state[name][0]: array for name, array in tuning.tensors.items()})
    assignments = Assignments(file, model, dict(state[name] for name in tuning.tensors))
    tensors = [state[name][1] for name in tuning.tensors]
    originals.refuse_unknown(model, set(map(id, tensors)), path)

    prepare_to_change(model)
    originals.remember(model, [*tensors, *statistics(model).values()], is_from_file=True)
    assignments.apply()
    is_new = any(kind_of(layer) is not Kind.ADAPTED for layer in layers.values())
    for name, adapter in tuning.adapters.items():
        layer = layers[name]
        if kind_of(layer) is not Kind.ADAPTED:
            in_place.become_adapted(layer, adapter.rank, None, 0.0)
        in_place.set_values(layer.lora_a, adapter.down)
        in_place.set_values(layer.lora_b, adapter.up)
        layer.scaling = adapter.scaling
    if is_new:
        freezing.freeze_all_but_adapters(model)
    state, fixed = plain_state(model), statistics(model)
    for key, tensor in (state[name] for name in tuning.tensors.keys() - tuning.frozen):
        if key not in fixed and isinstance(tensor, compat.Parameter):
            tensor.stop_gradient = False
