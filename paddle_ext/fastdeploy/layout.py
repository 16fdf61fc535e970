"""Rearrangements of packed 2-bit weights. They run on the host, once, when a model is loaded."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import paddle

from paddle_ext._dispatch import Tensor, check_tensor, dtype_name
from paddle_ext.check.arrays import Array, for_paddle, to_array

GROUP = 64
INT2, INT25 = "weight_only_int2", "weight_only_int2.5"
ROWS_PER_GROUP = {INT2: 16, INT25: 10}
# Decoded row 16a + 2b + c of a group stands for the input feature 8b + 2a + c.
_FEATURE_OF_ROW = np.arange(GROUP).reshape(8, 4, 2).transpose(1, 0, 2).reshape(-1)


class Packed(NamedTuple):
    """`winx_unzip`'s five tensors, in the plain layout. int2.5 has None for the middle three."""

    zipped_weight: Tensor
    local_scale: Tensor | None
    code_scale: Tensor | None
    code_zp: Tensor | None
    super_scale: Tensor


def packed_specs(k: int, n: int, algo: str, half: str) -> dict[str, tuple[list[int], str]]:
    """The shape and dtype of each tensor that a [K, N] matrix has, in the order of a Packed."""
    rows = k // GROUP * ROWS_PER_GROUP[algo]
    if algo == INT25:
        return {"zipped_weight": ([rows, n], "int16"), "super_scale": ([n], half)}
    return {
        "zipped_weight": ([rows, n], "uint8"),
        "local_scale": ([-(-k // 128), n], "uint8"),
        "code_scale": ([n], "float32"),
        "code_zp": ([n], "float32"),
        "super_scale": ([n], half),
    }


def _on_host(tensor: Tensor | None, change: Callable[[Array], Array]) -> Tensor:
    if tensor is None:
        return None
    changed = np.ascontiguousarray(change(to_array(tensor)))
    return paddle.to_tensor(for_paddle(changed), place=tensor.place)


def _regroup(op: str, zipped: Tensor, blocks: Callable[[Array, int, int], Array]) -> Tensor:
    check_tensor(op, "zipped_weight", zipped)
    shape, dtype = list(zipped.shape), dtype_name(zipped)
    if dtype != "uint8" or len(shape) < 2 or shape[-2] % 16 or shape[-1] % 8:
        raise ValueError(
            f"{op}: zipped_weight is {dtype} {shape}; "
            "it must be uint8 [..., K / 4, N], with K a multiple of 64 and N of 8"
        )
    groups, octets = shape[-2] // 16, shape[-1] // 8
    return _on_host(zipped, lambda a: (blocks(a, groups, octets) if a.size else a).reshape(shape))


def interleave(zipped_weight: Tensor) -> Tensor:
    """int2 bytes from the plain layout to the one that `moe_expert_ffn_wint2` reads."""
    return _regroup(
        "interleave",
        zipped_weight,
        lambda a, g, o: a.reshape(-1, g, 16, o, 8).transpose(0, 3, 1, 4, 2),
    )


def deinterleave(zipped_weight: Tensor) -> Tensor:
    """Undoes `interleave`."""
    return _regroup(
        "deinterleave",
        zipped_weight,
        lambda a, g, o: a.reshape(-1, o, g, 8, 16).transpose(0, 2, 4, 1, 3),
    )


def feature_of_row(rows: int) -> Array:
    """For each decoded row of a shuffled weight, the input feature that it multiplies."""
    return (np.arange(0, rows, GROUP)[:, None] + _FEATURE_OF_ROW).reshape(-1)


def _take_rows(op: str, weight: Tensor, order: Callable[[int], Array]) -> Tensor:
    check_tensor(op, "weight", weight)
    if len(weight.shape) < 2 or weight.shape[-2] % GROUP:
        raise ValueError(
            f"{op}: weight has shape {list(weight.shape)}; "
            "it must be [..., K, N], with K a multiple of 64"
        )
    return _on_host(weight, lambda a: a.take(order(a.shape[-2]), -2))


def shuffle_rows(weight: Tensor) -> Tensor:
    """A float weight in the row order that `moe_expert_ffn_wint2` needs it to be encoded in."""
    return _take_rows("shuffle_rows", weight, feature_of_row)


def unshuffle_rows(weight: Tensor) -> Tensor:
    """The true weight, from what `winx_unzip` makes of a shuffled one."""
    return _take_rows("unshuffle_rows", weight, lambda rows: np.argsort(feature_of_row(rows)))


def take_columns(weight: Packed, columns: Array) -> Packed:
    return Packed(*(_on_host(tensor, lambda a: a.take(columns, -1)) for tensor in weight))


def _share(op: str, size: int, rank: int, world_size: int) -> range:
    """One rank's groups. The first ranks get one more, where they do not come out even."""
    groups = size // GROUP
    if size % GROUP or not 0 <= rank < world_size <= groups:
        raise ValueError(
            f"{op}: rank is {rank} and world_size {world_size}, for a size of {size}; "
            "it must be whole groups of 64, with world_size at most their number and rank below it"
        )
    each, extra = divmod(groups, world_size)
    return range(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))


def split_rows(weight: Packed, rank: int, world_size: int) -> Packed:
    """One rank's rows, in whole groups. The ranks' products add up to the whole one."""
    weight = Packed(*weight)
    zipped, local_scale = weight[:2]
    check_tensor("split_rows", "zipped_weight", zipped)
    is_int2 = dtype_name(zipped) == "uint8"
    per_group = ROWS_PER_GROUP[INT2 if is_int2 else INT25]
    share = _share("split_rows", zipped.shape[-2] * GROUP // per_group, rank, world_size)
    needed = [*zipped.shape[:-2], -(-zipped.shape[-2] // 32), zipped.shape[-1]]
    if is_int2 and (shape := list(getattr(local_scale, "shape", []))) != needed:
        raise ValueError(f"split_rows: local_scale has shape {shape}; it must be {needed}")

    def nibbles(local: Array) -> Array:
        """A share may start or end in the middle of a byte."""
        mine = [local[..., g // 2, :] >> (0 if g % 2 else 4) & 15 for g in share]
        stacked = np.stack(mine + [0 * mine[0]] * (len(mine) % 2), -2)
        return stacked[..., 0::2, :] << 4 | stacked[..., 1::2, :]

    rows = slice(share.start * per_group, share.stop * per_group)
    return weight._replace(
        zipped_weight=_on_host(zipped, lambda a: a[..., rows, :]),
        local_scale=_on_host(local_scale, nibbles) if is_int2 else None,
    )


def split_columns(weight: Packed, rank: int, world_size: int, *, gated: bool = False) -> Packed:
    """One rank's columns, cut where `split_rows` cuts the rows of the next layer.

    With `gated`, the columns are the gates and then their partners, and so are the result's.
    """
    check_tensor("split_columns", "zipped_weight", weight[0])
    halves: Array = np.arange(weight[0].shape[-1])
    if gated and len(halves) % 2:
        raise ValueError(
            f"split_columns: weight has {len(halves)} columns; gated needs an even number"
        )
    halves = halves.reshape(1 + gated, -1)
    share = _share("split_columns", halves.shape[1], rank, world_size)
    return take_columns(weight, halves[:, share.start * GROUP : share.stop * GROUP].reshape(-1))
