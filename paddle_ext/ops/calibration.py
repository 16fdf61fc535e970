"""The op behind calibration. `quantize(..., calibration=)` is the way to call it."""

from __future__ import annotations

from paddle_ext._runtime.compat import Tensor
from paddle_ext._runtime.dispatch import Op

_LEVELS = Op("gptq_levels")


def gptq_levels(
    weight: Tensor,
    feedback: Tensor,
    importance: Tensor,
    order: Tensor,
    weight_dtype: str,
    group_size: int,
    zero_point: bool,
    half: str,
) -> list[Tensor]:
    """The levels, scales and zero points that custom_ops/calibration/gptq.h defines."""
    inputs = (weight, feedback, importance, order)
    return _LEVELS(inputs, (weight_dtype, group_size, zero_point, half))
