"""The two ways in which FastDeploy rearranges int2 experts: it interleaves their bytes, and
shuffles their rows. These run on the host, once, when a model is loaded.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from paddle_ext._runtime.arrays import Array, on_host
from paddle_ext._runtime.compat import Tensor
from paddle_ext._runtime.dispatch import check_tensor, dtype_name
from paddle_ext.formats.base import CHUNK

# Decoded row 16a + 2b + c of a group stands for the input feature 8b + 2a + c.
_FEATURE_OF_ROW = np.arange(CHUNK).reshape(8, 4, 2).transpose(1, 0, 2).reshape(-1)


def _regroup(op: str, zipped: Tensor, blocks: Callable[[Array, int, int], Array]) -> Tensor:
    check_tensor(op, "zipped_weight", zipped)
    shape, dtype = list(zipped.shape), dtype_name(zipped)
    if dtype != "uint8" or len(shape) < 2 or shape[-2] % 16 or shape[-1] % 8:
        raise ValueError(
            f"{op}: zipped_weight is {dtype} {shape}; "
            "it must be uint8 [..., K / 4, N], with K a multiple of 64 and N of 8"
        )
    groups, octets = shape[-2] // 16, shape[-1] // 8
    return on_host(zipped, lambda a: (blocks(a, groups, octets) if a.size else a).reshape(shape))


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
    return (np.arange(0, rows, CHUNK)[:, None] + _FEATURE_OF_ROW).reshape(-1)


def row_of_feature(features: int) -> Array:
    """The inverse of `feature_of_row`."""
    return np.argsort(feature_of_row(features))


def _take_rows(op: str, weight: Tensor, order: Callable[[int], Array]) -> Tensor:
    check_tensor(op, "weight", weight)
    if len(weight.shape) < 2 or weight.shape[-2] % CHUNK:
        raise ValueError(
            f"{op}: weight has shape {list(weight.shape)}; "
            "it must be [..., K, N], with K a multiple of 64"
        )
    return on_host(weight, lambda a: a.take(order(a.shape[-2]), -2))


def shuffle_rows(weight: Tensor) -> Tensor:
    """A float weight in the row order that `moe_expert_ffn_wint2` needs it to be encoded in."""
    return _take_rows("shuffle_rows", weight, feature_of_row)


def unshuffle_rows(weight: Tensor) -> Tensor:
    """The true weight, from what `winx_unzip` makes of a shuffled one."""
    return _take_rows("unshuffle_rows", weight, row_of_feature)
