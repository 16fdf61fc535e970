"""ERNIE-4.5's mixture of experts on a CPU, where Paddle lacks the kernels that route its tokens."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from paddle_ext._runtime.arrays import to_tensor
from paddle_ext._runtime.compat import Tensor


def unsupported_reason(block: Any) -> str | None:
    if block.config.moe_world_size > 1:
        return "its experts are spread across ranks"
    if block.group_experts or block.multimodal_experts or block.all_to_all_dropout:
        return "its router has groups of experts, several modalities or dropout"
    return None


def _choose(block: Any, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's experts and their weights. The bias shifts the choice, and not the weights."""
    scores = ranked = block.gate.act(logits)
    if block.use_correction_bias:
        ranked = scores + block.moe_statics.e_score_correction_bias[0]
    ids = ranked.detach().topk(block.k)[1]
    weights = scores.take_along_axis(ids, 1)
    if block.gate.norm_gate_logits:
        weights = weights / weights.sum(1, keepdim=True).clip(min=block.norm_min)
    return ids, weights


def mixture(theirs: Callable[..., Any], block: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """As in transformers, no token is dropped, and the router has no auxiliary loss."""
    if args or kwargs or not paddle.in_dynamic_mode() or not x.place.is_cpu_place():
        return theirs(block, x, *args, **kwargs)
    tokens = x.reshape([-1, x.shape[-1]])
    logits = paddle.matmul(tokens.astype("float32"), block.gate.weight)
    ids, weights = _choose(block, logits)
    out = (
        paddle.zeros_like(tokens) if block.shared_experts is None else block.shared_experts(tokens)
    )
    expert_of_slot, weight_of_slot = ids.numpy().ravel(), weights.reshape([-1, 1]).astype(x.dtype)
    for index in np.unique(expert_of_slot).tolist():
        slots = np.flatnonzero(expert_of_slot == index)
        rows = to_tensor(slots // block.k, x.place)
        results = block.experts[index](tokens.index_select(rows))
        out = out.index_add(
            rows, 0, results * weight_of_slot.index_select(to_tensor(slots, x.place))
        )
    return out.reshape(x.shape), weights, None, logits
