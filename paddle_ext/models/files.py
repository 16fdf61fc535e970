"""Our safetensors files: written whole or not at all, and checked before anything is changed."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import paddle
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from paddle_ext._dispatch import Tensor, dtype_name
from paddle_ext.check.arrays import Array, for_paddle, to_array

FORMAT_VERSION = 1
PathLike = str | os.PathLike[str]


def write(path: PathLike, kind: str, tensors: Mapping[str, Tensor], layers: dict[str, Any]) -> None:
    path = Path(path)
    if not path.parent.is_dir() or path.is_dir():
        raise ValueError(f"path is {path}; it must name a file in a folder that exists")
    metadata = {
        "format": f"paddle_ext.{kind}",
        "format_version": str(FORMAT_VERSION),
        "layers": json.dumps(layers),
    }
    partial = path.with_name(f".{path.name}.partial-{os.urandom(4).hex()}")
    try:
        save_file({name: to_array(tensor) for name, tensor in tensors.items()}, partial, metadata)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _first_cut_tensor(path: Path) -> str | None:
    """The library refuses a short file without saying what is lost."""
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(min(length, size, 1 << 27)))
            ends = sorted(
                (v["data_offsets"][1], k) for k, v in header.items() if k != "__metadata__"
            )
            return next((name for end, name in ends if 8 + length + end > size), None)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return None


def read(path: PathLike, kind: str) -> tuple[dict[str, Array], dict[str, Any]]:
    """The tensors, and the description of the layers."""
    path = Path(path)
    if not path.is_file():
        raise FileNotFoundError(f"path is {path}; it must be a file that exists")
    try:
        with safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != f"paddle_ext.{kind}":
                raise ValueError(
                    f"{path} has format {metadata.get('format')!r}; it must be 'paddle_ext.{kind}'"
                )
            if metadata.get("format_version") != str(FORMAT_VERSION):
                raise ValueError(
                    f"{path} has format version {metadata.get('format_version')}; "
                    f"this paddle_ext reads {FORMAT_VERSION}"
                )
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, json.loads(
                metadata.get("layers", "{}")
            )
    except SafetensorError as error:
        cut = _first_cut_tensor(path)
        problem = (
            f"is cut off in the tensor {cut}" if cut else f"is not a safetensors file ({error})"
        )
        raise ValueError(f"{path} {problem}") from None


def check_shapes(
    path: PathLike, arrays: Mapping[str, Array], needed: Mapping[str, list[int]]
) -> None:
    for name, shape in needed.items():
        if name not in arrays:
            raise ValueError(f"{path} lacks the tensor {name}, which the model has")
        if list(arrays[name].shape) != list(shape):
            raise ValueError(
                f"{name} in {path} has shape {list(arrays[name].shape)}; "
                f"the model needs {list(shape)}"
            )
    if extra := sorted(arrays.keys() - needed.keys()):
        raise ValueError(f"{path} has the tensor {extra[0]}, which the model lacks")


def assign(tensor: Tensor, array: Array) -> None:
    """Converts the array to the tensor's dtype."""
    tensor.set_value(for_paddle(array.astype(dtype_name(tensor))))


def on_place(array: Array, place: Any) -> Tensor:
    return paddle.to_tensor(for_paddle(array), place=place)
