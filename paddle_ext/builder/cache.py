"""One folder for each Target, made under a lock and renamed into place when it is whole."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from paddle_ext.builder.compile import checksum, compile_and_link
from paddle_ext.builder.recipe import MODULE_LIBRARY, OPS_LIBRARY, Recipe
from paddle_ext.builder.target import Target, requested_archs
from paddle_ext.errors import SetupError

_MANIFEST = "manifest.json"
INSTALLED_PACKAGE = "paddle_ext_ops"
"""What `setup_ops.py install` installs. It holds builds just as the cache does."""


@dataclass(frozen=True)
class Build:
    folder: Path
    cuda_major: int | None

    @property
    def ops_library(self) -> Path:
        return self.folder / OPS_LIBRARY

    @property
    def module_library(self) -> Path:
        return self.folder / MODULE_LIBRARY


def _checksums(folder: Path) -> list[str]:
    return [checksum(folder / name) for name in (OPS_LIBRARY, MODULE_LIBRARY)]


def _open(folder: Path) -> Build | None:
    """None if the build is missing or damaged."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_text())
        whole = manifest["checksums"] == _checksums(folder)
        return Build(folder, manifest["cuda_major"]) if whole else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def cache_root() -> Path:
    if setting := os.environ.get("PADDLE_EXT_CACHE"):
        return Path(setting).expanduser().absolute()
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "paddle_ext").expanduser()
    except RuntimeError:  # A container's user may have no home at all.
        return Path(os.devnull, "paddle_ext")


def _is_writable(root: Path) -> bool:
    try:
        root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError:
        return False
    return True


def _writable_root(root: Path) -> Path:
    """Falls back from a read-only home to a private folder among the temporary files."""
    if _is_writable(root):
        return root
    if not os.environ.get("PADDLE_EXT_CACHE"):
        private = Path(tempfile.gettempdir(), f"paddle_ext-{os.getuid()}")
        private.mkdir(mode=0o700, exist_ok=True)
        status = private.lstat()
        if status.st_uid == os.getuid() and not status.st_mode & 0o022:
            return private
    raise SetupError(f"{root} cannot be written: name a folder that can in PADDLE_EXT_CACHE")


def _name(target: Target) -> str:
    """Targets that differ only in their architectures differ only in the end of their names."""
    key = hashlib.sha256(repr(replace(target, archs=())).encode()).hexdigest()[:16]
    archs = "".join(f"-sm{arch}" for arch in target.archs)
    return f"paddle-{target.paddle.partition('+')[0]}-{key}{archs}"


def _open_wider(root: Path, target: Target) -> Build | None:
    """A build for other architectures that runs on all of the target's, as one made ahead is."""
    for folder in sorted(root.glob(f"{_name(replace(target, archs=()))}-sm*")):
        other = replace(target, archs=tuple(map(int, re.findall(r"-sm(\d+)", folder.name))))
        serves = folder.name == _name(other) and all(map(other.runs_on, target.archs))
        if serves and (build := _open(folder)):
            return build
    return None


def _build(target: Target, folder: Path) -> Build:
    recipe = Recipe(target)
    devices = ", ".join(["the CPU", *(f"sm_{arch}" for arch in target.archs)])
    print(f"paddle_ext: building for {devices}, once, into {folder}", file=sys.stderr)
    if target.paddle_cuda and not target.archs:
        print("paddle_ext: no GPU is visible; PADDLE_EXT_ARCHS builds for one", file=sys.stderr)
    for leftover in folder.parent.glob(f"{folder.name}.partial-*"):
        shutil.rmtree(leftover, ignore_errors=True)
    # A fresh name, since the compilers of a build that was killed may still be writing.
    partial = folder.with_name(f"{folder.name}.partial-{os.urandom(4).hex()}")
    partial.mkdir()
    compile_and_link(recipe, folder.parent / "objects", partial)
    build = Build(folder, recipe.cuda.major if recipe.cuda else None)
    manifest = {"checksums": _checksums(partial), "cuda_major": build.cuda_major}
    (partial / _MANIFEST).write_text(json.dumps(manifest))
    shutil.rmtree(folder, ignore_errors=True)
    folder.unlink(missing_ok=True)
    partial.rename(folder)
    return build


def _installed_roots() -> list[Path]:
    spec = importlib.util.find_spec(INSTALLED_PACKAGE)
    return [Path(folder) for folder in spec.submodule_search_locations or []] if spec else []


def ensure_built(target: Target | None = None) -> Build:
    """The library for `target`, or for this process: an installed, a cached or else a new one."""
    target = target or Target.here()
    name = _name(target)
    for root in [*_installed_roots(), cache_root()]:
        if build := _open(root / name):
            return build
        if not requested_archs() and (build := _open_wider(root, target)):
            return build
    root = _writable_root(cache_root())
    with FileLock(root / f"{name}.lock"):
        return _open(root / name) or _build(target, root / name)
