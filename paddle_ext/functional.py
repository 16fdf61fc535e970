"""The ops with the signatures of `paddle.nn.functional`. Under AMP they cast as those do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle

from paddle_ext import _amp, ops
from paddle_ext._dispatch import Tensor, check_tensor, traceable
from paddle_ext.ops import norm, rank
from paddle_ext.ops.linear import _FORWARD as LINEAR

__all__ = ["layer_norm", "linear", "rank_attention", "rms_norm", "weight_only_linear"]

_run_linear = LINEAR.__call__  # Python calls a bound method faster than an object.


def _begin_norm_axis(op: str, x: Tensor, normalized_shape: Any) -> int:
    check_tensor(op, "x", x)
    last = list(normalized_shape) if hasattr(normalized_shape, "__len__") else [normalized_shape]
    shape = list(x.shape)
    axis = len(shape) - len(last)
    fits = shape[axis:] == last or (
        axis >= 0 and all(a in (b, -1) for a, b in zip(shape[axis:], last, strict=True))
    )
    if not last or not fits:
        raise ValueError(
            f"{op}: normalized_shape is {last}; it must be the last sizes of x, "
            f"which has shape {shape}"
        )
    return axis


def _flat(op: str, name: str, parameter: Tensor | None, x: Tensor, axis: int) -> Tensor | None:
    shape = getattr(parameter, "shape", ())
    if len(shape) < 2:
        return parameter
    needed = list(x.shape)[axis:]
    if len(shape) != len(needed) or any(
        b not in (a, -1) for a, b in zip(shape, needed, strict=True)
    ):
        raise ValueError(
            f"{op}: {name} has shape {list(shape)}; it must be {needed}, or that flattened"
        )
    return paddle.flatten(parameter)


@traceable
def layer_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    name: str | None = None,
    *,
    residual: Tensor | None = None,
    variant: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Normalize the last axes of x.

    With `residual`, normalizes x + residual and returns (out, x + residual), in one pass each way.
    """
    axis = _begin_norm_axis("layer_norm", x, normalized_shape)
    attrs = (epsilon, axis, norm.resolve_variant(variant))
    weight = _flat("layer_norm", "weight", weight, x, axis)
    bias = _flat("layer_norm", "bias", bias, x, axis)
    if _amp.in_auto_cast():
        x, residual, weight, bias = _amp.cast_for_norm(x, residual, weight, bias)
    if residual is None:
        return norm.LAYER_NORM((x, weight, bias), attrs)[0]
    return tuple(norm.ADD_LAYER_NORM((x, residual, weight, bias), attrs)[:2])


@traceable
def rms_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    epsilon: float = 1e-5,
    name: str | None = None,
    *,
    residual: Tensor | None = None,
    variant: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """x / sqrt(mean(x^2) + epsilon) * weight, over the last axes.

    With `residual`, normalizes x + residual and returns (out, x + residual).
    """
    axis = _begin_norm_axis("rms_norm", x, normalized_shape)
    attrs = (epsilon, axis, norm.resolve_variant(variant))
    weight = _flat("rms_norm", "weight", weight, x, axis)
    if _amp.in_auto_cast():
        x, residual, weight = _amp.cast_for_norm(x, residual, weight)
    if residual is None:
        return norm.RMS_NORM((x, weight), attrs)[0]
    return tuple(norm.ADD_RMS_NORM((x, residual, weight), attrs)[:2])


@traceable
def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, name: str | None = None
) -> Tensor:
    """x @ weight + bias. float32 follows Paddle's TF32 switch for cuBLAS."""
    if _amp.in_auto_cast():
        x, weight, bias = _amp.cast_for_matmul(x, weight, bias)
    return _run_linear((x, weight, bias), (False, _amp.cublas_allows_tf32()))[0]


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
    """As `paddle.nn.quant.weight_only_linear`. Under AMP, x and bias take the scale's dtype."""
    x, bias = _amp.cast_like(weight_scale, x, bias)
    return ops.weight_only_linear(x, weight, bias, weight_scale, weight_dtype, arch, group_size)


@traceable
def rank_attention(
    x: Tensor,
    rank_offset: Tensor,
    rank_param: Tensor,
    max_rank: int = 3,
    *,
    input_grad: bool = False,
    allow_tf32: bool = False,
) -> Tensor:
    """The `out` of `ops.rank_attention`, without ever building `input_help`."""
    x, rank_param = _amp.cast_to_float32(x, rank_param)
    inputs, attrs = (x, rank_offset, rank_param), (max_rank, 0, allow_tf32)
    return rank.OUT_ALONE(inputs, attrs, frozen=() if input_grad else ("x",))[0]
