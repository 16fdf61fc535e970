"""The dense linear layer."""

from __future__ import annotations

from collections.abc import Sequence

import paddle

from paddle_ext._runtime.compat import Tensor, traceable
from paddle_ext._runtime.dispatch import GradientOp, Op

LINEAR = Op("linear_v2", ("input", "weight", "bias"))
_GRAD = GradientOp("linear_v2_backward", LINEAR.gradients)
_PARAM_GRAD_ADD = {
    (weight, bias): Op(f"linear_param_{weight}_weight_{bias}_bias")
    for weight in ("set", "add")
    for bias in ("no", "set", "add")
}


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
    return LINEAR((input, weight, bias), (transpose_weight, allow_tf32))[0]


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
    return _GRAD((input, weight, bias, out_grad), (transpose_weight, allow_tf32), wanted)


@traceable
def linear_param_grad_add(
    x: Tensor,
    dout: Tensor,
    dweight: Tensor | None = None,
    dbias: Tensor | None = None,
    multi_precision: bool = True,
    has_bias: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Add x^T @ dout to `dweight` and the column sums of dout to `dbias`, in place.

    Returns (dweight, dbias): a new tensor for an accumulator that is None, and None for the bias
    without `has_bias`. With `multi_precision` they are float32 for 16-bit inputs.
    """
    dbias = dbias if has_bias else None
    accumulators = {
        name: t for name, t in [("dweight", dweight), ("dbias", dbias)] if t is not None
    }
    for name, tensor in accumulators.items():
        if isinstance(tensor, paddle.Tensor) and not tensor.is_contiguous():
            raise ValueError(f"linear_param_grad_add: {name} is a strided view; it must be dense")
    bias = "add" if dbias is not None else "set" if has_bias else "no"
    op = _PARAM_GRAD_ADD["set" if dweight is None else "add", bias]
    outputs = op((x, dout, *accumulators.values()), (multi_precision,))
    return outputs[0], outputs[1] if has_bias else None
