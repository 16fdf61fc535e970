"""ERNIE-4.5's routing: to grouped experts, and on a CPU, where Paddle lacks its kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import paddle

from paddle_ext._runtime import amp, compat
from paddle_ext._runtime.compat import Tensor
from paddle_ext.nn.experts import GroupedExperts, one_by_one
from paddle_ext.paddleformers.compat.modeling import router_loss


def unsupported_reason(block: Any) -> str | None:
    if block.config.moe_world_size > 1:
        return "its experts are spread across ranks"
    if block.group_experts or block.multimodal_experts or block.all_to_all_dropout:
        return "its router has groups of experts, several modalities or dropout"
    return None


def _choose(block: Any, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's experts and their weights. The bias shifts the choice, and not the weights."""
    ranked = scores
    if block.use_correction_bias:
        ranked = scores + block.moe_statics.e_score_correction_bias[0]
    ids = ranked.detach().topk(block.k)[1]
    weights = scores.take_along_axis(ids, 1, broadcast=False)
    if block.gate.norm_gate_logits:
        weights = weights / weights.sum(1, keepdim=True).clip(min=block.norm_min)
    return ids, weights


@compat.traceable
def _logits(tokens: Tensor, weight: Tensor) -> Tensor:
    with paddle.amp.auto_cast(False) if compat.in_auto_cast() else contextlib.nullcontext():
        return paddle.matmul(*amp.cast("float32", tokens, weight))


def _is_on_cpu(x: Tensor) -> bool:
    return paddle.in_dynamic_mode() and x.place.is_cpu_place()


def mixture(theirs: Callable[..., Any], block: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """As in transformers, no token is dropped, and a frozen router has no auxiliary loss."""
    is_grouped = isinstance(block.experts, GroupedExperts)
    if is_grouped and (args or kwargs):
        raise TypeError(
            "the block got token types; with grouped experts it must get only its input"
        )
    if not is_grouped and (args or kwargs or not _is_on_cpu(x)):
        return theirs(block, x, *args, **kwargs)
    logits, loss = _logits(x.reshape([-1, x.shape[-1]]), block.gate.weight), None
    scores = block.gate.act(logits)
    ids, weights = _choose(block, scores)
    out = (
        block.experts(x, ids, weights) if is_grouped else one_by_one(block.experts, x, ids, weights)
    )
    if block.shared_experts is not None:
        out = out + block.shared_experts(x)
    if block.training and not block.gate.weight.stop_gradient and not _is_on_cpu(x):
        loss = router_loss(block, logits, scores, ids)  # Its kernels are for GPUs.
    return out, weights, loss, logits
