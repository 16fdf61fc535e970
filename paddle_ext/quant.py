"""Conversions between float weights and Paddle's packed int8 and int4 form."""

from __future__ import annotations

from paddle_ext._dispatch import Op, Tensor, traceable

__all__ = ["convert_arch70", "weight_dequantize", "weight_quantize"]

_QUANTIZE = Op("weight_quantize")
_DEQUANTIZE = Op("weight_dequantize")
_CONVERT = Op("convert_arch70")


@traceable
def weight_quantize(
    x: Tensor, algo: str = "weight_only_int8", arch: int | None = None, group_size: int = -1
) -> tuple[Tensor, Tensor]:
    """Pack a float16 or bfloat16 [K, N] weight. Returns (weight, scale).

    The bytes are those of Paddle 3.3.1's CPU quantizer, on every device. `algo` is
    "weight_only_int8" or "weight_only_int4", and `group_size` is -1 (per channel), 64 or 128.
    """
    weight, scale = _QUANTIZE((x,), (algo, 0 if arch is None else arch, group_size))
    return weight, scale


@traceable
def weight_dequantize(
    x: Tensor, scale: Tensor, algo: str = "weight_only_int8", group_size: int = -1
) -> Tensor:
    """The [K, N] weight that a packed one stands for, in the dtype of `scale`."""
    return _DEQUANTIZE((x, scale), (algo, group_size))[0]


@traceable
def convert_arch70(x: Tensor, algo: str = "weight_only_int8") -> Tensor:
    """Repack a weight quantized for arch 70 into the layout of all later ones. Scales stay."""
    return _CONVERT((x,), (algo,))[0]
