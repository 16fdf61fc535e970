"""A mixture of packed experts, with its routing."""

from __future__ import annotations

import paddle

from paddle_ext import ops
from paddle_ext._runtime import amp
from paddle_ext._runtime.compat import PackedLayer, Tensor, traceable
from paddle_ext._runtime.dispatch import check_tensor, dtype_name
from paddle_ext.formats import INT2
from paddle_ext.formats.experts import LAYERS, Experts, ffn, ffn_tensors


@traceable
def _forward(
    x: Tensor, tensors: dict[str, Tensor], top_k: int, normalize: bool, algo: str, shuffled: bool
) -> Tensor:
    check_tensor("WintxMoE", "x", x)
    shape, hidden = list(x.shape), tensors["gate_weight"].shape[0]
    if shape[-1:] != [hidden]:
        raise ValueError(f"WintxMoE: x has shape {shape}; its last size must be {hidden}")
    (whole,) = amp.cast("float32", x)
    tokens, wide = (t if len(shape) == 2 else paddle.reshape(t, [-1, hidden]) for t in (x, whole))
    logits = ops.linear_v2(wide, tensors["gate_weight"])
    if (
        algo == INT2.algo and not shuffled
    ):  # Feature 16a + 2b + c of each group moves to 8b + 2a + c.
        tokens = paddle.reshape(
            paddle.transpose(paddle.reshape(wide, [-1, 4, 8, 2]), [0, 2, 1, 3]), [-1, hidden]
        )
    dtype = amp.gemm_dtype(dtype_name(x), tensors["down_proj_scale"])
    (tokens,) = amp.cast(dtype, tokens)

    by_expert, prefix_sum, weights, rows = ops.moe_dispatch(
        tokens, logits, top_k, bias=tensors.get("score_bias"), normalize=normalize
    )
    packed = {name: tensor for name, tensor in tensors.items() if name.startswith(LAYERS)}
    for name in ("up_gate_proj_scale", "down_proj_scale"):
        (packed[name],) = amp.cast(dtype, packed[name])
    results = ffn(algo, by_expert, prefix_sum, **packed)
    (out,) = amp.cast(dtype_name(x), ops.moe_combine(results, weights, rows))
    if len(shape) == 2:
        return out
    return paddle.reshape(out, shape if shape.count(-1) < 2 else paddle.shape(whole))


def _router_tensor(name: str, tensor: Tensor, shape: list[int], *others: list[int]) -> Tensor:
    """`tensor` as float32 of this shape. It may come in one of the `others`."""
    check_tensor("WintxMoE", name, tensor)
    if list(tensor.shape) not in (shape, *others):
        needed = " or ".join(map(str, (shape, *others)))
        raise ValueError(f"WintxMoE: {name} has shape {list(tensor.shape)}; it must be {needed}")
    return tensor.detach().astype("float32").reshape(shape)


class WintxMoE(PackedLayer):
    """Sums each token's `top_k` experts, weighed by softmax(x @ gate_weight). For inference.

    The experts are int2, int4 or int8. `gate_weight` is [H, E]. `score_bias` is [E] or [1, E], and
    shifts the choice but not the weights. With `normalize`, a token's weights add up to one. The
    result has x's dtype. The experts run in fp16 if both x and their scales are fp16, and otherwise
    in bf16.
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
        self.top_k, self.normalize = top_k, normalize
        self.algo, self.shuffled = experts.algo, experts.shuffled
        packed = ffn_tensors(experts)
        *count, hidden = packed["down_proj_scale"].shape
        tensors = {"gate_weight": _router_tensor("gate_weight", gate_weight, [hidden, *count])}
        if score_bias is not None:
            tensors["score_bias"] = _router_tensor("score_bias", score_bias, count, [1, *count])
        for name, tensor in (tensors | packed).items():
            self.register_buffer(name, tensor)
        self._names = (*tensors, *packed)

    def forward(self, x: Tensor) -> Tensor:
        # `to_static` finds only the tensors that are arguments.
        tensors = {name: getattr(self, name) for name in self._names}
        return _forward(x, tensors, self.top_k, self.normalize, self.algo, self.shuffled)

    def extra_repr(self) -> str:
        hidden, experts = self.gate_weight.shape
        return f"{hidden}, experts={experts}, top_k={self.top_k}"
