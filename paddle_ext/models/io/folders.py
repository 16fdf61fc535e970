"""Folders that hold a JSON file beside their tensors."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paddle_ext.checkpoint import Checkpoint, PathLike, parse_object
from paddle_ext.models.io.atomic import replacing


def read_json(path: Path) -> dict[str, Any]:
    return parse_object(path.read_bytes(), str(path))


def refuse_to_replace(source: Checkpoint, target: PathLike) -> None:
    if os.path.exists(target) and any(p.samefile(target) for p in [source.path, *source.shards]):
        raise ValueError(f"{target} is part of the input; the output must be another file")


@contextlib.contextmanager
def writing(folder: Path, small_files: dict[str, Any]) -> Iterator[None]:
    """Makes the folder. Its `small_files`, bytes or JSON, appear once the block has succeeded."""
    if not folder.parent.is_dir() or (folder.exists() and not folder.is_dir()):
        raise ValueError(f"path is {folder}; it must name a folder, in a folder that exists")
    is_new = not folder.exists()
    folder.mkdir(exist_ok=True)
    try:
        with contextlib.ExitStack() as stack:
            for name, content in small_files.items():
                is_bytes = isinstance(content, bytes)
                data = content if is_bytes else json.dumps(content, indent=2).encode() + b"\n"
                stack.enter_context(replacing(folder / name)).write(data)
            yield
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()
