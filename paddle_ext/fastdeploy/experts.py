"""Reads the experts of one layer from a FastDeploy checkpoint."""

from __future__ import annotations

import re
from pathlib import Path

from paddle_ext._runtime.arrays import to_tensor
from paddle_ext.checkpoint import Checkpoint, PathLike, Spec, parse_object
from paddle_ext.formats import INT2, INT4, INT8, Format, half_for
from paddle_ext.formats.base import CHUNK, Weight
from paddle_ext.formats.experts import LAYERS, Experts, stack

SHUFFLED = "paddle_ext.shuffled"
"""The metadata in which the `quantize` command names the layers whose int2 rows it shuffled."""


def shuffled_prefixes(file: Checkpoint) -> set[str]:
    text = file.metadata.get(SHUFFLED, "{}")
    return set(parse_object(text.encode(), f"`{SHUFFLED}` in {file.path}"))


def _folder_of_rank(path: Path, rank: int, world_size: int) -> Path | None:
    """None unless the checkpoint is split already, into rank0, rank1 and so on."""
    found = {p.name for p in path.glob("rank*") if p.is_dir() and p.name[4:].isdigit()}
    if not found:
        return None
    if found != {f"rank{index}" for index in range(world_size)} or not 0 <= rank < world_size:
        raise ValueError(
            f"load_experts: rank is {rank} and world_size {world_size}, and {path} holds "
            f"{', '.join(sorted(found))}; it must hold one folder for each rank"
        )
    return path / f"rank{rank}"


def _recognize(file: Checkpoint, up_gate: str) -> tuple[Format, int, int]:
    """The format, H and I, by one expert's first layer. Only int2's bytes are unsigned."""
    name = f"{up_gate}.quant_weight"
    shape, dtype = file.spec(name)
    rows, columns = shape if len(shape) == 2 else (-1, -1)
    kind: Format
    if dtype == "int8":
        is_int8 = file.spec(f"{up_gate}.weight_scale").shape == [rows]
        kind, hidden, both = (INT8, columns, rows) if is_int8 else (INT4, columns, 2 * rows)
        needed = "[2 * I, H] for int8 or [I, H] for int4"
    else:
        kind, hidden, both, needed = INT2, 4 * rows, columns, "[H / 4, 2 * I]"
    if hidden % CHUNK or both % (2 * CHUNK):
        raise ValueError(
            f"{name} in {file.path} has shape {shape}; "
            f"it must be {needed}, with H and I multiples of 64"
        )
    return kind, hidden, both // 2


def _read(file: Checkpoint, kind: Format, layer: str, k: int, n: int, half: str) -> Weight:
    tensors = {}
    for tensor, (shape, dtype) in kind.layout(k, n, half).items():
        name = kind.checkpoint_key(layer, tensor)
        if (found := file.spec(name)) != Spec(shape, dtype):
            raise ValueError(
                f"{name} in {file.path} is {found.dtype} {found.shape}; it must be {dtype} {shape}"
            )
        tensors[tensor] = to_tensor(file.read(name), "cpu")
    return kind.weight(tensors)


def load_experts(
    path: PathLike, prefix: str, *, shuffled: bool | None = None, rank: int = 0, world_size: int = 1
) -> Experts:
    """Read `<prefix>.experts.<e>.<up_gate_proj | down_proj>.*` onto the current device.

    The experts may be int2, int4 or int8. A checkpoint does not say whether int2 rows are
    `shuffled`, so the caller must, unless our `quantize` command wrote it; those that FastDeploy's
    fused kernel reads are. int4 and int8 ignore it. With a `world_size`, only that `rank`'s part of
    each expert is kept; or where `path` holds rank0, rank1 and so on, only that folder is read.
    """
    if folder := _folder_of_rank(Path(path), rank, world_size):
        path, rank, world_size = folder, 0, 1
    file, pattern = Checkpoint(path), re.compile(re.escape(prefix) + r"\.experts\.(\d+)\.")
    first = f"{prefix}.experts.0.{LAYERS[0]}"
    kind, hidden, inner = _recognize(file, first)
    if prefix in shuffled_prefixes(file):
        if shuffled is False:
            raise ValueError(f"load_experts: shuffled is False; {file.path} says it must be True")
        shuffled = True if shuffled is None else shuffled
    if not isinstance(shuffled, bool) and (kind is INT2 or shuffled is not None):
        raise TypeError(f"load_experts: shuffled is {shuffled!r}; it must be True or False")
    shuffled = bool(shuffled) and kind is INT2
    half = half_for(file.spec(kind.checkpoint_key(first, kind.scale)).dtype)

    def read(expert: int) -> Experts:
        up_gate, down = (f"{prefix}.experts.{expert}.{layer}" for layer in LAYERS)
        whole = Experts(
            _read(file, kind, up_gate, hidden, 2 * inner, half),
            _read(file, kind, down, inner, hidden, half),
        )
        return whole.split(rank, world_size)

    count = len({match[1] for name in file.specs if (match := pattern.match(name))})
    parts = list(map(read, range(count)))
    return Experts(stack(p.up_gate for p in parts), stack(p.down for p in parts), shuffled)
