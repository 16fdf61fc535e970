"""Layers on top of `paddle_ext.functional`."""

from paddle_ext.nn.dense import LayerNorm, Linear, RMSNorm, ZeroCenteredRMSNorm
from paddle_ext.nn.experts import GroupedExperts
from paddle_ext.nn.fused import GatedMLP, linear_cross_entropy, project
from paddle_ext.nn.lora import LoRALinear
from paddle_ext.nn.moe import WintxMoE
from paddle_ext.nn.quantized import QuantizedLinear
from paddle_ext.nn.rank import RankAttention, build_rank_offset
from paddle_ext.nn.weight_only import WeightOnlyLinear
from paddle_ext.nn.wintx import WintxLinear

__all__ = [
    "GatedMLP",
    "GroupedExperts",
    "LayerNorm",
    "Linear",
    "LoRALinear",
    "QuantizedLinear",
    "RMSNorm",
    "RankAttention",
    "WeightOnlyLinear",
    "WintxLinear",
    "WintxMoE",
    "ZeroCenteredRMSNorm",
    "build_rank_offset",
    "linear_cross_entropy",
    "project",
]
