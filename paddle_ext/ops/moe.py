"""A mixture of experts on packed weights, step by step. `nn.GroupedExperts` is all steps in one."""

from __future__ import annotations

from paddle_ext._runtime.compat import Tensor, eager_grad_mode, traceable
from paddle_ext._runtime.dispatch import Op, check_tensor

_DISPATCH = Op("moe_dispatch", ("x", "logits"), ("sorted", "weights"))
_FFN = Op("moe_expert_ffn", ("permute_input",), ("output_tensor",))
_INT2_FFN = Op("moe_expert_ffn_wint2", ("permute_input",), ("output_tensor",))
_COMBINE = Op("moe_combine", ("sorted", "weights"))


@traceable
def moe_dispatch(
    x: Tensor, logits: Tensor, top_k: int, *, bias: Tensor | None = None, normalize: bool = True
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Send each row of x to the `top_k` experts with the highest softmax(logits) + bias.

    Returns (sorted, prefix_sum, weights, rows). The first two are `moe_expert_ffn`'s inputs
    and the last two `moe_combine`'s. With `normalize`, a token's weights add up to one.
    """
    by_expert, prefix_sum, weights, rows = _DISPATCH((x, logits, bias), (top_k, normalize))
    return by_expert, prefix_sum, weights, rows


def _check_frozen(op: str, x: Tensor, bias: Tensor | None) -> None:
    is_trained = [not getattr(tensor, "stop_gradient", True) for tensor in (x, bias)]
    if all(is_trained) and eager_grad_mode() is not False:
        raise ValueError(
            f"{op}: up_gate_proj_bias needs a gradient; it must be frozen, "
            "as only permute_input gets one"
        )


def _quant_method_of(weight: Tensor, scale: Tensor) -> str:
    """int4 has half as many rows of bytes as it has scales. The op refuses what fits neither."""
    rows, scales = (list(getattr(tensor, "shape", []))[1:2] for tensor in (weight, scale))
    return "weight_only_int4" if rows and scales == [2 * rows[0]] else "weight_only_int8"


@traceable
def moe_expert_ffn(
    permute_input: Tensor,
    tokens_expert_prefix_sum: Tensor,
    up_gate_proj_weight: Tensor,
    down_proj_weight: Tensor,
    up_gate_proj_bias: Tensor | None = None,
    up_gate_proj_scale: Tensor | None = None,
    down_proj_scale: Tensor | None = None,
    down_proj_in_scale: None = None,
    expert_idx_per_token: Tensor | None = None,
    quant_method: str | None = None,
    used_in_ep_low_latency: bool = False,
) -> Tensor:
    """Each expert's SwiGLU feed-forward layer on its rows, with int8 or int4 weights.

    The weights and scales are those of `weight_quantize`, with one scale a column, stacked. The
    rows are as in `moe_expert_ffn_wint2`. `quant_method` is "weight_only_int8" or
    "weight_only_int4", and by default follows from the shapes. FastDeploy reads
    `down_proj_in_scale` and `expert_idx_per_token` only for formats that we lack.
    """
    if down_proj_in_scale is not None:
        raise ValueError(
            f"moe_expert_ffn: down_proj_in_scale is a {type(down_proj_in_scale).__name__}; "
            "it must be None, as int8 and int4 weights take 16-bit activations"
        )
    if expert_idx_per_token is not None:
        check_tensor("moe_expert_ffn", "expert_idx_per_token", expert_idx_per_token)
    if quant_method is None:
        quant_method = _quant_method_of(up_gate_proj_weight, up_gate_proj_scale)
    inputs = (
        permute_input,
        tokens_expert_prefix_sum,
        up_gate_proj_weight,
        down_proj_weight,
        up_gate_proj_bias,
        up_gate_proj_scale,
        down_proj_scale,
    )
    _check_frozen("moe_expert_ffn", permute_input, up_gate_proj_bias)
    return _FFN(inputs, (quant_method, used_in_ep_low_latency))[0]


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
    _check_frozen("moe_expert_ffn_wint2", permute_input, up_gate_proj_bias)
    return _INT2_FFN(inputs, (used_in_ep_low_latency,))[0]


@traceable
def moe_combine(sorted: Tensor, weights: Tensor, rows: Tensor) -> Tensor:
    """out[token] = the sum over j of weights[token, j] * sorted[rows[token, j]]."""
    return _COMBINE((sorted, weights, rows), ())[0]
