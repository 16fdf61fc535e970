"""Rotates q and k with Paddle's fused kernel, in the place of about twenty plain ops.

PaddleFormers' own `apply_rope_fusion` serves only ERNIE, and ignores the positions. We give the
kernel the whole batch as one sequence, and a row of sines and cosines for each token. Such a table
has four axes, by which a model's `apply_rotary_pos_emb` knows it.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import paddle
from paddle.nn import Layer

from paddle_ext._runtime import amp
from paddle_ext._runtime.compat import Tensor, traceable
from paddle_ext._runtime.dispatch import dtype_name
from paddle_ext.models.layers.walk import named_layers
from paddle_ext.paddleformers import attention, trials
from paddle_ext.paddleformers.rotary import RotaryEmbedding


def _for_kernel(is_interleaved: bool, table: Tensor) -> Tensor:
    """A table has each angle twice. ERNIE rotates adjacent features, and the others the halves."""
    if is_interleaved:
        table = table[..., : table.shape[-1] // 2].repeat_interleave(2, -1)
    return table.reshape([1, -1, 1, table.shape[-1]])


def _rotated(is_interleaved: bool, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    batch, heads, length, head = x.shape
    (tokens,) = amp.cast(dtype_name(cos), x.transpose([0, 2, 1, 3]).reshape([1, -1, heads, head]))
    out = paddle.incubate.nn.functional.fused_rotary_position_embedding(
        tokens, sin=sin, cos=cos, use_neox_rotary_style=is_interleaved
    )[0]
    (out,) = amp.cast(dtype_name(x), out)
    return out.reshape([batch, length, heads, head]).transpose([0, 2, 1, 3])


@functools.cache
def _taking_our_tables(modeling: ModuleType, is_interleaved: bool) -> Callable[..., Any]:
    theirs = modeling.apply_rotary_pos_emb

    @traceable
    def apply(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
        if cos.ndim != 4:
            return theirs(q, k, cos, sin, *args, **kwargs)
        return _rotated(is_interleaved, q, cos, sin), _rotated(is_interleaved, k, cos, sin)

    modeling.apply_rotary_pos_emb = apply  # type: ignore[attr-defined]
    return apply


def _is_right(
    apply: Callable[..., Any], arrange: Callable[..., Any], head: int, dtype: str
) -> bool:
    angles = paddle.arange(2 * 9 * head // 2, dtype="float32").reshape([2, 9, -1]).tile([2])
    tables = angles.cos(), angles.sin()

    def fused(q: Tensor, k: Tensor) -> Tensor:
        return paddle.concat(apply(q, k, *amp.cast(dtype, *map(arrange, tables))), 1)

    def plain(q: Tensor, k: Tensor) -> Tensor:
        return paddle.concat(apply(q, k, *tables), 1)

    return trials.agrees(fused, plain, [[2, heads, 9, head] for heads in (4, 2)], dtype)


def install(model: Layer) -> None:
    """Does nothing unless the kernel agrees with the model's own ops, and rotates whole heads."""
    config, head = model.config, attention.head_size(model.config)
    is_interleaved = config.model_type.startswith("ernie")
    arrange = functools.partial(_for_kernel, is_interleaved)
    for _, layer in named_layers(model):
        if isinstance(layer, RotaryEmbedding) and all(2 * len(t) == head for t, _ in layer.tables):
            modeling = sys.modules[type(attention.layers_of(model)[0]).__module__]
            if _is_right(_taking_our_tables(modeling, is_interleaved), arrange, head, config.dtype):
                layer.for_kernel = arrange


def is_installed(model: Layer) -> bool:
    return any(isinstance(m, RotaryEmbedding) and m.for_kernel for _, m in named_layers(model))
