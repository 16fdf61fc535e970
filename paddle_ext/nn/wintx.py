"""A linear layer on a frozen 2-bit weight."""

from __future__ import annotations

from collections.abc import Mapping

from paddle_ext import ops, quant
from paddle_ext._dispatch import Tensor, check_tensor
from paddle_ext.fastdeploy.layout import ROWS_PER_GROUP, Packed, packed_specs
from paddle_ext.nn.quantized import Layout, QuantizedLinear


def _in_order(packed: Mapping[str, Tensor]) -> Packed:
    return Packed(*map(packed.get, Packed._fields))


class WintxLinear(QuantizedLinear):
    """x @ W + bias, from the five results of `winx_zip(W)` or a checkpoint's plain tensors."""

    ALGOS, MULTIPLES, SCALE = tuple(ROWS_PER_GROUP), (64, 16), "super_scale"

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
        for name in self.layout(0, 0, algo, group_size):
            check_tensor("WintxLinear", name, packed[name])
        if len(zipped_weight.shape) != 2:
            raise ValueError(
                f"WintxLinear: zipped_weight has shape {list(zipped_weight.shape)}; it must be 2-D"
            )
        rows, columns = zipped_weight.shape
        k = rows // ROWS_PER_GROUP[algo] * 64 if in_features is None else in_features
        n = columns if out_features is None else out_features
        super().__init__(packed, bias, algo, group_size, k, n)

    @classmethod
    def _layout(cls, k: int, n: int, algo: str, group_size: int, half: str) -> Layout:
        if type(group_size) is not int or group_size not in (-1, 64):
            raise ValueError(
                f"group_size is {group_size!r}; it must be -1 or 64, as {algo} has groups of 64"
            )
        return packed_specs(k, n, algo, half)

    @classmethod
    def _pack(cls, weight: Tensor, algo: str, group_size: int) -> dict[str, Tensor]:
        return Packed(*quant.winx_zip(weight, algo))._asdict()

    def _unpack(self) -> Tensor:
        return ops.winx_unzip(*_in_order(self.packed()), self.algo)

    def _multiply(self, x: Tensor, bias: Tensor | None, packed: Mapping[str, Tensor]) -> Tensor:
        return ops.wintx_linear(x, *_in_order(packed), self.algo, bias=bias)
