"""The ops with the signatures of `paddle.nn.functional`. Under AMP they cast as those do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle

from paddle_ext import ops
from paddle_ext._runtime import amp, norm_outputs, replay
from paddle_ext._runtime.compat import Tensor, cublas_allows_tf32, in_auto_cast, traceable
from paddle_ext._runtime.dispatch import Op, check_tensor
from paddle_ext.ops import layers, norm, rank
from paddle_ext.ops.linear import LINEAR

__all__ = [
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "rank_attention",
    "rms_norm",
    "weight_only_linear",
]

_run_linear = LINEAR.__call__  # Python calls a bound method faster than an object.
_EPSILON = 1e-5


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


def _either(op: str, name: str, value: Any, alias: str, other: Any, default: Any = None) -> Any:
    """An argument that Paddle takes under two names."""
    if value is not default:
        raise TypeError(f"{op}: {name} is given, and so is {alias}; only one of them must be")
    return other


def _normalize(
    op: Op,
    x: Tensor,
    residual: Tensor,
    parameters: Sequence[Tensor],
    attrs: tuple[float, int, str],
) -> Tensor | tuple[Tensor, Tensor]:
    if attrs[1] == 0:  # All of x is one row, and the kernels need an axis that counts the rows.
        x, residual = (t if t is None else paddle.unsqueeze(t, 0) for t in (x, residual))
        result: Any = _normalize(op, x, residual, parameters, (attrs[0], 1, attrs[2]))
        return result.squeeze(0) if residual is None else tuple(t.squeeze(0) for t in result)
    given = x
    if in_auto_cast():
        x, residual, *parameters = amp.cast_for_norm(x, residual, *parameters)
    inputs = (x,) if residual is None else (x, residual)
    try:
        outputs = op((*inputs, *parameters), attrs)
    except ValueError:  # Comparing the dtypes beforehand would add half to a small call's time.
        outputs = None
    if outputs is None:
        parameters = amp.cast_for_norm(x, None, *parameters)[2:]
        outputs = op((*inputs, *parameters), attrs)
    out = outputs[0]
    may_be_kept = (not out.stop_gradient or replay.current_run()) and type(out) is paddle.Tensor
    if may_be_kept and len(parameters) == 1 and attrs[1] == x.ndim - 1:  # RMS, on the last axis.
        given, x = (given, x) if residual is None else (outputs[1], outputs[1])
        norm_outputs.note(out, norm_outputs.Origin(given, x, parameters[0], attrs[0]))
    return out if residual is None else tuple(outputs[:2])


@traceable
def layer_norm(
    x: Tensor = None,
    normalized_shape: int | Sequence[int] = (),
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = _EPSILON,
    name: str | None = None,
    *,
    residual: Tensor | None = None,
    variant: str | None = None,
    input: Tensor | None = None,
    eps: float | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Normalize the last axes of x. As in Paddle, `input` means x, and `eps` means epsilon.

    With `residual`, normalizes x + residual and returns (out, x + residual), in one pass each way.
    """
    if input is not None:
        x = _either("layer_norm", "x", x, "input", input)
    if eps is not None:
        epsilon = _either("layer_norm", "epsilon", epsilon, "eps", eps, _EPSILON)
    axis = _begin_norm_axis("layer_norm", x, normalized_shape)
    weight = _flat("layer_norm", "weight", weight, x, axis)
    bias = _flat("layer_norm", "bias", bias, x, axis)
    op = norm.LAYER_NORM if residual is None else norm.ADD_LAYER_NORM
    return _normalize(
        op, x, residual, (weight, bias), (epsilon, axis, norm.resolve_variant(variant))
    )


@traceable
def rms_norm(
    x: Tensor = None,
    normalized_shape: int | Sequence[int] = (),
    weight: Tensor | None = None,
    epsilon: float = _EPSILON,
    name: str | None = None,
    *,
    residual: Tensor | None = None,
    variant: str | None = None,
    input: Tensor | None = None,
    eps: float | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """x / sqrt(mean(x^2) + epsilon) * weight, over the last axes. Otherwise as `layer_norm`."""
    if input is not None:
        x = _either("rms_norm", "x", x, "input", input)
    if eps is not None:
        epsilon = _either("rms_norm", "epsilon", epsilon, "eps", eps, _EPSILON)
    axis = _begin_norm_axis("rms_norm", x, normalized_shape)
    weight = _flat("rms_norm", "weight", weight, x, axis)
    op = norm.RMS_NORM if residual is None else norm.ADD_RMS_NORM
    return _normalize(op, x, residual, (weight,), (epsilon, axis, norm.resolve_variant(variant)))


@traceable
def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, name: str | None = None
) -> Tensor:
    """x @ weight + bias. float32 follows Paddle's TF32 switch for cuBLAS."""
    if in_auto_cast():
        x, weight, bias = amp.cast_for_matmul(x, weight, bias)
    return _run_linear((x, weight, bias), (False, cublas_allows_tf32()))[0]


@traceable
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    transpose_weight: bool = False,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """`cross_entropy(linear(x, weight, bias), labels)`, without ever holding all the logits.

    The weight is [K, N], or [N, K] with `transpose_weight`. `reduction` may also be "sum" or
    "none". The result is float32, or float64 for float64.
    """
    head = layers.float_operands(weight, bias, transpose_weight)
    return layers.linear_cross_entropy(x, head, labels, ignore_index, reduction)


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
    """As `paddle.nn.quant.weight_only_linear`.

    Under AMP it runs in fp16 if both AMP and the scales have that dtype, and otherwise in bf16.
    """
    x, bias, weight_scale = amp.cast_for_packed(x, bias, weight_scale)
    arguments = (x, weight, bias, weight_scale, weight_dtype, arch, group_size)
    return ops.weight_only_linear(*arguments, grad_precision=grad_precision, zero_point=zero_point)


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
    x, rank_param = amp.cast_to_float32(x, rank_param)
    inputs, attrs = (x, rank_offset, rank_param), (max_rank, 0, allow_tf32)
    return rank.OUT_ALONE(inputs, attrs, frozen=() if input_grad else ("x",))[0]
