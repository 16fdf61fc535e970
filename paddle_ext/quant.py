"""Conversions between float weights and the packed forms: Paddle's int8 and int4, and 2-bit."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle

from paddle_ext._runtime.compat import Tensor, name_of_dtype, traceable
from paddle_ext._runtime.dispatch import Op

__all__ = ["convert_arch70", "weight_dequantize", "weight_quantize", "winx_zip"]

_Packed = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]

_QUANTIZE = Op("weight_quantize")
_DEQUANTIZE = Op("weight_dequantize")
_ZERO_POINT_DEQUANTIZE = Op("weight_dequantize_zero_point")
_CONVERT = Op("convert_arch70")
_ZIP = {"weight_only_int2": Op("winx_zip_int2"), "weight_only_int2.5": Op("winx_zip_int25")}


@traceable
def weight_quantize(
    x: Tensor, algo: str = "weight_only_int8", arch: int | None = None, group_size: int = -1
) -> tuple[Tensor, Tensor]:
    """Pack a float16 or bfloat16 [K, N] weight. Returns (weight, scale).

    The bytes are those of Paddle 3.3.1's CPU quantizer, on every device. `algo` is
    "weight_only_int8" or "weight_only_int4", and `group_size` is -1 (per channel), 32, 64 or 128.
    """
    weight, scale = _QUANTIZE((x,), (algo, 0 if arch is None else arch, group_size))
    return weight, scale


def _is_float_dtype(dtype: Any) -> bool:
    try:
        return "float" in name_of_dtype(dtype)
    except (TypeError, ValueError):
        return False


@traceable
def weight_dequantize(
    x: Tensor,
    scale: Tensor,
    algo: str = "weight_only_int8",
    out_dtype: Any = None,
    group_size: int = -1,
    *,
    zero_point: Tensor | None = None,
) -> Tensor:
    """The [K, N] weight that a packed one stands for, in the dtype of `scale`.

    Like Paddle 3, this accepts a float `out_dtype` and ignores it. `zero_point` is as in
    `ops.weight_only_linear`.
    """
    if out_dtype is not None and (isinstance(out_dtype, int) or not _is_float_dtype(out_dtype)):
        raise TypeError(
            f"weight_dequantize: out_dtype is {out_dtype!r}; it must be a float dtype. "
            "Give the size of a group as group_size="
        )
    if zero_point is not None:
        return _ZERO_POINT_DEQUANTIZE((x, scale, zero_point), (algo, group_size))[0]
    return _DEQUANTIZE((x, scale), (algo, group_size))[0]


@traceable
def convert_arch70(x: Tensor, algo: str = "weight_only_int8") -> Tensor:
    """Repack a weight quantized for arch 70 into the layout of all later ones. Scales stay."""
    return _CONVERT((x,), (algo,))[0]


def zip_unchecked(weight: Tensor, quant_method: str, importance: Tensor | None) -> _Packed:
    """`winx_zip` without the wait for its check of NaN and Inf."""
    if not isinstance(quant_method, str) or quant_method not in _ZIP:
        raise ValueError(
            f"winx_zip: quant_method is {quant_method!r}; it must be {' or '.join(map(repr, _ZIP))}"
        )
    zipped, *middle, super_scale = _ZIP[quant_method]((weight, importance), ())
    local_scale, code_scale, code_zp = middle or (None, None, None)
    return zipped, local_scale, code_scale, code_zp, super_scale


def _refuse_nan_scales(super_scale: Tensor, importance: Tensor | None) -> None:
    """A kernel cannot raise, so it marks a column that it cannot encode with a NaN scale."""
    marked = np.argwhere(super_scale.numpy().view(np.uint16) & 0x7FFF == 0x7FFF)
    if not len(marked):
        return
    values = np.zeros(0) if importance is None else importance.numpy()
    for row in np.nonzero(~(np.isfinite(values) & (values >= 0)))[0]:
        raise ValueError(
            f"winx_zip: importance[{row}] is {values[row]}; it must be finite and not negative"
        )
    *entry, column = marked[0].tolist()
    where = ", ".join(map(str, [*entry, ":", column]))
    raise ValueError(f"winx_zip: weight[{where}] holds NaN or Inf; it must be finite")


@traceable
def winx_zip(weight: Tensor, quant_method: str, *, importance: Tensor | None = None) -> _Packed:
    """Encode a float16 or bfloat16 [K, N] or [B, K, N]. Returns `winx_unzip`'s five tensors.

    `quant_method` is "weight_only_int2" or "weight_only_int2.5". `importance` is a float32 [K] that
    weighs each row's squared error; the mean square of that input feature is a good choice. NaN and
    Inf raise; in a static graph, which cannot, they give their column a NaN `super_scale`.
    """
    packed = zip_unchecked(weight, quant_method, importance)
    if paddle.in_dynamic_mode():
        _refuse_nan_scales(packed[-1], importance)
    return packed
