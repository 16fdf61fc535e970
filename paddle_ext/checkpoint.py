"""Reads safetensors checkpoints, sharded or not, one tensor at a time. A file may be hostile."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import numpy.typing as npt
from safetensors import SafetensorError, safe_open

PathLike = str | os.PathLike[str]

DTYPES = {"BOOL": "bool", "BF16": np.dtype(ml_dtypes.bfloat16).name, "C64": "complex64"}
DTYPES |= {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
DTYPES |= {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind in ("int", "uint")
    for bits in (8, 16, 32, 64)
}

# Room for 200,000 tensors. Parsed JSON takes far more memory than its text, so both are limited.
_MAX_JSON_BYTES, _MAX_JSON_ITEMS = 32 << 20, 2 << 20

_PICKLES = (".pdparams", ".bin", ".pt", ".pth", ".pkl")
_CONVERT = (
    "We never unpickle, since that can run code. If you trust the file, load it with its framework "
    "and save its arrays with safetensors.numpy.save_file"
)


class Spec(NamedTuple):
    shape: list[int]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype


def _check_size(text: bytes, where: str) -> None:
    if len(text) > _MAX_JSON_BYTES or sum(map(text.count, b"[{,")) > _MAX_JSON_ITEMS:
        raise ValueError(f"{where} is too large; it must be under 32 MiB and two million items")


def parse_object(text: bytes, where: str) -> dict[str, Any]:
    """A JSON object, in bounded time and memory."""
    _check_size(text, where)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not JSON ({error})") from None
    if not isinstance(value, dict):
        raise ValueError(f"{where} is a {type(value).__name__}; it must be a JSON object")
    return value


def read_json(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return parse_object(file.read(_MAX_JSON_BYTES + 1), str(path))


def open_safetensors(path: Path) -> Any:
    """The library's reader, which would parse a header of any size."""
    if path.suffix in _PICKLES:
        raise ValueError(f"{path} is a pickle, and not a safetensors file. {_CONVERT}")
    with path.open("rb") as file:
        if (length := int.from_bytes(file.read(8), "little")) < path.stat().st_size:
            _check_size(file.read(min(length, _MAX_JSON_BYTES + 1)), f"the header of {path}")
    try:
        return safe_open(path, "np", backend="pread")  # Mapped pages would stay resident.
    except (SafetensorError, MemoryError) as error:
        raise ValueError(f"{path} is cut off, or is not a safetensors file ({error})") from None


def _specs(file: Any, path: Path) -> dict[str, Spec]:
    slices = {name: file.get_slice(name) for name in file.offset_keys()}
    codes = {name: each.get_dtype() for name, each in slices.items()}
    for name in (name for name, code in codes.items() if code not in DTYPES):
        is_nvfp4 = any(each.endswith(("weight_scale_2", "weight_global_scale")) for each in codes)
        is_fp8 = any(code.startswith(("F8_E4", "F8_E5")) for code in codes.values())
        raise ValueError(
            f"{name} in {path} has dtype {codes[name]}, so the checkpoint is in "
            f"{'NVFP4' if is_nvfp4 else 'fp8' if is_fp8 else 'MXFP4 or a format like it'}, which "
            "paddle_ext does not read; floats must have 16 bits or more"
        )
    return {name: Spec(each.get_shape(), DTYPES[codes[name]]) for name, each in slices.items()}


def _read_index(path: Path) -> dict[str, Path]:
    """Each tensor's shard. A shard may be a link, as it is in Hugging Face's cache."""
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict):
        raise ValueError(f"{path} has no weight_map; it must be the index of a sharded checkpoint")
    found: dict[str, Path] = {}
    for name, shard in shards.items():
        if isinstance(shard, str) and shard in found:
            continue
        if not isinstance(shard, str) or "/" in shard or not os.path.isfile(path.parent / shard):
            raise ValueError(
                f"{path} puts {name} in {shard!r}; it must be a file in the same folder"
            )
        found[shard] = path.parent / shard
    return {name: found[shard] for name, shard in shards.items()}


def _entry_file(path: Path) -> Path:
    if path.is_file():
        return path
    if not path.is_dir():
        raise FileNotFoundError(
            f"{path} is not a file or a folder; it must be a safetensors checkpoint"
        )
    found = [*path.glob("*.safetensors.index.json")] or [*path.glob("*.safetensors")]
    if not found and (pickles := sorted(p for p in path.iterdir() if p.suffix in _PICKLES)):
        raise ValueError(f"{path} holds {pickles[0].name} and no safetensors file. {_CONVERT}")
    if len(found) != 1:
        raise ValueError(
            f"{path} holds {sorted(file.name for file in found)}; "
            "it must hold one *.safetensors.index.json or one *.safetensors"
        )
    return _entry_file(found[0])


class Checkpoint:
    """A safetensors file, the index of a sharded checkpoint, or a folder that holds either.

    Opening it checks every header. `specs` describes the tensors, and `read` reads one.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = _entry_file(Path(path))
        is_index = self.path.name.endswith(".json")
        index = _read_index(self.path) if is_index else {}
        self.shards = list(dict.fromkeys(index.values())) if is_index else [self.path]
        self.specs: dict[str, Spec] = {}
        self.metadata: dict[str, str] = {}
        self._files: dict[str, Any] = {}
        for shard in self.shards:
            file = open_safetensors(shard)
            metadata = file.metadata() or {}
            self.metadata |= metadata
            for name, spec in _specs(file, shard).items():
                # Paddle has no uint16, and its tools store bfloat16 under that name.
                if spec.dtype == "uint16" and metadata.get("format") != "pt":
                    spec = spec._replace(dtype=DTYPES["BF16"])
                if index.get(name, shard) == shard:
                    self.specs[name], self._files[name] = spec, file
        if missing := next((name for name in index if name not in self.specs), None):
            raise ValueError(
                f"{index[missing]} lacks the tensor {missing}, which the index puts there"
            )

    def config(self, name: str = "config.json") -> dict[str, Any]:
        """The JSON file beside the checkpoint, or nothing."""
        path = self.path.with_name(name)
        return read_json(path) if path.is_file() else {}

    def spec(self, name: str) -> Spec:
        if name not in self.specs:
            raise ValueError(f"{self.path} lacks the tensor {name}")
        return self.specs[name]

    def read(self, name: str) -> npt.NDArray[Any]:
        size = self.spec(name).nbytes
        if size > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
            raise ValueError(
                f"{name} in {self.path} has {size} bytes; this machine's memory holds {memory}"
            )
        try:
            return self._files[name].get_tensor(name).view(self.specs[name].dtype)
        except (SafetensorError, MemoryError, ValueError) as error:
            raise ValueError(f"{name} in {self.path} cannot be read ({error!r})") from None
