"""The ops, with upstream's arguments in upstream's order. Further options are keyword-only."""

from paddle_ext.ops.linear import linear_param_grad_add, linear_v2, linear_v2_grad
from paddle_ext.ops.moe import moe_combine, moe_dispatch, moe_expert_ffn, moe_expert_ffn_wint2
from paddle_ext.ops.norm import layer_norm, layer_norm_grad
from paddle_ext.ops.rank import rank_attention, rank_attention_grad
from paddle_ext.ops.weight_only import weight_only_linear, weight_only_linear_grad
from paddle_ext.ops.wintx import wintx_linear, wintx_linear_grad, winx_unzip

__all__ = [
    "layer_norm",
    "layer_norm_grad",
    "linear_param_grad_add",
    "linear_v2",
    "linear_v2_grad",
    "moe_combine",
    "moe_dispatch",
    "moe_expert_ffn",
    "moe_expert_ffn_wint2",
    "rank_attention",
    "rank_attention_grad",
    "weight_only_linear",
    "weight_only_linear_grad",
    "wintx_linear",
    "wintx_linear_grad",
    "winx_unzip",
]
