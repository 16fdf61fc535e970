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


def parse_object(text: bytes, where: str) -> dict[str, Any]:
    """A JSON object, in bounded time and memory."""
    if len(text) > _MAX_JSON_BYTES or sum(map(text.count, b"[{,")) > _MAX_JSON_ITEMS:
        raise ValueError(f"{where} is too large; it must be under 32 MiB and two million items")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not JSON ({error})") from None
    if not isinstance(value, dict):
        raise ValueError(f"{where} is a {type(value).__name__}; it must be a JSON object")
    return value


def _read_json(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return parse_object(file.read(_MAX_JSON_BYTES + 1), str(path))


def _are_sizes(values: Any) -> bool:
    return (
        isinstance(values, list)
        and len(values) <= 32
        and all(type(v) is int and 0 <= v < 1 << 48 for v in values)
    )


def _what_is_wrong(start: bytes) -> str:
    """With a file that is shorter than its first eight bytes say. A header starts with a brace."""
    if start[8:] in (b"{", b""):
        return "is cut off in its header, or is not a safetensors file"
    if start.startswith((b"\x80", b"PK")):
        return f"is not a safetensors file: it is a pickle, as .pdparams and .bin are. {_CONVERT}"
    return "is not a safetensors file"


def _read_header(path: Path) -> dict[str, Spec]:
    """The library checks a header too, but at any cost in memory, and it names no tensor."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        room = path.stat().st_size - 8 - length
        if room < 0:
            file.seek(0)
            raise ValueError(f"{path} {_what_is_wrong(file.read(9))}")
        header = parse_object(file.read(min(length, _MAX_JSON_BYTES + 1)), f"the header of {path}")
    header.pop("__metadata__", None)
    specs, ends = {}, {}
    for name, entry in header.items():
        match entry:
            case {"dtype": str(dtype), "shape": shape, "data_offsets": [begin, end]} if _are_sizes(
                shape
            ) and _are_sizes([begin, end]):
                if dtype not in DTYPES:
                    raise ValueError(
                        f"{name} in {path} has dtype {dtype}; it must be one of {', '.join(DTYPES)}"
                    )
                specs[name], ends[name] = Spec(shape, DTYPES[dtype]), end
                if specs[name].nbytes != end - begin:
                    raise ValueError(
                        f"{name} in {path} has {end - begin} bytes; "
                        f"{dtype} of shape {shape} needs {specs[name].nbytes}"
                    )
            case _:
                raise ValueError(
                    f"{name} in {path} must have a valid dtype, shape and data_offsets"
                )
    if cut := [(end, name) for name, end in ends.items() if end > room]:
        raise ValueError(f"{path} is cut off in the tensor {min(cut)[1]}")
    return specs


def _read_index(path: Path) -> dict[str, Path]:
    """Each tensor's shard. A shard may be a link, as it is in Hugging Face's cache."""
    shards = _read_json(path).get("weight_map")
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
    if not found and (pickles := sorted(path.glob("*.pdparams"))):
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
            specs = _read_header(shard)
            try:
                file = safe_open(shard, "np", backend="pread")  # Mapped pages would stay resident.
            except (SafetensorError, MemoryError) as error:
                raise ValueError(f"{shard} cannot be read as safetensors ({error})") from None
            metadata = file.metadata() or {}
            self.metadata |= metadata
            for name, spec in specs.items():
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
        return _read_json(path) if path.is_file() else {}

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
