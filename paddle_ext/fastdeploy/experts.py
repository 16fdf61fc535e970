"""Reads the experts of one layer from a FastDeploy checkpoint."""

from __future__ import annotations

import re

from paddle_ext._runtime.arrays import to_tensor
from paddle_ext.checkpoint import Checkpoint, PathLike, Spec
from paddle_ext.formats import INT2, INT4, INT8, Format, half_for
from paddle_ext.formats.base import CHUNK, Weight
from paddle_ext.formats.experts import LAYERS, Experts, stack


def _key(kind: Format, layer: str, tensor: str) -> str:
    return f"{layer}.{kind.checkpoint_names.get(tensor, tensor)}"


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
    for tensor, (shape, dtype) in kind.layout(k, n, -1, half).items():
        name = _key(kind, layer, tensor)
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
    `shuffled`, so the caller must; those that FastDeploy's fused kernel reads are. int4 and int8
    ignore it. With a `world_size`, only that `rank`'s part of each expert is kept.
    """
    file, pattern = Checkpoint(path), re.compile(re.escape(prefix) + r"\.experts\.(\d+)\.")
    first = f"{prefix}.experts.0.{LAYERS[0]}"
    kind, hidden, inner = _recognize(file, first)
    if not isinstance(shuffled, bool) and (kind is INT2 or shuffled is not None):
        raise TypeError(f"load_experts: shuffled is {shuffled!r}; it must be True or False")
    shuffled = bool(shuffled) and kind is INT2
    half = half_for(file.spec(_key(kind, first, kind.scale)).dtype)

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
