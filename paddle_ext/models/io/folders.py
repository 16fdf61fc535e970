"""Writes a folder around a safetensors file. Only what we wrote is ever replaced or removed."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from paddle_ext.checkpoint import parse_object
from paddle_ext.models.io.atomic import replacing
from paddle_ext.models.io.writing import (
    Contents,
    check_file,
    foreign_file,
    kind_of,
    metadata_at,
    write_contents,
)

_COMPANIONS = "paddle_ext.companions"  # The names of the files that we wrote beside the weights.


def foreign_weights(folder: Path, kind: str) -> list[Path]:
    return [each for each in folder.glob("*.safetensors") if kind_of(metadata_at(each)) != kind]


def _found_in(folder: Path, names: set[str]) -> set[str]:
    """For names from a file's metadata, which must not lead out of the folder."""
    paths, subfolders = list(folder.glob("*")), {name.rpartition("/")[0] for name in names}
    inner = [p for p in paths if p.name in subfolders and not p.is_symlink()]
    paths += [path for each in inner for path in each.glob("*")]
    return names & {path.relative_to(folder).as_posix() for path in paths}


def _holds(file: Path, data: bytes | Contents) -> bool:
    is_alike = isinstance(data, bytes) and file.is_file() and file.stat().st_size == len(data)
    return is_alike and file.read_bytes() == data


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


class Folder:
    """A folder for one file of `weights` and its `companions`, which are bytes, `Contents` or JSON.

    A name may have one subfolder in it. Making a `Folder` checks that it can be written, which
    saves a caller from working in vain. The weights of an earlier save are replaced under any name
    in the folder itself, or at one of `other_places`. So are their companions, and with `is_whole`
    those that are not written again are removed. The `optional` companions are all left out if the
    user has put one of them there.
    """

    def __init__(
        self,
        path: Path,
        weights: str,
        kind: str,
        companions: Mapping[str, Any],
        is_whole: bool,
        *,
        other_places: Collection[str] = (),
        optional: Collection[str] = (),
    ) -> None:
        if not path.parent.is_dir() or (path.exists() and not path.is_dir()):
            raise ValueError(f"path is {path}; it must name a folder, in a folder that exists")
        self.path, self.weights = path, path / weights
        places = {*path.glob("*.safetensors"), *(path / name for name in other_places)}
        found = {each: metadata_at(each) for each in places}
        earlier = {each: metadata for each, metadata in found.items() if kind_of(metadata) == kind}
        ours: set[str] = set()
        for each, metadata in earlier.items():
            listed = metadata.get(_COMPANIONS, json.dumps(dict.fromkeys(companions)))
            ours |= parse_object(listed.encode(), f"{_COMPANIONS} in {each}").keys()
        ours = _found_in(path, ours)
        if self.weights.exists():
            check_file(self.weights, kind)
        theirs = {name for name in companions.keys() - ours if (path / name).exists()}
        self.companions: dict[str, bytes | Contents] = {}
        for name, data in companions.items():
            if not isinstance(data, bytes | Contents):
                data = json.dumps(data, indent=2).encode() + b"\n"
            if name in optional and not theirs.isdisjoint(optional):
                continue
            if name not in theirs:
                self.companions[name] = data
            elif not _holds(path / name, data):
                raise foreign_file(path / name, kind)
        left = ours - companions.keys()
        self._stale = [*(earlier.keys() - {self.weights}), *(path / n for n in left if is_whole)]
        self._listed = sorted(self.companions.keys() | (set() if is_whole else left))

    def write(self, contents: Contents) -> None:
        """No file appears until all are complete, and the weights appear first."""
        listed = {_COMPANIONS: json.dumps(dict.fromkeys(self._listed))}
        files = {self.path / name: data for name, data in self.companions.items()}
        files[self.weights] = contents._replace(metadata={**contents.metadata, **listed})
        with contextlib.ExitStack() as stack:
            for folder in sorted({self.path, *(path.parent for path in files)}):
                if not folder.is_dir():
                    folder.mkdir()
                    stack.callback(_remove_if_empty, folder)
            for path, data in files.items():
                file = stack.enter_context(replacing(path))
                file.write(data) if isinstance(data, bytes) else write_contents(file, data)
                file.flush()
        for path in self._stale:
            path.unlink()
            _remove_if_empty(path.parent)
