"""A linear layer on a frozen 2-bit weight."""

from __future__ import annotations

from paddle_ext._runtime.compat import Tensor
from paddle_ext.formats import QuantConfig
from paddle_ext.formats.two_bit import Packed, TwoBitFormat
from paddle_ext.nn.quantized import QuantizedLinear


class WintxLinear(QuantizedLinear):
    """x @ W + bias, from the five results of `winx_zip(W)` or a checkpoint's plain tensors."""

    FAMILY = TwoBitFormat

    def __init__(
        self,
        zipped_weight: Tensor,
        local_scale: Tensor | None = None,
        code_scale: Tensor | None = None,
        code_zp: Tensor | None = None,
        super_scale: Tensor = None,
        bias: Tensor | None = None,
        algo: str = "weight_only_int2",
        group_size: int = -1,
        *,
        in_features: int | None = None,
        out_features: int | None = None,
    ) -> None:
        packed = Packed(zipped_weight, local_scale, code_scale, code_zp, super_scale)._asdict()
        super().__init__(packed, bias, QuantConfig(algo, group_size), in_features, out_features)
