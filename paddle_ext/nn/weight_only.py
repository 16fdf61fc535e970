"""A linear layer on a frozen int8 or int4 weight."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import paddle
from paddle.base.framework import EagerParamBase

from paddle_ext import ops, quant
from paddle_ext._dispatch import Tensor, check_tensor
from paddle_ext.nn.quantized import Layout, QuantizedLinear

_BITS = {"weight_only_int8": 8, "weight_only_int4": 4}


class WeightOnlyLinear(QuantizedLinear):
    """x @ W + bias, from the two results of `weight_quantize(W)`, ours or Paddle's."""

    ALGOS, MULTIPLES, SCALE = tuple(_BITS), (64, 16), "weight_scale"

    def __init__(
        self,
        quant_weight: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None = None,
        algo: str = "weight_only_int8",
        group_size: int = -1,
        *,
        in_features: int | None = None,
        out_features: int | None = None,
    ) -> None:
        packed = {"quant_weight": quant_weight, "weight_scale": weight_scale}
        for name, tensor in packed.items():
            check_tensor("WeightOnlyLinear", name, tensor)
        k = quant_weight.shape[-1] if in_features is None else in_features
        n = weight_scale.shape[-1] if out_features is None else out_features
        super().__init__(packed, bias, algo, group_size, k, n)

    @classmethod
    def _layout(cls, k: int, n: int, algo: str, group_size: int, half: str) -> Layout:
        if type(group_size) is not int or group_size not in (-1, 64, 128):
            raise ValueError(f"group_size is {group_size!r}; it must be -1, 64 or 128")
        return {
            "quant_weight": ([n * _BITS[algo] // 8, k], "int8"),
            "weight_scale": ([n] if group_size < 0 else [-(-k // group_size), n], half),
        }

    @classmethod
    def _pack(cls, weight: Tensor, algo: str, group_size: int) -> dict[str, Tensor]:
        packed, scale = quant.weight_quantize(weight, algo, None, group_size)
        return {"quant_weight": packed, "weight_scale": scale}

    def _unpack(self) -> Tensor:
        return quant.weight_dequantize(
            self.quant_weight, self.weight_scale, self.algo, self.group_size
        )

    def _multiply(self, x: Tensor, bias: Tensor | None, packed: Mapping[str, Tensor]) -> Tensor:
        (weight, scale), dtype = packed.values(), self.algo.removeprefix("weight_only_")
        return ops.weight_only_linear(x, weight, bias, scale, dtype, None, self.group_size)

    def split(self, count: int, axis: int) -> list[WeightOnlyLinear]:
        """Shards of W for tensor parallelism, as even as whole tiles and groups allow.

        Row shards (`axis` 0) take consecutive parts of x, and their results add up; the first has
        the bias. Column shards (`axis` 1) each take x, and give consecutive parts of the result.
        """
        if axis not in (0, 1):
            raise ValueError(f"split: axis is {axis!r}; it must be 0 (rows) or 1 (columns)")
        sizes = self.in_features, self.out_features
        step = 16 if axis else max(64, self.group_size)
        steps = -(-sizes[axis] // step)
        if not isinstance(count, int) or not 1 <= count <= steps:
            raise ValueError(
                f"split: count is {count!r}; it must be from 1 to {steps}, "
                f"as a shard takes whole steps of {step} from {sizes[axis]}"
            )
        bounds = [min(steps * i // count * step, sizes[axis]) for i in range(count + 1)]
        whole = (0, sizes[1 - axis])
        return [
            self._part(*((whole, part) if axis else (part, whole)))
            for part in itertools.pairwise(bounds)
        ]

    def _part(self, rows: tuple[int, int], columns: tuple[int, int]) -> WeightOnlyLinear:
        (k0, k1), (n0, n1), group = rows, columns, self.group_size
        k_end, n_end = self.padded_sizes(k1, n1)
        # A tile is 128 bytes: 64 rows of 2 or 4 columns (docs/formats.md).
        width = 16 // _BITS[self.algo]
        tiles = self.quant_weight.numpy().reshape(-1, self.quant_weight.shape[1] // 64, 128)
        codes = tiles[n0 // width : n_end // width, k0 // 64 : k_end // 64].reshape(-1, k_end - k0)
        scale = self.weight_scale.numpy()[..., n0:n_end]
        scale = scale[k0 // group : -(-k_end // group)] if group > 0 else scale

        def tensor(array: Any) -> Tensor:
            return paddle.to_tensor(array.copy(), place=self.quant_weight.place)

        bias = None if self.bias is None or k0 else tensor(self.bias.numpy()[n0:n1])
        if bias is not None and isinstance(self.bias, EagerParamBase):
            bias = EagerParamBase.from_tensor(bias, trainable=not self.bias.stop_gradient)
        return WeightOnlyLinear(
            tensor(codes),
            tensor(scale),
            bias,
            self.algo,
            group,
            in_features=k1 - k0,
            out_features=n1 - n0,
        )
