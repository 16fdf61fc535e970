"""The linear layer on int8 and int4 weights."""

from __future__ import annotations

from paddle_ext._runtime.compat import Tensor, traceable
from paddle_ext._runtime.dispatch import GradientOp, Op

_FORWARD = Op("weight_only_linear", ("x", "bias"))
LAYER = Op("weight_only_layer", _FORWARD.gradients)
_BACKWARD = GradientOp("weight_only_linear_backward", ("x",))


@traceable
def weight_only_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    weight_scale: Tensor | None = None,
    weight_dtype: str = "int8",
    arch: int | None = None,
    group_size: int = -1,
) -> Tensor:
    """x[..., K] @ W + bias, where `weight` and `weight_scale` are `weight_quantize(W)`.

    x and bias have gradients; the weight and its scale have none.
    """
    attrs = (weight_dtype, 0 if arch is None else arch, group_size)
    return _FORWARD((x, weight, bias, weight_scale), attrs)[0]


@traceable
def weight_only_linear_grad(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    weight_scale: Tensor,
    out_grad: Tensor,
    weight_dtype: str = "int8",
    arch: int | None = None,
    group_size: int = -1,
) -> Tensor:
    """Returns x_grad = out_grad @ W^T. The values of x and bias are not read."""
    attrs = (weight_dtype, 0 if arch is None else arch, group_size)
    return _BACKWARD((x, weight, bias, weight_scale, out_grad), attrs, None)[0]
