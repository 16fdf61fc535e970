"""PaddleFormers' heads and norms, as the model tools know them."""

from __future__ import annotations

from typing import Any

from paddle.nn import Layer

from paddle_ext import nn
from paddle_ext._runtime import amp
from paddle_ext._runtime.compat import Tensor, traceable
from paddle_ext._runtime.dispatch import dtype_name
from paddle_ext.models.layers.kinds import Kind, Known, Role
from paddle_ext.models.layers.roles import Mixin, TransposedWeight
from paddle_ext.nn.dense import BareLinear
from paddle_ext.nn.plain import PLAIN_FORWARDS

_GEMMA = "paddleformers.transformers.gemma3_text.modeling"


class _Head(Mixin):
    """A head may hand its input and weight to the loss, in place of logits."""

    transpose_weight = True

    def forward(self: Any, hidden_states: Tensor, tensor_parallel_output: Any = None) -> Any:
        config = self.config
        if config.get("use_fused_head_and_loss_fn", False) or config.sequence_parallel:
            return self._theirs.forward(self, hidden_states, tensor_parallel_output)
        return self._ours.forward(self, hidden_states)


PLAIN_FORWARDS.append(_Head.forward)


@traceable
def _cast_like(out: Any, other: Tensor) -> Any:
    return out if isinstance(out, tuple) else amp.cast(dtype_name(other), out)[0]


class _CastsToWeight(Mixin):
    def forward(self: Any, hidden_states: Tensor, residual: Tensor = None) -> Any:
        return _cast_like(self._ours.forward(self, hidden_states, residual), self.weight)


class _CastsToInput(Mixin):
    def forward(self: Any, x: Tensor, residual: Tensor = None) -> Any:
        x = x[0] if isinstance(x, tuple) else x  # As the stage of a pipeline passes it.
        return _cast_like(self._ours.forward(self, x, residual), x)


def _split_head_reason(layer: Layer) -> str | None:
    return "it is a head that is split across ranks" if layer.vocab_parallel else None


_HEAD = Role(
    (_Head,),
    (TransposedWeight,),
    is_head=True,
    is_transposed=lambda layer: True,
    unsupported_reason=_split_head_reason,
)
LAYERS = (
    Known("paddleformers.nn.lm_head.LMHead", Kind.LINEAR, BareLinear, _HEAD),
    Known("paddleformers.nn.norm.RMSNorm", Kind.NORM, nn.RMSNorm, Role((_CastsToWeight,))),
    *(
        Known(f"{_GEMMA}.{name}", Kind.NORM, nn.ZeroCenteredRMSNorm, Role((_CastsToInput,)))
        for name in ("Gemma3RMSNormPipe", "Gemma3RMSNorm")
    ),
)
