"""Every op's cases, stated once for `check`, the tests and the benchmark.

A family is a subclass of `Family`: a few ops that are run together, such as a forward and its
gradient. An instance is one case, with its sizes and options. The defaults make a small, typical
one. The first field is the batch size.
"""

from paddle_ext.check.families.asymmetric import Permute, ZeroPoint
from paddle_ext.check.families.base import Family
from paddle_ext.check.families.grouped_experts import GroupedExperts
from paddle_ext.check.families.layers import GatedMlp, HeadLoss, Siblings
from paddle_ext.check.families.linear import Linear, ParamGradAdd
from paddle_ext.check.families.lora import Lora
from paddle_ext.check.families.moe import Experts, Routing, WeightOnlyExperts
from paddle_ext.check.families.norms import FusedNorm, LayerNorm
from paddle_ext.check.families.padded_layer import PaddedLayer
from paddle_ext.check.families.rank_attention import RankAttention
from paddle_ext.check.families.weight_only import Fp8Grad, Packing, WeightOnly
from paddle_ext.check.families.wintx import Unzip, WintxLinear, Zip

__all__ = [
    "Experts",
    "Family",
    "Fp8Grad",
    "FusedNorm",
    "GatedMlp",
    "GroupedExperts",
    "HeadLoss",
    "LayerNorm",
    "Linear",
    "Lora",
    "Packing",
    "PaddedLayer",
    "ParamGradAdd",
    "Permute",
    "RankAttention",
    "Routing",
    "Siblings",
    "Unzip",
    "WeightOnly",
    "WeightOnlyExperts",
    "WintxLinear",
    "ZeroPoint",
    "Zip",
]
