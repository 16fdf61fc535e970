"""Rank attention as a layer, and its table."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt
import paddle

from paddle_ext import functional
from paddle_ext._runtime import compat
from paddle_ext._runtime.compat import Tensor


def build_rank_offset(
    page_view_ids: npt.ArrayLike, ranks: npt.ArrayLike, max_rank: int = 3
) -> npt.NDArray[np.int32]:
    """The table that makes each row a peer of all rows of its page view, itself included.

    Rows may come in any order. A rank is one-based; a row whose rank is not from 1 to `max_rank`
    takes no part. Where a page view repeats a rank, its later row is the peer.
    """
    ids, ranks = np.asarray(page_view_ids), np.asarray(ranks)
    if ids.ndim != 1 or ranks.shape != ids.shape:
        raise ValueError(
            f"page_view_ids has shape {list(ids.shape)} and ranks {list(ranks.shape)}; "
            "they must be 1-D and of one length"
        )
    if ranks.size and ranks.dtype.kind not in "iu":
        raise ValueError(f"ranks has dtype {ranks.dtype}; it must hold integers")
    if max_rank < 1:
        raise ValueError(f"max_rank is {max_rank}; it must be 1 or more")
    ranks, pages = ranks.astype(np.int64), np.unique(ids, return_inverse=True)[1]
    rows = np.nonzero((ranks >= 1) & (ranks <= max_rank))[0]
    row_at = np.full((len(ids), max_rank), -1)
    np.maximum.at(row_at, (pages[rows], ranks[rows] - 1), rows)

    table, peers = np.full((len(ids), 2 * max_rank + 1), -1, np.int32), row_at[pages[rows]]
    table[rows, 0] = ranks[rows]
    table[rows, 1::2] = np.where(peers >= 0, np.arange(1, max_rank + 1), -1)
    table[rows, 2::2] = peers
    return table


class RankAttention(paddle.nn.Layer):
    """Sums each row's peers, each through the matrix for their two ranks. x gets a gradient too."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        max_rank: int = 3,
        weight_attr: Any = None,
        input_grad: bool = True,
    ) -> None:
        super().__init__()
        self.max_rank, self.input_grad = max_rank, input_grad
        self.rank_param = self.create_parameter(
            [max_rank * max_rank * in_features, out_features],
            weight_attr,
            paddle.get_default_dtype(),
            default_initializer=paddle.nn.initializer.XavierUniform(
                max_rank * in_features, out_features
            ),
        )
        compat.exempt_from_decorate(self)  # The op has no 16-bit form.

    def forward(self, x: Tensor, rank_offset: Tensor) -> Tensor:
        return functional.rank_attention(
            x, rank_offset, self.rank_param, self.max_rank, input_grad=self.input_grad
        )
