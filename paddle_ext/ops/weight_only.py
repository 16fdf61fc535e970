"""The linear layer on int8 and int4 weights."""

from __future__ import annotations

from paddle_ext._runtime.compat import Tensor, traceable
from paddle_ext._runtime.dispatch import GradientOp, Op

_FORWARD = Op("weight_only_linear", ("x", "bias"))
_FP8_FORWARD = Op("weight_only_linear_fp8", _FORWARD.gradients)
LAYER = Op("weight_only_layer", _FORWARD.gradients)
FP8_LAYER = Op("weight_only_layer_fp8", _FORWARD.gradients)
_BACKWARD = GradientOp("weight_only_linear_backward", ("x",))
_FP8_BACKWARD = GradientOp("weight_only_linear_fp8_backward", ("x",))


def is_fp8(precision: str | None, argument: str = "grad_precision") -> bool:
    if precision is not None and precision != "fp8":
        raise ValueError(f"{argument} is {precision!r}; it must be None or 'fp8'")
    return precision is not None


@traceable
def weight_only_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    weight_scale: Tensor | None = None,
    weight_dtype: str = "int8",
    arch: int | None = None,
    group_size: int = -1,
    *,
    grad_precision: str | None = None,
) -> Tensor:
    """x[..., K] @ W + bias, where `weight` and `weight_scale` are `weight_quantize(W)`.

    x and bias have gradients; the weight and its scale have none. `grad_precision` is the
    `precision` of x's gradient, as in `weight_only_linear_grad`.
    """
    inputs = (x, weight, bias, weight_scale)
    attrs = (weight_dtype, 0 if arch is None else arch, group_size)
    if is_fp8(grad_precision, "weight_only_linear: grad_precision"):
        return _FP8_FORWARD(inputs, (*attrs, True))[0]
    return _FORWARD(inputs, attrs)[0]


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
    *,
    precision: str | None = None,
) -> Tensor:
    """Returns x_grad = out_grad @ W^T. The values of x and bias are not read.

    With `precision="fp8"`, both operands are rounded to 8-bit floats: always on the CPU, and on a
    GPU where that is faster. The result is then off by about 3% to 4% of its norm.
    """
    inputs = (x, weight, bias, weight_scale, out_grad)
    attrs = (weight_dtype, 0 if arch is None else arch, group_size)
    if is_fp8(precision, "weight_only_linear_grad: precision"):
        return _FP8_BACKWARD(inputs, (*attrs, True), None)[0]
    return _BACKWARD(inputs, attrs, None)[0]
