"""Our safetensors files: written whole or not at all, and checked before anything is changed."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from paddle_ext._runtime.arrays import Array, to_array
from paddle_ext._runtime.compat import Tensor, has_values
from paddle_ext._runtime.dispatch import dtype_name
from paddle_ext.checkpoint import DTYPES, Checkpoint, PathLike, Spec, parse_object
from paddle_ext.models.atomic import replacing
from paddle_ext.nn.quantized import EXTRAS

FORMAT_VERSIONS = ("1", "2")
LAYER_SETTINGS = ("algo", "group_size", "in_features", "out_features")
Layers = dict[str, dict[str, Any]]
_CODES = {dtype: code for code, dtype in DTYPES.items()}


def describe(kind: str, layers: Layers, adapters: Layers | None = None) -> dict[str, str]:
    """A file's metadata. Its version is the oldest that can hold the layers."""
    has_extras = any(options.get(key) for options in layers.values() for key in EXTRAS)
    return {
        "format": f"paddle_ext.{kind}",
        "format_version": FORMAT_VERSIONS[has_extras],
        "layers": json.dumps(layers),
    } | ({"adapters": json.dumps(adapters)} if adapters else {})


def write(
    path: PathLike,
    specs: Mapping[str, Spec],
    arrays: Iterable[tuple[str, Array]],
    metadata: dict[str, str],
) -> None:
    """Holds one array at a time. The writer of the safetensors library needs them all at once."""
    path = Path(path)
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise ValueError(f"path is {path}; it must name a file in a folder that exists")
    entries: dict[str, Any] = {}
    end = 0
    widest_first = sorted(specs, key=lambda name: -np.dtype(specs[name].dtype).itemsize)
    for name in widest_first:  # In this order, every tensor is aligned.
        spec = specs[name]
        if spec.dtype not in _CODES:
            raise ValueError(f"{name} has dtype {spec.dtype}, which safetensors cannot hold")
        entries[name] = {
            "dtype": _CODES[spec.dtype],
            "shape": spec.shape,
            "data_offsets": [end, end + spec.nbytes],
        }
        end += spec.nbytes
    header = json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)

    with replacing(path) as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name, array in arrays:
            assert Spec(list(array.shape), array.dtype.name) == specs[name], name
            file.seek(8 + len(header) + entries.pop(name)["data_offsets"][0])
            file.write(array.ravel().view(np.uint8))
        assert not entries, list(entries)


def spec_of(tensor: Tensor) -> Spec:
    return Spec(list(tensor.shape), dtype_name(tensor))


def save(path: PathLike, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    if empty := next((name for name, tensor in tensors.items() if not has_values(tensor)), None):
        raise ValueError(f"{empty} was made under LazyGuard and has no values; it must have some")
    arrays = ((name, to_array(tensor)) for name, tensor in tensors.items())
    specs = {name: spec_of(tensor) for name, tensor in tensors.items()}
    write(path, specs, arrays, metadata)


def open_file(path: PathLike, kind: str) -> tuple[Checkpoint, Layers]:
    """The file, and its description of the layers."""
    file = Checkpoint(path)
    return file, layers_in(file, kind)


def layers_in(file: Checkpoint, kind: str) -> Layers:
    path = file.path
    found, version = file.metadata.get("format"), file.metadata.get("format_version")
    if found != f"paddle_ext.{kind}":
        raise ValueError(f"{path} has format {found!r}; it must be 'paddle_ext.{kind}'")
    if version not in FORMAT_VERSIONS:
        raise ValueError(
            f"{path} has format version {version}; "
            f"this paddle_ext reads {' and '.join(FORMAT_VERSIONS)}"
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
