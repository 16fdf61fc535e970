"""A mixture of packed experts, with its routing."""

from __future__ import annotations

from collections.abc import Sequence

import paddle

from paddle_ext import ops
from paddle_ext._runtime import amp
from paddle_ext._runtime.compat import Tensor, traceable
from paddle_ext._runtime.dispatch import check_tensor, dtype_name
from paddle_ext.formats import INT2
from paddle_ext.formats.experts import LAYERS, Experts, as_shuffled, ffn
from paddle_ext.nn.experts import GroupedExperts


@traceable
def _route(
    x: Tensor, tensors: dict[str, Tensor], top_k: int, normalize: bool, shuffles: bool, dtype: str
) -> tuple[Tensor, ...]:
    """The tokens as the experts read them, and `moe_dispatch`'s results."""
    shape, hidden = list(x.shape), tensors["gate_weight"].shape[0]
    if shape[-1:] != [hidden]:
        raise ValueError(f"WintxMoE: x has shape {shape}; its last size must be {hidden}")
    (whole,) = amp.cast("float32", x)
    tokens, wide = (t if len(shape) == 2 else paddle.reshape(t, [-1, hidden]) for t in (x, whole))
    logits = ops.linear_v2(wide, tensors["gate_weight"])
    if shuffles:  # Feature 16a + 2b + c of each group moves to 8b + 2a + c.
        tokens = paddle.reshape(
            paddle.transpose(paddle.reshape(wide, [-1, 4, 8, 2]), [0, 2, 1, 3]), [-1, hidden]
        )
    (tokens,) = amp.cast(dtype, tokens)
    bias = tensors.get("score_bias")
    return tokens, *ops.moe_dispatch(tokens, logits, top_k, bias=bias, normalize=normalize)


@traceable
def _shaped_like(x: Tensor, out: Tensor) -> Tensor:
    (out,), shape = amp.cast(dtype_name(x), out), list(x.shape)
    if len(shape) == 2:
        return out
    return paddle.reshape(
        out, shape if shape.count(-1) < 2 else paddle.shape(*amp.cast("float32", x))
    )


@traceable
def _without_adapters(algo: str, tensors: dict[str, Tensor], routed: Sequence[Tensor]) -> Tensor:
    """On kernels that never store gate and up, and that are quickest for a few tokens."""
    by_expert, prefix_sum, weights, rows = routed
    packed = {name: tensor for name, tensor in tensors.items() if name.startswith(LAYERS)}
    for name in ("up_gate_proj_scale", "down_proj_scale"):
        (packed[name],) = amp.cast(dtype_name(by_expert), packed[name])
    return ops.moe_combine(ffn(algo, by_expert, prefix_sum, **packed), weights, rows)


@traceable
def _gemm_dtype(x: Tensor, half: str) -> str:
    check_tensor("WintxMoE", "x", x)
    return half if dtype_name(x) == "float16" else "bfloat16"


def _router_tensor(name: str, tensor: Tensor, shape: list[int], *others: list[int]) -> Tensor:
    """`tensor` as float32 of this shape. It may come in one of the `others`."""
    check_tensor("WintxMoE", name, tensor)
    if list(tensor.shape) not in (shape, *others):
        needed = " or ".join(map(str, (shape, *others)))
        raise ValueError(f"WintxMoE: {name} has shape {list(tensor.shape)}; it must be {needed}")
    return tensor.detach().astype("float32").reshape(shape)


class WintxMoE(GroupedExperts):
    """Sums each token's `top_k` experts, weighed by softmax(x @ gate_weight), a frozen router.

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
        shuffles = isinstance(experts, Experts) and experts.algo == INT2.algo
        super().__init__(as_shuffled(experts) if shuffles else experts)
        self.top_k, self.normalize = top_k, normalize
        self.algo, self.shuffled = experts.algo, experts.shuffled
        self._half = dtype_name(self.down_proj_scale)
        *count, hidden = self.down_proj_scale.shape
        tensors = {"gate_weight": _router_tensor("gate_weight", gate_weight, [hidden, *count])}
        if score_bias is not None:
            tensors["score_bias"] = _router_tensor("score_bias", score_bias, count, [1, *count])
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)
        self._router = tuple(tensors)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        has_only_stacks = bool(self.quant_configs) and not self.adapter_settings
        names = list(self._router)
        for layer in LAYERS if has_only_stacks else ():
            names += self._described[layer][0]
        # `to_static` finds only the tensors that are arguments.
        tensors = {name: getattr(self, name) for name in names}
        shuffles, dtype = self.interleaved and not self.shuffled, _gemm_dtype(x, self._half)
        tokens, *routed = _route(x, tensors, self.top_k, self.normalize, shuffles, dtype)
        if has_only_stacks:
            return _shaped_like(x, _without_adapters(self.algo, tensors, routed))
        _, prefix_sum, weights, rows = routed
        ids = paddle.searchsorted(prefix_sum, rows.astype("int64"), right=True)
        return _shaped_like(x, self._mix(tokens, ids, weights))

    def extra_repr(self) -> str:
        hidden, experts = self.gate_weight.shape
        return f"{hidden}, experts={experts}, top_k={self.top_k}"
