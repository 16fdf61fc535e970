"""A mixture of experts on int2 weights. These ops are for inference, and have no gradients."""

from __future__ import annotations

from paddle_ext._dispatch import Op, Tensor, traceable

_DISPATCH = Op("moe_dispatch")
_FFN = Op("moe_expert_ffn_wint2")
_COMBINE = Op("moe_combine")


@traceable
def moe_dispatch(
    x: Tensor, logits: Tensor, top_k: int, *, bias: Tensor | None = None, normalize: bool = True
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Send each row of x to the `top_k` experts with the highest softmax(logits) + bias.

    Returns (sorted, prefix_sum, weights, rows). The first two are `moe_expert_ffn_wint2`'s inputs
    and the last two `moe_combine`'s. With `normalize`, a token's weights add up to one.
    """
    by_expert, prefix_sum, weights, rows = _DISPATCH((x, logits, bias), (top_k, normalize))
    return by_expert, prefix_sum, weights, rows


@traceable
def moe_expert_ffn_wint2(
    permute_input: Tensor,
    tokens_expert_prefix_sum: Tensor,
    up_gate_proj_weight: Tensor,
    down_proj_weight: Tensor,
    up_gate_proj_bias: Tensor | None,
    up_gate_proj_scale: Tensor,
    down_proj_scale: Tensor,
    up_gate_proj_local_scale: Tensor,
    up_gate_proj_code_scale: Tensor,
    up_gate_proj_code_zp: Tensor,
    down_proj_local_scale: Tensor,
    down_proj_code_scale: Tensor,
    down_proj_code_zp: Tensor,
    used_in_ep_low_latency: bool = False,
) -> Tensor:
    """Each expert's SwiGLU feed-forward layer on its rows, from FastDeploy's load-time layout.

    The input is [rows, H] with an inclusive prefix sum of the experts' rows; or, in the low-latency
    form, [E, max_tokens, H] with their counts. Rows of no expert come out as zeros.
    """
    inputs = (
        permute_input,
        tokens_expert_prefix_sum,
        up_gate_proj_weight,
        down_proj_weight,
        up_gate_proj_bias,
        up_gate_proj_scale,
        down_proj_scale,
        up_gate_proj_local_scale,
        up_gate_proj_code_scale,
        up_gate_proj_code_zp,
        down_proj_local_scale,
        down_proj_code_scale,
        down_proj_code_zp,
    )
    return _FFN(inputs, (used_in_ep_low_latency,))[0]


@traceable
def moe_combine(sorted: Tensor, weights: Tensor, rows: Tensor) -> Tensor:
    """out[token] = the sum over j of weights[token, j] * sorted[rows[token, j]]."""
    return _COMBINE((sorted, weights, rows), ())[0]
