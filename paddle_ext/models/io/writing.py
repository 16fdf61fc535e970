"""Writes safetensors files. Only what we wrote is ever replaced."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from paddle_ext._runtime.arrays import Array
from paddle_ext.checkpoint import (
    DTYPES,
    Checkpoint,
    PathLike,
    Spec,
    open_safetensors,
)
from paddle_ext.models.io.atomic import replacing

KIND = "paddle_ext.kind"
"""In the metadata of a file whose `format` is another library's: what we wrote it as."""
_CODES = {dtype: code for code, dtype in DTYPES.items()}


class Contents(NamedTuple):
    """A file that is yet to be written. `arrays` may come in any order, and are read once."""

    specs: Mapping[str, Spec]
    arrays: Iterable[tuple[str, Array]]
    metadata: Mapping[str, str]

    @classmethod
    def of(cls, arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> Contents:
        return cls({name: spec_of(a) for name, a in arrays.items()}, arrays.items(), metadata)


def spec_of(array: Array) -> Spec:
    return Spec(list(array.shape), array.dtype.name)


def metadata_at(path: Path) -> dict[str, str]:
    try:
        return (open_safetensors(path).metadata() or {}) if path.is_file() else {}
    except ValueError:
        return {}


def kind_of(metadata: Mapping[str, str]) -> str | None:
    return metadata.get(KIND) or metadata.get("format")


def foreign_file(path: Path, kind: str | None) -> ValueError:
    return ValueError(
        f"{path} exists, and paddle_ext did not write it as {kind!r}, so it is not replaced; "
        "remove it, or choose another path"
    )


def refuse_to_replace(source: Checkpoint, target: PathLike) -> None:
    if Path(target).exists() and any(p.samefile(target) for p in [source.path, *source.shards]):
        raise ValueError(f"{target} is part of the input; the output must be another file")


def check_file(path: Path, kind: str | None) -> None:
    """Refuses a path that holds anything but an empty file, or one of ours of this kind."""
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise ValueError(f"path is {path}; it must name a file in a folder that exists")
    if path.exists() and path.stat().st_size and kind_of(metadata_at(path)) != kind:
        raise foreign_file(path, kind)


def write_contents(file: BinaryIO, contents: Contents) -> None:
    """Holds one array at a time. The writer of the safetensors library needs them all at once."""
    (specs, arrays, metadata), entries, end = contents, dict[str, Any](), 0
    widest_first = sorted(specs, key=lambda name: -np.dtype(specs[name].dtype).itemsize)
    for name in widest_first:  # In this order, every tensor is aligned.
        spec = specs[name]
        if spec.dtype not in _CODES:
            raise ValueError(f"{name} has dtype {spec.dtype}, which safetensors cannot hold")
        offsets = [end, end := end + spec.nbytes]
        entries[name] = {"dtype": _CODES[spec.dtype], "shape": spec.shape, "data_offsets": offsets}
    header = json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)

    file.write(len(header).to_bytes(8, "little") + header)
    for name, array in arrays:
        assert spec_of(array) == specs[name], name
        file.seek(8 + len(header) + entries.pop(name)["data_offsets"][0])
        file.write(array.ravel().view(np.uint8))
    assert not entries, list(entries)


def write_file(path: PathLike, contents: Contents) -> None:
    check_file(path := Path(path), kind_of(contents.metadata))
    with replacing(path) as file:
        write_contents(file, contents)
