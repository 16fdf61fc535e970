"""FastDeploy's 2-bit weight formats."""

from __future__ import annotations

from paddle_ext._dispatch import Op, Tensor, traceable

_UNZIP = Op("winx_unzip")


@traceable
def winx_unzip(
    zipped_weight: Tensor,
    local_scale: Tensor | None,
    code_scale: Tensor | None,
    code_zp: Tensor | None,
    super_scale: Tensor,
    quant_method: str,
) -> Tensor:
    """Decode "weight_only_int2" or "weight_only_int2.5" into [B, K, N] of super_scale's dtype.

    A 2-D `zipped_weight` gives [K, N]. int2.5 ignores the three middle tensors.
    """
    inputs = (zipped_weight, local_scale, code_scale, code_zp, super_scale)
    return _UNZIP(inputs, (quant_method,))[0]
