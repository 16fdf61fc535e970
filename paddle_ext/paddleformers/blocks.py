"""PaddleFormers' MLPs, attention and loss, with their linear layers run together."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import paddle
from paddle.nn import Layer

from paddle_ext import nn
from paddle_ext._runtime import compat
from paddle_ext._runtime.compat import Tensor
from paddle_ext.models.layers.experts import ExpertList, FloatStacks
from paddle_ext.models.patching.blocks import (
    Block,
    Replacing,
    class_before_patch,
    known_block,
    patch_block,
)
from paddle_ext.models.patching.mlps import SHOWN
from paddle_ext.nn.fused import is_fusable, try_gated_mlp
from paddle_ext.nn.plain import is_called_plainly
from paddle_ext.paddleformers import routing
from paddle_ext.paddleformers.compat.modeling import is_tanh_gelu

Forward = Callable[..., Any]
_MODELS = "paddleformers.transformers"
_MIXTURE = f"{_MODELS}.ernie4_5_moe.modeling.Ernie4_5_MoeSparseMoeBlock"
_IGNORED = -100


def _activation(mlp: Any) -> str | None:
    if mlp.fuse_swiglu and mlp.fuse_up_gate:
        return "silu"
    if type(mlp.act_fn) is paddle.nn.Silu:
        return "silu" if is_called_plainly(mlp.act_fn) else None
    is_gelu = is_tanh_gelu(mlp.act_fn) and not mlp.fuse_swiglu
    return "gelu_tanh" if is_gelu and is_called_plainly(mlp.act_fn) else None


def _mlp_reason(mlp: Any) -> str | None:
    return None if _activation(mlp) else "its activation is neither SiLU nor GELU's tanh form"


def _mlp(theirs: Forward, mlp: Any, x: Tensor) -> Tensor:
    activation, out = _activation(mlp), None
    if activation is not None and not getattr(mlp, "moe_dropout_prob", 0):
        gate = getattr(mlp, mlp.gate_up_proj_name) if mlp.fuse_up_gate else mlp.gate_proj
        up = None if mlp.fuse_up_gate else mlp.up_proj
        out = try_gated_mlp(x, gate, up, mlp.down_proj, activation)
    return theirs(mlp, x) if out is None else out


def _attention(
    theirs: Forward, attention: Any, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Any:
    layers = [attention.q_proj, attention.k_proj, attention.v_proj]
    q, k, v = nn.project(hidden_states, layers)
    projected = Replacing(attention, q_proj=lambda _: q, k_proj=lambda _: k, v_proj=lambda _: v)
    return theirs(projected, hidden_states, *args, **kwargs)


def _has_the_plain_loss(model: Any) -> bool:
    from paddleformers.nn.criterion.interface import CriterionLayer
    from paddleformers.nn.criterion.sft_loss import sft_loss_forward

    criterion = model.criterion
    return (
        type(criterion) is CriterionLayer
        and criterion.loss_foward_fn is sft_loss_forward
        and criterion.ignored_index == _IGNORED
        and not (criterion.tensor_parallel or criterion.sequence_parallel)
        and is_called_plainly(criterion)
        and _is_plain_cross_entropy(criterion.loss_func)
        and model.config.get("final_logit_softcapping") is None
    )


def _is_plain_cross_entropy(loss: Layer) -> bool:
    return (
        type(loss) is paddle.nn.CrossEntropyLoss
        and is_called_plainly(loss)
        and loss.weight is None
        and (loss.ignore_index, loss.soft_label, loss.label_smoothing) == (_IGNORED, False, 0)
    )


class _HeadAndLoss:
    """Stands in for a model's head, which gives no logits, and then for its criterion."""

    def __init__(self, model: Layer) -> None:
        self.model = model

    def head(self, hidden: Tensor) -> None:
        self.hidden = hidden

    def criterion(self, logits: None, labels: Tensor, loss_mask: Tensor = None, **_: Any) -> Any:
        from paddleformers.nn.criterion.sft_loss import sft_postprocess_loss

        head, criterion, hidden = self.model.lm_head, self.model.criterion, self.hidden
        labels = labels.reshape(hidden.shape[:-1])
        if loss_mask is not None or not criterion.return_tuple:
            losses = nn.linear_cross_entropy(hidden, head, labels, reduction="none")
            return sft_postprocess_loss(criterion, losses, labels, loss_mask)
        loss = nn.linear_cross_entropy(hidden, head, labels)
        return loss, loss.detach() * (labels != _IGNORED).astype(loss.dtype).sum()


def _causal_lm(theirs: Forward, model: Any, *args: Any, **kwargs: Any) -> Any:
    """In training, a call with labels gives None for the logits. Evaluation needs them."""
    if model.training and compat.eager_grad_mode():
        given = inspect.signature(theirs).bind_partial(model, *args).arguments if args[1:] else {}
        labels = kwargs.get("labels", given.get("labels"))
        if model.config.get("recompute_granularity") and "use_cache" not in given:
            # Phi3 and Gemma3 keep a cache by default, to which a replay would add its keys again.
            kwargs.setdefault("use_cache", False)
        if (
            isinstance(labels, paddle.Tensor)
            and is_fusable(model.lm_head)
            and _has_the_plain_loss(model)
        ):
            both = _HeadAndLoss(model)
            model = Replacing(model, lm_head=both.head, criterion=both.criterion)
    return theirs(model, *args, **kwargs)


BLOCKS = (
    Block("paddleformers.nn.mlp.MLP", _mlp, SHOWN, _mlp_reason),
    Block(f"{_MODELS}.ernie4_5_moe.modeling.Ernie4_5_MoeMLP", _mlp, SHOWN, _mlp_reason),
    Block(
        _MIXTURE,
        routing.mixture,
        "routing to grouped experts, or on a CPU",
        routing.unsupported_reason,
    ),
    Block(f"{_MODELS}.llama.modeling.LLamaAttention", _attention, "q, k and v as one op"),
    *(
        Block(
            f"{_MODELS}.{module}.modeling.{name}ForCausalLM", _causal_lm, "head and loss as one op"
        )
        for module, name in [
            ("llama", "Llama"),
            ("phi3", "Phi3"),
            ("gemma3_text", "Gemma3"),
            ("ernie4_5", "Ernie4_5"),
            ("ernie4_5_moe", "Ernie4_5_Moe"),
        ]
    ),
)


def _ungroupable_reason(block: Any) -> str | None:
    from paddleformers.transformers.ernie4_5_moe.modeling import Ernie4_5_MoeMLP

    if reason := routing.unsupported_reason(block):
        return reason
    is_patched = class_before_patch(block) or known_block(block)
    classes = {class_before_patch(mlp) or type(mlp) for mlp in block.experts}
    if not is_patched or compat.overrides_forward(block) or classes != {Ernie4_5_MoeMLP}:
        return "they or their block have a forward of their own"
    if any(mlp.moe_dropout_prob for mlp in block.experts):
        return "they have dropout"
    return _mlp_reason(block.experts[0])


def _route_to_grouped(block: Any) -> None:
    if found := known_block(block):
        patch_block(block, found)


def _stacks_activation(experts: Any) -> str | None:
    if type(experts.act_fn) is paddle.nn.Silu:
        return "silu"
    return "gelu_tanh" if is_tanh_gelu(experts.act_fn) else None


EXPERT_LIST = ExpertList(
    _MIXTURE, lambda block: _activation(block.experts[0]), _ungroupable_reason, _route_to_grouped
)
FLOAT_STACKS = FloatStacks("paddleformers.nn.experts.MoeExperts", _stacks_activation)
