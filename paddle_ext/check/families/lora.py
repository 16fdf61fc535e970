"""The one op of a LoRALinear, on a float weight and on each packed format."""

from __future__ import annotations

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import paddle

from paddle_ext import formats
from paddle_ext._runtime.arrays import Array
from paddle_ext._runtime.compat import Tensor
from paddle_ext.check import reference, samples
from paddle_ext.check.families.asymmetric import Levels, dequantize_asymmetric
from paddle_ext.check.families.base import (
    FLOATS,
    HALVES,
    Family,
    current_gpu,
    factors,
    layer_scales,
    leaf,
    option,
    rounds_weights,
    size,
)
from paddle_ext.check.samples import Codes, Input, Inputs, Normal
from paddle_ext.formats.weight_only import WeightOnlyFormat
from paddle_ext.ops import lora

SCALING = 0.75


@dataclass(frozen=True, kw_only=True)
class Lora(Family):
    rows: int = size(9, 100)
    k: int = size(104, 600)
    n: int = size(40, 600)
    rank: int = size(8, 40)
    dtype: str = option(*FLOATS)
    algo: str | None = option("weight_only_int4", None, *formats.FORMATS)
    half: str | None = option(None, *HALVES)
    """The dtype of the scales. None stands for the one that `quantize` gives them."""
    adapter_dtype: str = option("float32", "float32", *FLOATS)
    has_bias: bool = option(True, False)
    dropout: float = option(0.0, 0.25)
    autograd: bool = option(False, True)
    zero_point: bool = option(False, True)
    """Counts only for the formats that can have one."""

    codes = ("code_scale", "code_zp")

    def described(self) -> Inputs:
        draw = factors([self.rows, self.k, self.n])
        weight: dict[str, Input | None] = {"weight": draw((self.k, self.n), self.dtype, 0, 0.1)}
        if self.algo:
            kind, half = formats.FORMATS[self.algo], self.half or formats.half_for(self.dtype)
            weight = samples.packed_weight(kind, *kind.padded_sizes(self.k, self.n), half, size=0.1)
            if self.zero_point and isinstance(kind, WeightOnlyFormat):
                shape = (kind.padded_sizes(self.k, self.n)[1],)
                weight["zero_point"] = Levels(shape, "int8", kind.bits)
        return {
            "x": draw((self.rows, self.k), self.dtype),
            **weight,
            "bias": Normal((self.n,), self.dtype) if self.has_bias else None,
            "lora_a": draw((self.k, self.rank), self.adapter_dtype, 0, 0.1),
            "lora_b": draw((self.rank, self.n), self.adapter_dtype, 0, 0.3),
            "seed": Codes((1,), "int64") if self.dropout else None,
            "dy": draw((self.rows, self.n), self.dtype) if self.autograd else None,
        }

    def run(self, seed: Tensor, dy: Tensor, **given: Tensor) -> list[Tensor]:
        """The result; and with autograd the gradients of x, of both adapters and of the bias."""
        trained = [given.pop(name) for name in ("x", "lora_a", "lora_b", "bias")]
        x, a, b, bias = trained = list(map(leaf, trained)) if self.autograd else trained
        adapter = (a, b, seed, SCALING, self.dropout)
        if self.algo:
            kind = formats.QuantConfig(self.algo, -1, "zero_point" in given).format
            out = kind.linear(x, kind.weight(given), bias, (self.k, self.n), adapter=adapter)
        else:
            out = lora.ON_FLOAT.run((x, given["weight"], bias), (False,), adapter)
        if not self.autograd:
            return [out]
        return [out, *paddle.grad(out, [t for t in trained if t is not None], dy)]

    def exact(
        self,
        x: Array,
        bias: Array,
        lora_a: Array,
        lora_b: Array,
        seed: Array,
        dy: Array,
        **weight: Array,
    ) -> list[Array]:
        """The formulas of docs/models.md, with the roundings that they name."""
        rows, k, n = x.shape[:-1], self.k, self.n
        if self.algo:
            zero_point, tensors = weight.pop("zero_point", None), list(weight.values())
            tensors[-1] = layer_scales(tensors[-1], x)

            def dequantize(rounded: bool) -> Array:
                if zero_point is None:
                    return reference.dequantize(str(self.algo), tensors, rounded)
                bits = int(str(self.algo).removeprefix("weight_only_int"))
                return dequantize_asymmetric(tensors[0], tensors[1], zero_point, bits, -1, rounded)

            dtype, dense = tensors[-1].dtype, dequantize(True)
            forward = dequantize(rounds_weights(self.algo, int(np.prod(rows)), dense.shape[1]))
        else:
            dtype, dense, forward = x.dtype, weight["weight"], weight["weight"]
        # The op pads x and dy with zeros, and zero times NaN is NaN.
        x_padded, bias = (
            _padded(x, len(dense), dtype),
            None if bias is None else reference.cast(bias, dtype),
        )
        kept = reference.dropout_mask(seed, x_padded.shape, self.dropout)[..., :k]
        dropped, boost = np.where(kept, x_padded[..., :k], 0).astype(dtype), 1 / (1 - self.dropout)
        wide = np.promote_types(dtype, "float32").type
        a, b = (
            (m.astype(wide) * wide(s)).astype(dtype)
            for m, s in [(lora_a, boost), (lora_b, SCALING)]
        )
        limits = ml_dtypes.finfo(dtype)

        half_step = float(limits.eps) / 2

        def summed(
            base: Array, update: Array, moved: Array, bias: Array = 0
        ) -> tuple[Array, Array]:
            """A packed layer on the CPU rounds once. Elsewhere each term may be rounded first."""
            total, terms = base + update + bias, np.abs(update) + np.abs(base) + np.abs(bias)
            moved = moved + half_step * terms * bool(self.dropout or not self.algo or current_gpu())
            if x.dtype != dtype:  # The result is wider than the GEMM's, and no more exact.
                sizes = np.abs(np.nan_to_num(total, posinf=0, neginf=0))
                moved = moved + half_step * sizes + 1e-5 * sizes.max(initial=0)
            return total, (1 + 2 * half_step) * moved + float(limits.smallest_subnormal)

        h, h_moved = reference.rounded_product(dropped, a)
        base = reference.linear(x_padded, forward[:, :n])
        moved, added = (
            reference.linear(h_moved, np.abs(b)),
            0 if bias is None else bias.astype("float64"),
        )
        outputs = [summed(base, reference.linear(h, b), moved, added)]
        if not self.autograd:
            return outputs
        dy_padded = _padded(dy, dense.shape[1], dtype)
        dy, base = dy_padded[:, :n], reference.linear(dy_padded, dense[:k].T)
        dh, dh_moved = reference.rounded_product(dy, b.T)
        update = np.where(kept, reference.linear(dh, a.T), 0)
        moved = np.where(kept, reference.linear(dh_moved, np.abs(a.T)), 0)
        bias_grad = dy.astype("float64").sum(0)
        return [
            *outputs,
            summed(base, update, moved),
            _gradient(boost, dropped.T, dh, reference.linear(np.abs(dropped.T), dh_moved), dtype),
            _gradient(SCALING, h.T, dy, reference.linear(h_moved.T, np.abs(dy)), dtype),
            *([] if bias is None else [summed(0 * bias_grad, bias_grad, 0)]),
        ]


def _padded(array: Array, width: int, dtype: np.dtype) -> Array:
    widths = [(0, 0)] * (array.ndim - 1) + [(0, width - array.shape[-1])]
    return reference.cast(np.pad(array, widths), dtype)


def _gradient(
    scale: float, left: Array, right: Array, moved: Array, dtype: np.dtype
) -> tuple[Array, Array]:
    """An adapter may be wider than the sums that make its gradient."""
    noise = reference.sum_noise(dtype) * reference.linear(np.abs(left), np.abs(right))
    return scale * reference.linear(left, right), scale * (moved + noise)
