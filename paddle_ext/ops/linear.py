"""The dense linear layer."""

from __future__ import annotations

from collections.abc import Sequence

from paddle_ext._dispatch import GradientOp, Op, Tensor, traceable

_FORWARD = Op("linear_v2", ("input", "weight", "bias"))
_BACKWARD = GradientOp("linear_v2_backward", _FORWARD.gradients)


@traceable
def linear_v2(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    transpose_weight: bool = False,
    *,
    allow_tf32: bool = False,
) -> Tensor:
    """input[..., K] @ weight[K, N] + bias, or with weight[N, K] when `transpose_weight`.

    `bias` is [N] or one value. `allow_tf32` lets a GPU round float32 operands to TF32.
    """
    return _FORWARD((input, weight, bias), (transpose_weight, allow_tf32))[0]


@traceable
def linear_v2_grad(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out_grad: Tensor,
    transpose_weight: bool = False,
    *,
    allow_tf32: bool = False,
    wanted: Sequence[str] | None = None,
) -> tuple[Tensor, ...]:
    """Returns (input_grad, weight_grad, bias_grad), with None for an absent bias.

    `wanted` limits the work to some of "input", "weight" and "bias".
    """
    return _BACKWARD((input, weight, bias, out_grad), (transpose_weight, allow_tf32), wanted)
