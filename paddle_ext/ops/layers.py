"""The ops on linear layers of any kind. `paddle_ext.nn` is the way to call them.

custom_ops/layers/layer.h describes a layer's arguments.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from paddle_ext._runtime import amp, compat, norm_outputs, replay
from paddle_ext._runtime.compat import Tensor
from paddle_ext._runtime.dispatch import OneFormOp, check_tensor, dtype_name
from paddle_ext.ops.lora import Adapter

Operands = tuple[tuple[Tensor, ...], tuple[Any, ...]]
"""A layer's inputs and attributes."""

MOST_SIBLINGS = 3
ACTIVATIONS = ("silu", "gelu_tanh")
INTERLEAVED_INT2 = "interleaved_int2"
"""The algo of a stack in the layout of FastDeploy's int2 experts."""

_WEIGHT_SLOTS = 5
_WEIGHT, _BIAS, _LORA_A, _LORA_B, _INPUTS = 0, 6, 7, 8, 10
_NO_ADAPTER = (None, None, None, 0.0, 0.0)
_ABSENT: Operands = (None,) * _INPUTS, ("", 0, 0, 0, False, False, 0.0, 0.0)


def _gradients(first: int, layers: int) -> list[int]:
    """The positions of x, and of the parameters of the layers whose inputs start at `first`."""
    trained = (_WEIGHT, _BIAS, _LORA_A, _LORA_B)
    return [0, *(first + layer * _INPUTS + i for layer in range(layers) for i in trained)]


_PROJECT = OneFormOp("project", _gradients(3, MOST_SIBLINGS), MOST_SIBLINGS)
_GATED_MLP = OneFormOp("gated_mlp", _gradients(3, 3))
_LOSS = OneFormOp("linear_cross_entropy", _gradients(2, 1))
_EXPERTS = OneFormOp(
    "grouped_experts", [0, 2, *(3 + at + i for at in (0, _INPUTS) for i in (_LORA_A, _LORA_B))]
)


def float_operands(
    weight: Tensor,
    bias: Tensor | None,
    transposed: bool,
    adapter: Adapter | None = None,
    allow_tf32: bool | None = None,
) -> Operands:
    """`allow_tf32` follows Paddle's own switch by default."""
    allow_tf32 = compat.cublas_allows_tf32() if allow_tf32 is None else allow_tf32
    weight, bias = amp.cast_for_matmul(weight, bias)
    adapter, algo = adapter or _NO_ADAPTER, "transposed" if transposed else "float"
    attrs = (algo, 0, 0, 0, False, allow_tf32, *adapter[3:])
    return (weight, *_ABSENT[0][1:_BIAS], bias, *adapter[:3]), attrs


def packed_operands(
    weight: Sequence[Tensor],
    permutation: Tensor | None,
    bias: Tensor | None,
    settings: tuple[str, int, int, int, bool],
    adapter: Adapter | None = None,
) -> Operands:
    """`settings` are the algo, the group size, the unpadded K and N, and whether dx is in fp8."""
    adapter, unused = adapter or _NO_ADAPTER, (None,) * (_WEIGHT_SLOTS - len(weight))
    return (*weight, *unused, permutation, bias, *adapter[:3]), (*settings, False, *adapter[3:])


def _joined(layers: Sequence[Operands | None]) -> Operands:
    inputs: tuple[Tensor, ...] = ()
    attrs: tuple[Any, ...] = ()
    for layer in layers:
        own = layer or _ABSENT
        inputs, attrs = inputs + own[0], attrs + own[1]
    return inputs, attrs


def _with_kept(x: Tensor, origin: norm_outputs.Origin | None) -> tuple[tuple[Tensor, ...], float]:
    """x, `kept` and `norm_scale`, and `norm_epsilon`.

    They are detached, or Paddle would wait for gradients that the op does not give.
    """
    if origin is None:
        return (x, x.detach() if compat.eager_grad_mode() else x, None), -1.0
    scale = None if origin.scale is None else origin.scale.detach()
    return (x, origin.x.detach(), scale), origin.epsilon


def project(x: Tensor, layers: Sequence[Operands]) -> list[Tensor]:
    """Up to MOST_SIBLINGS layers, which multiply in one dtype and have one padded K."""
    check_tensor("project", "x", x)
    own, epsilon = _with_kept(amp.cast_for_matmul(x)[0], norm_outputs.origin_of(x))
    inputs, attrs = _joined([*layers, *[None] * (MOST_SIBLINGS - len(layers))])
    wanted = _PROJECT.wanted(own + inputs)
    if wanted <= 1:  # No gradient reads x.
        own = own[0], None, None
    return _PROJECT(own + inputs, (epsilon, *attrs), wanted)[: len(layers)]


def gated_mlp(
    x: Tensor, gate: Operands, up: Operands | None, down: Operands, activation: str = "silu"
) -> Tensor:
    check_tensor("gated_mlp", "x", x)
    origin, run = norm_outputs.origin_of(x), replay.current_run()
    own, epsilon = _with_kept(amp.cast_for_matmul(x)[0], origin)
    inputs, attrs = _joined([gate, up, down])
    wanted = _GATED_MLP.wanted(own + inputs)
    if run is None or compat.eager_grad_mode() is None:
        mode = "training" if wanted else "inference"
        return _GATED_MLP(own + inputs, (activation, mode, epsilon, *attrs), wanted)[0]
    # The first run under recompute takes the replay's kernels, so that both give the same bits.
    mode = "replay" if run.skips_next() else "training"
    (out,) = _GATED_MLP(own + inputs, (activation, mode, epsilon, *attrs), wanted)
    return run.watch(out, [x] if origin is None else [x, origin.given])


def grouped_experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    up_gate: Operands,
    down: Operands,
    activation: str = "silu",
) -> Tensor:
    """Both layers are stacks, with neither a bias nor a permutation."""
    for name, tensor in [("x", x), ("expert_ids", expert_ids), ("weights", weights)]:
        check_tensor("grouped_experts", name, tensor)
    layers, attrs = _joined([up_gate, down])
    inputs = (*amp.cast_for_matmul(x), expert_ids, weights, *layers)
    return _EXPERTS(inputs, (activation, *attrs), _EXPERTS.wanted(inputs))[0]


def linear_cross_entropy(
    x: Tensor,
    head: Operands,
    labels: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    chunk_rows: int = 0,
) -> Tensor:
    """With `chunk_rows` 0, the op takes as many rows at a time as its memory budget allows."""
    for name, tensor in [("x", x), ("weight", head[0][_WEIGHT]), ("labels", labels)]:
        check_tensor("linear_cross_entropy", name, tensor)
    if (bias := head[0][_BIAS]) is not None:
        check_tensor("linear_cross_entropy", "bias", bias)
    inputs = (*amp.cast_for_matmul(x), labels, *head[0])
    wanted = _LOSS.wanted(inputs)
    # See custom_ops/loss/op.cc.
    is_early = wanted <= 1 or (reduction != "none" and dtype_name(inputs[0]) != "float16")
    return _LOSS(inputs, (ignore_index, reduction, is_early, chunk_rows, *head[1]), wanted)[0]
