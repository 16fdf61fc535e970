"""Writes safetensors files, and folders around them. Only what we wrote is ever replaced."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from paddle_ext._runtime.arrays import Array
from paddle_ext.checkpoint import (
    DTYPES,
    Checkpoint,
    PathLike,
    Spec,
    open_safetensors,
    parse_object,
)
from paddle_ext.models.io.atomic import replacing

KIND = "paddle_ext.kind"
"""In the metadata of a file whose `format` is another library's: what we wrote it as."""
_COMPANIONS = "paddle_ext.companions"  # The names of the small files that we wrote beside it.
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


def _metadata_at(path: Path) -> dict[str, str]:
    try:
        return (open_safetensors(path).metadata() or {}) if path.is_file() else {}
    except ValueError:
        return {}


def _kind(metadata: Mapping[str, str]) -> str | None:
    return metadata.get(KIND) or metadata.get("format")


def _foreign(path: Path, kind: str | None) -> ValueError:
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
    if path.exists() and path.stat().st_size and _kind(_metadata_at(path)) != kind:
        raise _foreign(path, kind)


def write_file(path: PathLike, contents: Contents) -> None:
    """Holds one array at a time. The writer of the safetensors library needs them all at once."""
    (specs, arrays, metadata), entries, end = contents, dict[str, Any](), 0
    check_file(path := Path(path), _kind(metadata))
    widest_first = sorted(specs, key=lambda name: -np.dtype(specs[name].dtype).itemsize)
    for name in widest_first:  # In this order, every tensor is aligned.
        spec = specs[name]
        if spec.dtype not in _CODES:
            raise ValueError(f"{name} has dtype {spec.dtype}, which safetensors cannot hold")
        offsets = [end, end := end + spec.nbytes]
        entries[name] = {"dtype": _CODES[spec.dtype], "shape": spec.shape, "data_offsets": offsets}
    header = json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)

    with replacing(path) as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name, array in arrays:
            assert spec_of(array) == specs[name], name
            file.seek(8 + len(header) + entries.pop(name)["data_offsets"][0])
            file.write(array.ravel().view(np.uint8))
        assert not entries, list(entries)


def foreign_weights(folder: Path, kind: str) -> list[Path]:
    return [each for each in folder.glob("*.safetensors") if _kind(_metadata_at(each)) != kind]


class Folder:
    """A folder for one file of `weights` and its `companions`, which are bytes or JSON.

    Making one checks that it can be written, which saves a caller from working in vain. The weights
    of an earlier save are replaced under any name. So are their companions, and with `is_whole`
    those that are not written again are removed.
    """

    def __init__(
        self, path: Path, weights: str, kind: str, companions: Mapping[str, Any], is_whole: bool
    ) -> None:
        if not path.parent.is_dir() or (path.exists() and not path.is_dir()):
            raise ValueError(f"path is {path}; it must name a folder, in a folder that exists")
        self.weights = path / weights
        self.companions = {
            name: data if isinstance(data, bytes) else json.dumps(data, indent=2).encode() + b"\n"
            for name, data in companions.items()
        }
        found = {each: _metadata_at(each) for each in path.glob("*.safetensors")}
        earlier = {each: metadata for each, metadata in found.items() if _kind(metadata) == kind}
        ours: set[str] = set()
        for each, metadata in earlier.items():
            listed = metadata.get(_COMPANIONS, json.dumps(dict.fromkeys(companions)))
            ours |= parse_object(listed.encode(), f"{_COMPANIONS} in {each}").keys()
        ours &= {each.name for each in path.glob("*")}
        if self.weights.exists():
            check_file(self.weights, kind)
        for name, data in list(self.companions.items()):
            if name not in ours and (file := path / name).exists():
                if (
                    not file.is_file()
                    or file.stat().st_size != len(data)
                    or file.read_bytes() != data
                ):
                    raise _foreign(file, kind)
                del self.companions[name]
        left = ours - companions.keys()
        self._stale = [*(earlier.keys() - {self.weights}), *(path / n for n in left if is_whole)]
        self._listed = sorted(self.companions.keys() | (set() if is_whole else left))

    def write(self, contents: Contents) -> None:
        """Nothing appears until the weights are complete."""
        folder, listed = self.weights.parent, {_COMPANIONS: json.dumps(dict.fromkeys(self._listed))}
        is_new = not folder.exists()
        folder.mkdir(exist_ok=True)
        try:
            with contextlib.ExitStack() as stack:
                for name, data in self.companions.items():
                    stack.enter_context(replacing(folder / name)).write(data)
                write_file(
                    self.weights, contents._replace(metadata={**contents.metadata, **listed})
                )
            for path in self._stale:
                path.unlink()
        finally:
            if is_new and not any(folder.iterdir()):
                folder.rmdir()
