"""Chooses int8 or int4 levels that keep a layer's outputs (custom_ops/calibration/gptq.h)."""

from __future__ import annotations

from paddle_ext._runtime.compat import Tensor
from paddle_ext.formats.weight_only import Levels, WeightOnlyFormat
from paddle_ext.models.quantization.hessians import Factors
from paddle_ext.ops.calibration import gptq_levels


def choose_levels(weight: Tensor, factors: Factors, kind: WeightOnlyFormat, half: str) -> Levels:
    """For a float32 [K, N], on its device. The scales are values of the dtype `half`."""
    order, inverse_order, root, _ = factors
    pivots = root.diagonal()
    feedback, importance = (root / pivots).t(), pivots.square().index_select(inverse_order)
    settings = kind.weight_dtype, kind.group_size, kind.has_zero_point, half
    found = gptq_levels(weight, feedback, importance, order.astype("int32"), *settings)
    return Levels(*(tensor.numpy() for tensor in found))
