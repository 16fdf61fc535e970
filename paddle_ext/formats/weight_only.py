"""Paddle's int8 and int4 formats. docs/formats.md has their bits."""

from __future__ import annotations

from typing import NamedTuple

from paddle_ext import quant
from paddle_ext._runtime.arrays import Array, on_host
from paddle_ext._runtime.compat import Tensor
from paddle_ext.formats.base import CHUNK, Format, Layout
from paddle_ext.ops.lora import ON_WEIGHT_ONLY, Adapter
from paddle_ext.ops.weight_only import FP8_LAYER, LAYER, is_fp8

_TILE_BYTES = 128


class Quantized(NamedTuple):
    """The two results of `weight_quantize`."""

    quant_weight: Tensor
    weight_scale: Tensor


class WeightOnlyFormat(Format):
    tensors, scale = Quantized, "weight_scale"

    def __init__(self, bits: int) -> None:
        self.algo, self.weight_dtype, self.bits = f"weight_only_int{bits}", f"int{bits}", bits

    def layout(self, k: int, n: int, group_size: int = -1, half: str = "bfloat16") -> Layout:
        if type(group_size) is not int or group_size not in (-1, 64, 128):
            raise ValueError(f"group_size is {group_size!r}; it must be -1, 64 or 128")
        return {
            "quant_weight": ([n * self.bits // 8, k], "int8"),
            "weight_scale": ([n] if group_size < 0 else [-(-k // group_size), n], half),
        }

    def sizes(self, weight: Quantized) -> tuple[int, int]:
        return weight.quant_weight.shape[-1], weight.weight_scale.shape[-1]

    def pack(self, matrix: Tensor, group_size: int = -1) -> Quantized:
        return Quantized(*quant.weight_quantize(matrix, self.algo, None, group_size))

    def unpack(self, weight: Quantized, group_size: int = -1) -> Tensor:
        return quant.weight_dequantize(*weight, self.algo, group_size=group_size)

    def linear(
        self,
        x: Tensor,
        weight: Quantized,
        bias: Tensor,
        group_size: int,
        features: tuple[int, int],
        grad_precision: str | None = None,
        adapter: Adapter | None = None,
    ) -> Tensor:
        inputs = (x, weight.quant_weight, bias, weight.weight_scale)
        attrs, fp8 = (self.weight_dtype, group_size, *features), is_fp8(grad_precision)
        if adapter:
            return ON_WEIGHT_ONLY.run(inputs, (*attrs, fp8), adapter)
        return (FP8_LAYER(inputs, (*attrs, True)) if fp8 else LAYER(inputs, attrs))[0]

    def check_grad_precision(self, precision: str | None) -> None:
        is_fp8(precision)

    def _take_tiles(self, codes: Tensor, across: Array | slice, along: slice) -> Tensor:
        """A tile holds one chunk of 2 or 4 adjacent columns, and tiles run along K first."""

        def take(array: Array) -> Array:
            *stack, _, k = array.shape
            tiles = array.reshape(*stack, -1, k // CHUNK, _TILE_BYTES)[..., across, along, :]
            return tiles.reshape(*stack, -1, tiles.shape[-2] * CHUNK)

        return on_host(codes, take)

    def take_rows(self, weight: Quantized, rows: range, group_size: int = -1) -> Quantized:
        chunks = slice(rows.start // CHUNK, rows.stop // CHUNK)
        groups = slice(rows.start // group_size, -(-rows.stop // group_size))
        return Quantized(
            self._take_tiles(weight.quant_weight, slice(None), chunks),
            on_host(weight.weight_scale, lambda a: a[..., groups, :] if group_size > 0 else a),
        )

    def take_columns(self, weight: Quantized, columns: Array) -> Quantized:
        width = _TILE_BYTES * 8 // self.bits // CHUNK
        return Quantized(
            self._take_tiles(weight.quant_weight, columns[::width] // width, slice(None)),
            on_host(weight.weight_scale, lambda a: a.take(columns, -1)),
        )


INT8, INT4 = WeightOnlyFormat(8), WeightOnlyFormat(4)
