"""The linear layer on int8 and int4 weights."""

from __future__ import annotations

from paddle_ext._runtime.compat import Tensor, traceable
from paddle_ext._runtime.dispatch import GradientOp, Op

_FORWARD = Op("weight_only_linear", ("x", "bias"))
_FP8_FORWARD = Op("weight_only_linear_fp8", _FORWARD.gradients)
LAYER = Op("weight_only_layer", _FORWARD.gradients)
FP8_LAYER = Op("weight_only_layer_fp8", _FORWARD.gradients)
_ZERO_POINT_FORWARD = Op("weight_only_linear_zero_point", _FORWARD.gradients)
ZERO_POINT_LAYER = Op("weight_only_layer_zero_point", _FORWARD.gradients)
_GRAD = GradientOp("weight_only_linear_backward", ("x",))
_FP8_GRAD = GradientOp("weight_only_linear_fp8_backward", ("x",))
_ZERO_POINT_GRAD = GradientOp("weight_only_linear_backward_zero_point", ("x",))
_PERMUTE = Op("permute_features", ("x",))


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
    zero_point: Tensor | None = None,
) -> Tensor:
    """x[..., K] @ W + bias, where `weight` and `weight_scale` are `weight_quantize(W)`.

    x and bias have gradients; the weight and its scale have none. `grad_precision` is the
    `precision` of x's gradient, as in `weight_only_linear_grad`. With `zero_point`, an int8 tensor
    of the scale's shape, W is (q - zero_point) * scale.
    """
    inputs = (x, weight, bias, weight_scale)
    attrs = (weight_dtype, 0 if arch is None else arch, group_size)
    fp8 = is_fp8(grad_precision, "weight_only_linear: grad_precision")
    if zero_point is not None:
        return _ZERO_POINT_FORWARD((*inputs, zero_point), attrs)[0]
    if fp8:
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
    zero_point: Tensor | None = None,
) -> Tensor:
    """Returns x_grad = out_grad @ W^T. The values of x and bias are not read.

    With `precision="fp8"`, both operands are rounded to 8-bit floats: always on the CPU, and on a
    GPU where that is faster. The result is then off by about 3% to 4% of its norm. A weight
    with a `zero_point` always takes the 16-bit kernel.
    """
    inputs = (x, weight, bias, weight_scale, out_grad)
    attrs = (weight_dtype, 0 if arch is None else arch, group_size)
    fp8 = is_fp8(precision, "weight_only_linear_grad: precision")
    if zero_point is not None:
        return _ZERO_POINT_GRAD((*inputs[:4], zero_point, out_grad), attrs, None)[0]
    if fp8:
        return _FP8_GRAD(inputs, (*attrs, True), None)[0]
    return _GRAD(inputs, attrs, None)[0]


@traceable
def permute_features(
    x: Tensor, permutation: Tensor, axis: int = -1, inverse: bool = False
) -> Tensor:
    """x[..., permutation], or x[permutation] for `axis` 0; or with `inverse`, what undoes that."""
    return _PERMUTE((x, permutation), (axis, inverse))[0]
