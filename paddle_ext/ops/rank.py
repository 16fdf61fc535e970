"""Rank attention."""

from __future__ import annotations

from paddle_ext._runtime.compat import Tensor, traceable
from paddle_ext._runtime.dispatch import GradientOp, Op

_FORWARD = Op("rank_attention", ("x", "rank_param"))
OUT_ALONE = Op("rank_attention_out", _FORWARD.gradients)
_GRAD = GradientOp("rank_attention_backward", _FORWARD.gradients)


@traceable
def rank_attention(
    x: Tensor,
    rank_offset: Tensor,
    rank_param: Tensor,
    max_rank: int = 3,
    max_size: int = 0,
    *,
    input_grad: bool = False,
    allow_tf32: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row sums its peers' features, each times the block for their two ranks.

    Returns (input_help, out, ins_rank). As upstream, x gets no gradient unless `input_grad` is set.
    `allow_tf32` lets a GPU round float32 operands to TF32.
    """
    inputs, attrs = (x, rank_offset, rank_param), (max_rank, max_size, allow_tf32)
    input_help, out, ins_rank = _FORWARD(inputs, attrs, frozen=() if input_grad else ("x",))
    return input_help, out, ins_rank


@traceable
def rank_attention_grad(
    x: Tensor,
    rank_offset: Tensor,
    rank_param: Tensor,
    input_help: Tensor | None,
    ins_rank: Tensor | None,
    out_grad: Tensor,
    max_rank: int = 3,
    max_size: int = 0,
    *,
    input_grad: bool = False,
    allow_tf32: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Returns rank_param_grad; or (x_grad, rank_param_grad) with `input_grad`.

    The peers' features come from `input_help`, or from x when that is None. Ranks come from
    `rank_offset`, so `ins_rank` may be None too.
    """
    x_grad, param_grad = _GRAD(
        (x, rank_offset, rank_param, input_help, ins_rank, out_grad),
        (max_rank, max_size, allow_tf32),
        None if input_grad else ["rank_param"],
    )
    return (x_grad, param_grad) if input_grad else param_grad
