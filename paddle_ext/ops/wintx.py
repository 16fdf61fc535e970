"""FastDeploy's 2-bit weight formats."""

from __future__ import annotations

from paddle_ext._runtime.compat import Tensor, traceable
from paddle_ext._runtime.dispatch import GradientOp, Op

_UNZIP = Op("winx_unzip")
_LINEAR = Op("wintx_linear", ("x", "bias"))
LAYER = Op("wintx_layer", _LINEAR.gradients)
_GRAD = GradientOp("wintx_linear_backward", ("x",))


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


@traceable
def wintx_linear(
    x: Tensor,
    zipped_weight: Tensor,
    local_scale: Tensor | None,
    code_scale: Tensor | None,
    code_zp: Tensor | None,
    super_scale: Tensor,
    quant_method: str,
    *,
    bias: Tensor | None = None,
) -> Tensor:
    """x[..., K] @ W + bias, where W is what `winx_unzip` makes of one matrix.

    x and bias have gradients; the weight's tensors have none.
    """
    inputs = (x, zipped_weight, local_scale, code_scale, code_zp, super_scale, bias)
    return _LINEAR(inputs, (quant_method,))[0]


@traceable
def wintx_linear_grad(
    x: Tensor,
    zipped_weight: Tensor,
    local_scale: Tensor | None,
    code_scale: Tensor | None,
    code_zp: Tensor | None,
    super_scale: Tensor,
    out_grad: Tensor,
    quant_method: str,
) -> Tensor:
    """Returns x_grad = out_grad @ W^T. The values of x are not read."""
    inputs = (x, zipped_weight, local_scale, code_scale, code_zp, super_scale, out_grad)
    return _GRAD(inputs, (quant_method,), None)[0]
