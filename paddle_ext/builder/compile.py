"""Runs a recipe. Objects compile in parallel, and are kept under a digest of their inputs."""

from __future__ import annotations

import hashlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from tqdm import tqdm

from paddle_ext.builder.recipe import MODULE_SOURCE, Recipe, Unit, includes, with_includes
from paddle_ext.errors import SetupError


def checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def job_count() -> int:
    setting = os.environ.get("MAX_JOBS", "")
    return int(setting) if setting.isdigit() and int(setting) else len(os.sched_getaffinity(0))


def run(command: list[str], what: str) -> None:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    output = (result.stdout + result.stderr).strip()
    if result.returncode != 0:
        raise SetupError(f"{what} failed:\n{output}")
    if output:
        tqdm.write(output, file=sys.stderr)


def _compile(unit: Unit, paddle_version: str, objects: Path, scratch: Path) -> Path:
    texts = list(with_includes(unit.source).values())
    paddle = paddle_version if includes(unit.source, "paddle/") else None
    inputs = (unit.compiler, unit.flags, texts, paddle)
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    stem = f"{unit.source.parent.name}-{unit.source.stem}-{key}"
    # An object's name ends in its own checksum, so a damaged one is passed over.
    for kept in objects.glob(f"{stem}-*.o"):
        if kept.stem.endswith(checksum(kept)):
            return kept
    fresh = scratch / f"{stem}.o"
    run(unit.command("-o", str(fresh)), f"compiling {unit.source}")
    return fresh.replace(objects / f"{stem}-{checksum(fresh)}.o")


def compile_and_link(recipe: Recipe, objects: Path, folder: Path) -> None:
    """Leaves the two libraries in `folder`."""
    objects.mkdir(exist_ok=True)
    with ThreadPoolExecutor(job_count()) as pool:
        futures = {
            unit.source: pool.submit(_compile, unit, recipe.target.paddle, objects, folder)
            for unit in recipe.units()
        }
        interval = 0.1 if sys.stderr.isatty() else 20
        try:
            finished = as_completed(futures.values())
            for future in tqdm(
                finished, "compiling", len(futures), unit="file", mininterval=interval
            ):
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)

    module_object = futures.pop(MODULE_SOURCE).result()
    run(recipe.link_ops([future.result() for future in futures.values()], folder), "linking")
    run(recipe.link_module(module_object, folder), "linking")
