"""Paddle's int8 and int4 formats, and the same with zero points. docs/formats.md has their bits."""

from __future__ import annotations

from typing import Any, ClassVar, NamedTuple

import numpy as np

from paddle_ext import quant
from paddle_ext._runtime.arrays import Array, on_host, to_array, to_tensor
from paddle_ext._runtime.compat import Tensor
from paddle_ext.formats.base import CHUNK, Format, Layout, Weight
from paddle_ext.ops.lora import ON_WEIGHT_ONLY, ON_ZERO_POINT, Adapter
from paddle_ext.ops.weight_only import FP8_LAYER, LAYER, ZERO_POINT_LAYER, is_fp8

_TILE_BYTES = 128


class Quantized(NamedTuple):
    """The two results of `weight_quantize`."""

    quant_weight: Tensor
    weight_scale: Tensor


class Asymmetric(NamedTuple):
    """W = (q - zero_point) * weight_scale."""

    quant_weight: Tensor
    weight_scale: Tensor
    zero_point: Tensor


class WeightOnlyFormat(Format):
    tensors: ClassVar[Any] = Quantized
    scale = "weight_scale"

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

    def pack_levels(self, levels: Array) -> Array:
        """`quant_weight`, from the padded [K, N] of signed levels q."""
        (k, n), octets = levels.shape, 16 // self.bits
        codes = levels.astype("int8", copy=False).view("uint8") + np.uint8(1 << self.bits - 1)
        codes = codes.reshape(k // CHUNK, 8 // octets, octets, 8, n // octets, octets)
        codes = codes.transpose(4, 0, 5, 1, 3, 2).ravel()
        codes = codes if self.bits == 8 else codes[0::2] | codes[1::2] << 4
        return codes.view("int8").reshape(n * self.bits // 8, k)

    def from_levels(
        self, levels: Array, scales: Array, zero_points: Array, group_size: int, half: str
    ) -> dict[str, Array]:
        """The format's tensors, from unpadded levels [K, N], and scales and zeros [groups, N]."""
        (k, n), (padded_k, padded_n) = levels.shape, self.padded_sizes(*levels.shape)
        layout, columns = self.layout(padded_k, padded_n, group_size, half), (0, padded_n - n)
        arrays = {"quant_weight": self.pack_levels(np.pad(levels, [(0, padded_k - k), columns]))}
        for key, array in zip(list(layout)[1:], (scales, zero_points), strict=False):
            shape, dtype = layout[key]
            arrays[key] = np.pad(array.astype(dtype), [(0, 0), columns]).reshape(shape)
        return arrays

    def pack(self, matrix: Tensor, group_size: int = -1) -> Weight:
        return Quantized(*quant.weight_quantize(matrix, self.algo, None, group_size))

    def unpack(self, weight: Weight, group_size: int = -1) -> Tensor:
        return quant.weight_dequantize(weight[0], weight[1], self.algo, group_size=group_size)

    def linear(
        self,
        x: Tensor,
        weight: Weight,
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

    def take_rows(self, weight: Weight, rows: range, group_size: int = -1) -> Weight:
        chunks = slice(rows.start // CHUNK, rows.stop // CHUNK)
        groups = slice(rows.start // group_size, -(-rows.stop // group_size))
        return self.tensors(
            self._take_tiles(weight.quant_weight, slice(None), chunks),
            *(on_host(t, lambda a: a[..., groups, :] if group_size > 0 else a) for t in weight[1:]),
        )

    def take_columns(self, weight: Weight, columns: Array) -> Weight:
        width = _TILE_BYTES * 8 // self.bits // CHUNK
        return self.tensors(
            self._take_tiles(weight.quant_weight, columns[::width] // width, slice(None)),
            *(on_host(tensor, lambda a: a.take(columns, -1)) for tensor in weight[1:]),
        )


class ZeroPointFormat(WeightOnlyFormat):
    tensors, has_zero_point = Asymmetric, True

    def layout(self, k: int, n: int, group_size: int = -1, half: str = "bfloat16") -> Layout:
        layout = super().layout(k, n, group_size, half)
        return layout | {"zero_point": (layout[self.scale][0], "int8")}

    def pack(self, matrix: Tensor, group_size: int = -1) -> Asymmetric:
        """Each group's levels span its range, widened to hold 0. NaN and Inf reach the scale."""
        values, lowest = to_array(matrix), -(1 << self.bits - 1)
        shape = self.layout(len(values), values.shape[1], group_size)[self.scale][0]
        levels = np.empty(values.shape, "int8")
        scales, zeros = np.zeros(shape, values.dtype), np.zeros(shape, "int8")
        size = group_size if group_size > 0 else max(len(values), 1)
        for index, first in enumerate(range(0, len(values), size)):
            group = values[first : first + size].astype("float32")
            low, high, steps = group.min(0, initial=0), group.max(0, initial=0), -2 * lowest - 1
            with np.errstate(invalid="ignore"):
                scale = (high / steps - low / steps).astype(values.dtype)
                step = np.where(scale == 0, 1, scale.astype("float32"))
                zero = np.clip(lowest - np.rint(low / step), lowest, ~lowest)
                levels[first : first + size] = np.clip(
                    np.rint(group / step) + zero, lowest, ~lowest
                )
                np.atleast_2d(scales)[index], np.atleast_2d(zeros)[index] = scale, zero
        arrays = self.pack_levels(levels), scales, zeros
        return Asymmetric(*(to_tensor(array, matrix.place) for array in arrays))

    def unpack(self, weight: Asymmetric, group_size: int = -1) -> Tensor:
        codes, scale, zero_point = weight
        return quant.weight_dequantize(
            codes, scale, self.algo, group_size=group_size, zero_point=zero_point
        )

    def linear(
        self,
        x: Tensor,
        weight: Asymmetric,
        bias: Tensor,
        group_size: int,
        features: tuple[int, int],
        grad_precision: str | None = None,
        adapter: Adapter | None = None,
    ) -> Tensor:
        """The gradient has 16 bits, whatever `grad_precision` is."""
        self.check_grad_precision(grad_precision)
        inputs = (x, weight.quant_weight, bias, weight.weight_scale, weight.zero_point)
        attrs = (self.weight_dtype, group_size, *features)
        if adapter:
            return ON_ZERO_POINT.run(inputs, attrs, adapter)
        return ZERO_POINT_LAYER(inputs, attrs)[0]


INT8, INT4 = WeightOnlyFormat(8), WeightOnlyFormat(4)
WITH_ZERO_POINT = {kind.algo: kind for kind in map(ZeroPointFormat, (8, 4))}
