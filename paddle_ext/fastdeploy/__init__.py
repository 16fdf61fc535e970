"""FastDeploy's ops under its own names, and its weight layouts and checkpoints."""

from paddle_ext._runtime.loading import register_fastdeploy_names as register_ops
from paddle_ext.fastdeploy.converting import quantize_experts
from paddle_ext.fastdeploy.experts import load_experts
from paddle_ext.formats.expert_layout import deinterleave, interleave, shuffle_rows, unshuffle_rows
from paddle_ext.formats.experts import Experts, encode_experts, split_columns, split_rows
from paddle_ext.formats.two_bit import Packed
from paddle_ext.formats.weight_only import Quantized
from paddle_ext.ops import moe_expert_ffn, moe_expert_ffn_wint2, winx_unzip

static_op_moe_expert_ffn_wint2 = moe_expert_ffn_wint2
static_op_winx_unzip = winx_unzip

__all__ = [
    "Experts",
    "Packed",
    "Quantized",
    "deinterleave",
    "encode_experts",
    "interleave",
    "load_experts",
    "moe_expert_ffn",
    "moe_expert_ffn_wint2",
    "quantize_experts",
    "register_ops",
    "shuffle_rows",
    "split_columns",
    "split_rows",
    "static_op_moe_expert_ffn_wint2",
    "static_op_winx_unzip",
    "unshuffle_rows",
    "winx_unzip",
]
