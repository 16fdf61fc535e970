"""A mixture of int2 experts, with its routing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from paddle_ext import _amp, ops
from paddle_ext._dispatch import Tensor, check_tensor, dtype_name, traceable
from paddle_ext.fastdeploy import Experts, Packed, interleave, layout

# What `moe_expert_ffn_wint2` takes after the counts, but for the bias.
_WEIGHTS = [f"{layer}_proj_{name}" for name in ("weight", "scale") for layer in ("up_gate", "down")]
_WEIGHTS += [
    f"{layer}_proj_{name}"
    for layer in ("up_gate", "down")
    for name in ("local_scale", "code_scale", "code_zp")
]


@traceable
def _forward(
    x: Tensor, tensors: dict[str, Tensor], top_k: int, normalize: bool, shuffled: bool
) -> Tensor:
    check_tensor("WintxMoE", "x", x)
    shape, hidden = list(x.shape), tensors["gate_weight"].shape[0]
    if shape[-1:] != [hidden]:
        raise ValueError(f"WintxMoE: x has shape {shape}; its last size must be {hidden}")
    (whole,) = _amp.cast("float32", x)
    tokens, wide = (t if len(shape) == 2 else paddle.reshape(t, [-1, hidden]) for t in (x, whole))
    logits = ops.linear_v2(wide, tensors["gate_weight"])
    if not shuffled:  # Feature 16a + 2b + c of each group moves to 8b + 2a + c.
        tokens = paddle.reshape(
            paddle.transpose(paddle.reshape(wide, [-1, 4, 8, 2]), [0, 2, 1, 3]), [-1, hidden]
        )
    (tokens,) = _amp.cast(dtype_name(tensors["down_proj_scale"]), tokens)

    by_expert, prefix_sum, weights, rows = ops.moe_dispatch(
        tokens, logits, top_k, bias=tensors.get("score_bias"), normalize=normalize
    )
    packed = {name: tensors[name] for name in _WEIGHTS}
    results = ops.moe_expert_ffn_wint2(by_expert, prefix_sum, up_gate_proj_bias=None, **packed)
    (out,) = _amp.cast(dtype_name(x), ops.moe_combine(results, weights, rows))
    if len(shape) == 2:
        return out
    return paddle.reshape(out, shape if shape.count(-1) < 2 else paddle.shape(whole))


class WintxMoE(paddle.nn.Layer):
    """Sums each token's `top_k` experts, weighed by softmax(x @ gate_weight). For inference.

    `gate_weight` is [H, E]. `score_bias` is [E], and shifts the choice but not the weights. With
    `normalize`, a token's weights add up to one. The result has x's dtype.
    """

    def __init__(
        self,
        gate_weight: Tensor,
        experts: Experts,
        top_k: int,
        *,
        score_bias: Tensor | None = None,
        normalize: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(experts, Experts):
            raise TypeError(
                f"WintxMoE: experts is a {type(experts).__name__}; it must be a fastdeploy.Experts"
            )
        self.top_k, self.normalize, self.shuffled = top_k, normalize, experts.shuffled
        up_gate, down = Packed(*experts.up_gate), Packed(*experts.down)
        *count, hidden = down.super_scale.shape
        tensors = {"gate_weight": gate_weight} | (
            {} if score_bias is None else {"score_bias": score_bias}
        )
        for (name, tensor), shape in zip(tensors.items(), [[hidden, *count], count], strict=False):
            check_tensor("WintxMoE", name, tensor)
            if list(tensor.shape) != shape:
                raise ValueError(
                    f"WintxMoE: {name} has shape {list(tensor.shape)}; it must be {shape}"
                )
            self.register_buffer(name, tensor.detach().astype("float32"))

        if not experts.shuffled:
            # Packed rows cannot be shuffled, so each layer's input features are moved instead.
            both = np.argsort(layout.feature_of_row(up_gate.super_scale.shape[-1]))
            up_gate = layout.take_columns(up_gate, both)
        held = [interleave(up_gate.zipped_weight), interleave(down.zipped_weight)]
        held += [up_gate.super_scale, down.super_scale, *up_gate[1:4], *down[1:4]]
        for name, tensor in zip(_WEIGHTS, held, strict=True):
            self.register_buffer(name, tensor)
        self._names = tuple(self._buffers)
        _amp.exempt_from_decorate(self)

    def forward(self, x: Tensor) -> Tensor:
        # `to_static` finds only the tensors that are arguments.
        tensors = {name: getattr(self, name) for name in self._names}
        return _forward(x, tensors, self.top_k, self.normalize, self.shuffled)

    def _apply(self, convert: Callable[..., Tensor], device: Any, dtype: Any, *rest: Any) -> None:
        """`Layer.to` moves the tensors, and must not cast them."""
        super()._apply(convert, device, None, *rest)

    def extra_repr(self) -> str:
        hidden, experts = self.gate_weight.shape
        return f"{hidden}, experts={experts}, top_k={self.top_k}"
