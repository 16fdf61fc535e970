"""FastDeploy's int2 and int2.5 formats, in their plain layout. docs/formats.md has their bits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from paddle_ext import ops, quant
from paddle_ext._runtime.arrays import Array, concatenate, on_host
from paddle_ext._runtime.compat import Tensor
from paddle_ext.formats.base import CHUNK, Format, Layout
from paddle_ext.ops.lora import ON_WINTX, Adapter
from paddle_ext.ops.wintx import LAYER


class Packed(NamedTuple):
    """`winx_unzip`'s five tensors, in the plain layout. int2.5 has None for the middle three."""

    zipped_weight: Tensor
    local_scale: Tensor | None
    code_scale: Tensor | None
    code_zp: Tensor | None
    super_scale: Tensor


@dataclass(frozen=True)
class TwoBitFormat(Format):
    rows_per_chunk: int = 16
    dtype: str = "uint8"
    """A chunk of one column is stored as `rows_per_chunk` values of `dtype`."""

    tensors, scale = Packed, "super_scale"
    checkpoint_names: ClassVar[Mapping[str, str]] = {
        "zipped_weight": "quant_weight",
        "local_scale": "weight_scale",
        "super_scale": "super_scales",
    }

    def __post_init__(self) -> None:
        if self.group_size not in (-1, CHUNK):
            raise ValueError(
                f"group_size is {self.group_size}; "
                f"it must be -1 or 64, as {self.algo} has groups of 64"
            )

    def layout(self, k: int, n: int, half: str = "bfloat16") -> Layout:
        codebook = [([-(-k // 128), n], "uint8"), ([n], "float32"), ([n], "float32")]
        specs = Packed(
            ([k // CHUNK * self.rows_per_chunk, n], self.dtype),
            *(codebook if self.algo == INT2.algo else [None] * 3),  # type: ignore[call-arg]
            ([n], half),
        )
        return {name: spec for name, spec in specs._asdict().items() if spec}

    def sizes(self, weight: Packed) -> tuple[int, int]:
        *_, rows, columns = weight.zipped_weight.shape
        return rows * CHUNK // self.rows_per_chunk, columns

    def pack(self, matrix: Tensor, importance: Tensor | None = None) -> Packed:
        return Packed(*quant.winx_zip(matrix, self.algo, importance=importance))

    def unpack(self, weight: Packed) -> Tensor:
        return ops.winx_unzip(*weight, self.algo)

    def linear(
        self,
        x: Tensor,
        weight: Packed,
        bias: Tensor,
        features: tuple[int, int],
        grad_precision: str | None = None,
        adapter: Adapter | None = None,
    ) -> Tensor:
        self.check_grad_precision(grad_precision)
        inputs, attrs = (x, *weight, bias), (self.algo, *features)
        return ON_WINTX.run(inputs, attrs, adapter) if adapter else LAYER(inputs, attrs)[0]

    def take_rows(self, weight: Packed, rows: range) -> Packed:
        first, end = rows.start // CHUNK, rows.stop // CHUNK

        def nibbles(local: Array) -> Array:
            """Two groups share a byte, so a part may start or end in the middle of one."""
            mine = [local[..., g // 2, :] >> (0 if g % 2 else 4) & 15 for g in range(first, end)]
            stacked = np.stack(mine + [0 * mine[0]] * (len(mine) % 2), -2)
            return stacked[..., 0::2, :] << 4 | stacked[..., 1::2, :]

        stored = slice(first * self.rows_per_chunk, end * self.rows_per_chunk)
        return weight._replace(
            zipped_weight=on_host(weight.zipped_weight, lambda a: a[..., stored, :]),
            local_scale=on_host(weight.local_scale, nibbles) if self.algo == INT2.algo else None,
        )

    def take_columns(self, weight: Packed, columns: Array) -> Packed:
        return Packed(*(on_host(tensor, lambda a: a.take(columns, -1)) for tensor in weight))

    def join_columns(self, weights: Sequence[Packed]) -> Packed:
        return Packed(*(concatenate(tensors, -1) for tensors in zip(*weights, strict=True)))


INT2 = TwoBitFormat("weight_only_int2")
INT25 = TwoBitFormat("weight_only_int2.5", rows_per_chunk=10, dtype="int16")
