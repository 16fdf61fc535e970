"""Layer norm and RMS norm."""

from __future__ import annotations

from collections.abc import Sequence

from paddle_ext._runtime.compat import Tensor, flag_reader, traceable
from paddle_ext._runtime.dispatch import GradientOp, Op

LAYER_NORM = Op("layer_norm", ("x", "scale", "bias"))
ADD_LAYER_NORM = Op("add_layer_norm", ("x", "residual", "scale", "bias"), ("out", "sum"))
RMS_NORM = Op("rms_norm", ("x", "scale"))
ADD_RMS_NORM = Op("add_rms_norm", ("x", "residual", "scale"), ("out", "sum"))
_GRAD = GradientOp("layer_norm_backward", LAYER_NORM.gradients)


_wants_fast = flag_reader("FLAGS_use_apex_layer_norm_kernel")
_wants_generic = flag_reader("FLAGS_use_accuracy_compatible_kernel")


def resolve_variant(variant: str | None) -> str:
    if variant is not None:
        return variant
    return "fast" if _wants_fast() else "generic" if _wants_generic() else "auto"


@traceable
def layer_norm(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    begin_norm_axis: int = 1,
    *,
    variant: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalize x over its axes from `begin_norm_axis` on. Returns (out, mean, variance).

    `scale` and `bias` are 1-D, of x's dtype or float32 for 16-bit x. `variant` picks the GPU
    kernel: "auto", "fast" or "generic"; None follows Paddle's flags.
    """
    attrs = (epsilon, begin_norm_axis, resolve_variant(variant))
    out, mean, variance = LAYER_NORM((x, scale, bias), attrs)
    return out, mean, variance


@traceable
def layer_norm_grad(
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    out_grad: Tensor,
    epsilon: float = 1e-5,
    begin_norm_axis: int = 1,
    *,
    variant: str | None = None,
    variance_is_rstd: bool = False,
    wanted: Sequence[str] | None = None,
) -> tuple[Tensor, ...]:
    """Returns (x_grad, scale_grad, bias_grad), with None for an absent input.

    `wanted` limits the work to some of "x", "scale" and "bias". `variance_is_rstd` says that
    `variance` holds 1 / sqrt(variance + epsilon), as it does on one of upstream's paths.
    """
    attrs = (epsilon, begin_norm_axis, resolve_variant(variant), variance_is_rstd)
    return _GRAD((x, scale, bias, mean, variance, out_grad), attrs, wanted)
