"""Paddle's int8 and int4 formats, and the same with zero points. docs/formats.md has their bits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from paddle_ext import quant
from paddle_ext._runtime.arrays import Array, concatenate, on_host, to_array, to_tensor
from paddle_ext._runtime.compat import Tensor
from paddle_ext.formats.base import CHUNK, Format, Layout, Weight
from paddle_ext.ops.lora import ON_WEIGHT_ONLY, ON_ZERO_POINT, Adapter
from paddle_ext.ops.weight_only import FP8_LAYER, LAYER, ZERO_POINT_LAYER, is_fp8

GROUP_SIZES = (128, 64, 32)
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


class Levels(NamedTuple):
    """A weight that is not packed: the int8 q [K, N], and scales and zero points [groups, N]."""

    levels: Array
    scales: Array
    zero_points: Array

    def mirrored(self, where: Array, rows_per_group: int) -> Levels:
        """The same weight, with the other sign of each scale that `where` marks.

        ~q is -1 - q, which maps the levels onto themselves, and (q - z) * s = (~q - ~z) * -s.
        """
        mask = -where.astype("int8")
        levels = self.levels ^ mask.repeat(rows_per_group, 0)[: len(self.levels)]
        return Levels(levels, np.where(where, -self.scales, self.scales), self.zero_points ^ mask)


@dataclass(frozen=True)
class WeightOnlyFormat(Format):
    bits: int = 8

    tensors: ClassVar[Any] = Quantized
    scale = "weight_scale"

    def __post_init__(self) -> None:
        if self.group_size not in (-1, *GROUP_SIZES):
            raise ValueError(f"group_size is {self.group_size}; it must be -1, 32, 64 or 128")

    @property
    def file_version(self) -> int:
        return 3 if self.group_size == 32 else 2 if self.has_zero_point else 1

    @property
    def weight_dtype(self) -> str:
        return f"int{self.bits}"

    @property
    def limits(self) -> tuple[int, int]:
        """The lowest and the highest level."""
        return -(1 << self.bits - 1), (1 << self.bits - 1) - 1

    def rows_per_group(self, k: int) -> int:
        return self.group_size if self.group_size > 0 else max(k, 1)

    def layout(self, k: int, n: int, half: str = "bfloat16") -> Layout:
        return {
            "quant_weight": ([n * self.bits // 8, k], "int8"),
            "weight_scale": ([n] if self.group_size < 0 else [-(-k // self.group_size), n], half),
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

    def to_levels(self, weight: Weight) -> Levels:
        """Undoes `from_levels`, but for the padding."""
        (k, n), octets = self.sizes(weight), 16 // self.bits
        codes = to_array(weight.quant_weight).view("uint8")
        codes = codes if self.bits == 8 else np.stack([codes & 15, codes >> 4], -1)
        codes = codes.reshape(n // octets, k // CHUNK, octets, 8 // octets, 8, octets)
        levels = codes.transpose(1, 3, 5, 4, 0, 2).reshape(k, n) - np.uint8(1 << self.bits - 1)
        scales, *zeros = (np.atleast_2d(to_array(tensor)) for tensor in weight[1:])
        return Levels(levels.view("int8"), scales, *(zeros or [np.zeros(scales.shape, "int8")]))

    def from_levels(self, weight: Levels, half: str) -> dict[str, Array]:
        """The format's tensors, padded."""
        (k, n), (padded_k, padded_n) = weight.levels.shape, self.padded_sizes(*weight.levels.shape)
        layout, columns = self.layout(padded_k, padded_n, half), (0, padded_n - n)
        codes = self.pack_levels(np.pad(weight.levels, [(0, padded_k - k), columns]))
        arrays = {"quant_weight": codes}
        for key, array in zip(list(layout)[1:], weight[1:], strict=False):
            shape, dtype = layout[key]
            rows = (0, shape[0] - len(array) if self.group_size > 0 else 0)
            arrays[key] = np.pad(array.astype(dtype), [rows, columns]).reshape(shape)
        return arrays

    def pack(self, matrix: Tensor, importance: Tensor | None = None) -> Weight:
        return Quantized(*quant.weight_quantize(matrix, self.algo, None, self.group_size))

    def unpack(self, weight: Weight) -> Tensor:
        codes, scale, zero_point = (*weight, None)[:3]
        return quant.weight_dequantize(
            codes, scale, self.algo, group_size=self.group_size, zero_point=zero_point
        )

    def linear(
        self,
        x: Tensor,
        weight: Weight,
        bias: Tensor,
        features: tuple[int, int],
        grad_precision: str | None = None,
        adapter: Adapter | None = None,
    ) -> Tensor:
        inputs = (x, weight.quant_weight, bias, weight.weight_scale)
        attrs, fp8 = (self.weight_dtype, self.group_size, *features), is_fp8(grad_precision)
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

    def take_rows(self, weight: Weight, rows: range) -> Weight:
        size = self.group_size
        chunks = slice(rows.start // CHUNK, rows.stop // CHUNK)
        groups = slice(rows.start // size, -(-rows.stop // size))
        return self.tensors(
            self._take_tiles(weight.quant_weight, slice(None), chunks),
            *(on_host(t, lambda a: a[..., groups, :] if size > 0 else a) for t in weight[1:]),
        )

    def take_columns(self, weight: Weight, columns: Array) -> Weight:
        width = _TILE_BYTES * 8 // self.bits // CHUNK
        return self.tensors(
            self._take_tiles(weight.quant_weight, columns[::width] // width, slice(None)),
            *(on_host(tensor, lambda a: a.take(columns, -1)) for tensor in weight[1:]),
        )

    def join_columns(self, weights: Sequence[Weight]) -> Weight:
        codes, *others = zip(*weights, strict=True)
        return self.tensors(concatenate(codes, 0), *(concatenate(each, -1) for each in others))


class ZeroPointFormat(WeightOnlyFormat):
    tensors, has_zero_point = Asymmetric, True

    def layout(self, k: int, n: int, half: str = "bfloat16") -> Layout:
        layout = super().layout(k, n, half)
        return layout | {"zero_point": (layout[self.scale][0], "int8")}

    def pack(self, matrix: Tensor, importance: Tensor | None = None) -> Asymmetric:
        """Each group's levels span its range, widened to hold 0. NaN and Inf reach the scale."""
        values, (lowest, highest) = to_array(matrix), self.limits
        shape = self.layout(len(values), values.shape[1])[self.scale][0]
        levels = np.empty(values.shape, "int8")
        scales, zeros = np.zeros(shape, values.dtype), np.zeros(shape, "int8")
        size = self.rows_per_group(len(values))
        for index, first in enumerate(range(0, len(values), size)):
            group = values[first : first + size].astype("float32")
            low, high, steps = group.min(0, initial=0), group.max(0, initial=0), highest - lowest
            with np.errstate(invalid="ignore"):
                scale = (high / steps - low / steps).astype(values.dtype)
                step = np.where(scale == 0, 1, scale.astype("float32"))
                zero = np.clip(lowest - np.rint(low / step), lowest, highest)
                levels[first : first + size] = np.clip(
                    np.rint(group / step) + zero, lowest, highest
                )
                np.atleast_2d(scales)[index], np.atleast_2d(zeros)[index] = scale, zero
        arrays = self.pack_levels(levels), scales, zeros
        return Asymmetric(*(to_tensor(array, matrix.place) for array in arrays))

    def linear(
        self,
        x: Tensor,
        weight: Asymmetric,
        bias: Tensor,
        features: tuple[int, int],
        grad_precision: str | None = None,
        adapter: Adapter | None = None,
    ) -> Tensor:
        """The gradient has 16 bits, whatever `grad_precision` is."""
        self.check_grad_precision(grad_precision)
        inputs = (x, weight.quant_weight, bias, weight.weight_scale, weight.zero_point)
        attrs = (self.weight_dtype, self.group_size, *features)
        if adapter:
            return ON_ZERO_POINT.run(inputs, attrs, adapter)
        return ZERO_POINT_LAYER(inputs, attrs)[0]


INT8, INT4, ASYMMETRIC_INT8, ASYMMETRIC_INT4 = (
    cls(f"weight_only_int{bits}", bits=bits)
    for cls in (WeightOnlyFormat, ZeroPointFormat)
    for bits in (8, 4)
)
