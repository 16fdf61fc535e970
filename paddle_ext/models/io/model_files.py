"""Our model files: how their metadata describes layers, and how a tensor in one is checked."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from paddle.nn import Layer

from paddle_ext._runtime.arrays import to_array
from paddle_ext._runtime.compat import Tensor, has_values
from paddle_ext._runtime.dispatch import dtype_name
from paddle_ext.checkpoint import Checkpoint, Spec, parse_object
from paddle_ext.formats import LayerSpec, QuantConfig
from paddle_ext.models.io.writing import Contents
from paddle_ext.models.layers.kinds import Kind
from paddle_ext.models.layers.walk import layers_of_kind

FORMAT_VERSIONS = ("1", "2", "3")
QUANTIZED = "paddle_ext.quantized"
TRAINED = "trained"
"""The key, in the metadata of a model with adapters, for the names of its trainable parameters."""
_CONFIG_KEYS = [each.name for each in fields(QuantConfig) if each.init]
Layers = dict[str, dict[str, Any]]


def _metadata(kind: str, layers: Layers, version: int = 1) -> dict[str, str]:
    described = json.dumps(layers)
    return {"format": f"paddle_ext.{kind}", "format_version": str(version), "layers": described}


def _described(spec: LayerSpec) -> dict[str, Any]:
    entries = {key: getattr(spec.config, key) for key in _CONFIG_KEYS}
    entries |= {"in_features": spec.in_features, "out_features": spec.out_features}
    entries["permutation"] = spec.permuted
    return {key: value for key, value in entries.items() if value is not False}


def parse_spec(described: Mapping[str, Any]) -> LayerSpec:
    given: dict[str, Any] = {"algo": None, "group_size": None, **described}
    config = QuantConfig(**{key: given[key] for key in _CONFIG_KEYS if key in given})
    sizes: Any = given.get("in_features"), given.get("out_features")
    if not all(type(size) is int and size >= 0 for size in sizes):
        raise ValueError(f"in_features and out_features are {sizes}; they must be sizes")
    return LayerSpec(config, sizes[0], sizes[1], bool(given.get("permutation")))


def describe_layers(specs: Mapping[str, LayerSpec]) -> dict[str, str]:
    """The metadata of a quantized file. Its version is the oldest that can hold the layers."""
    versions = [max(s.config.format.file_version, 2 if s.permuted else 1) for s in specs.values()]
    layers = {name: _described(spec) for name, spec in specs.items()}
    return _metadata("quantized", layers, max(versions, default=1))


def describe_adapters(model: Layer) -> dict[str, str]:
    """The metadata of a LoRA file."""
    adapted = layers_of_kind(model, Kind.ADAPTED)
    return _metadata("lora", {name: {"scaling": layer.scaling} for name, layer in adapted.items()})


def describe_model(model: Layer) -> dict[str, str]:
    """The metadata of a file that holds the model's whole state."""
    quantized = layers_of_kind(model, Kind.QUANTIZED)
    metadata = describe_layers({name: layer.packed_spec() for name, layer in quantized.items()})
    if layers_of_kind(model, Kind.ADAPTED):
        metadata["adapters"] = describe_adapters(model)["layers"]
    return metadata


def checked_scaling(scaling: Any, name: str, path: Any) -> float:
    if not isinstance(scaling, int | float) or not abs(scaling) < 1e38:
        raise ValueError(
            f"{name} in {path} has scaling {scaling!r:.40}; it must be a finite number"
        )
    return scaling


def spec_of(tensor: Tensor) -> Spec:
    return Spec(list(tensor.shape), dtype_name(tensor))


def check_values(name: str, tensor: Tensor) -> None:
    if not has_values(tensor):
        raise ValueError(f"{name} was made under LazyGuard and has no values; it must have some")


def contents_of(tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> Contents:
    for name, tensor in tensors.items():
        check_values(name, tensor)
    arrays = ((name, to_array(tensor)) for name, tensor in tensors.items())
    specs = {name: spec_of(tensor) for name, tensor in tensors.items()}
    return Contents(specs, arrays, metadata)


def layers_in(file: Checkpoint, kind: str) -> Layers:
    path = file.path
    found, version = file.metadata.get("format"), file.metadata.get("format_version")
    if found != f"paddle_ext.{kind}":
        raise ValueError(f"{path} has format {found!r}; it must be 'paddle_ext.{kind}'")
    if version not in FORMAT_VERSIONS:
        raise ValueError(
            f"{path} has format version {version}; "
            f"this paddle_ext reads {FORMAT_VERSIONS[0]} to {FORMAT_VERSIONS[-1]}"
        )
    return described_layers(file, "layers")


def described_layers(file: Checkpoint, key: str) -> Layers:
    layers = parse_object(file.metadata.get(key, "{}").encode(), f"`{key}` in {file.path}")
    for name, options in layers.items():
        if not isinstance(options, dict):
            raise ValueError(
                f"{file.path} describes {name} as {options!r:.40}; it must be a JSON object"
            )
    return layers


def check_tensor(file: Checkpoint, name: str, needed: Spec, exact: bool = False) -> None:
    """Unless `exact`, one float dtype can stand for another."""
    found = file.specs.get(name)
    if found is None:
        raise ValueError(f"{file.path} lacks the tensor {name}, which the model has")
    if found.shape != needed.shape:
        raise ValueError(
            f"{name} in {file.path} has shape {found.shape}; the model needs {needed.shape}"
        )
    if found.dtype != needed.dtype and (exact or not (found.is_float and needed.is_float)):
        raise ValueError(
            f"{name} in {file.path} has dtype {found.dtype}; the model needs {needed.dtype}"
        )


def refuse_extra(file: Checkpoint, names: Iterable[str]) -> None:
    if extra := sorted(names):
        raise ValueError(f"{file.path} has the tensor {extra[0]}, which the model lacks")
