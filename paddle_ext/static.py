"""Functions for `paddle.static` programs that make their own parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle

from paddle_ext import functional
from paddle_ext._runtime.compat import Tensor, name_of_dtype


def rank_attention(
    input: Tensor,
    rank_offset: Tensor,
    rank_param_shape: Sequence[int],
    rank_param_attr: Any,
    max_rank: int = 3,
    max_size: int = 0,
) -> Tensor:
    """`paddle.incubate.layers.rank_attention`, in every mode of every Paddle.

    `max_size` pads upstream's helper outputs, which this never builds.
    """
    shape, features = list(rank_param_shape), list(input.shape)
    if len(features) != 2:
        raise ValueError(f"input has shape {features}; it must be [B, D]")
    if len(shape) != 2 or shape[0] != max_rank**2 * features[1]:
        raise ValueError(
            f"rank_param_shape is {shape}; it must be [{max_rank**2 * features[1]}, C], "
            "whose first size is max_rank * max_rank * D"
        )
    if max_size < 0:
        raise ValueError(f"max_size is {max_size}; it must be 0 or more")
    rank_param = paddle.create_parameter(shape, name_of_dtype(input.dtype), attr=rank_param_attr)
    return functional.rank_attention(input, rank_offset, rank_param, max_rank)
