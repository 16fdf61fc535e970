"""The table of op families. Every test that holds for all ops is driven by it.

A family is a subclass of `Family`, and an instance is one case: its sizes and options. The defaults
are a small typical case, without autograd. Hypothesis draws the others from the fields, of which
the first is the batch size.
"""

from dataclasses import dataclass, field, fields
from typing import ClassVar

import numpy as np
import paddle
from hypothesis import strategies as st
from support import FLOATS, HALVES, subsets

from paddle_ext import functional, ops, quant
from paddle_ext.check import reference, samples
from paddle_ext.ops import norm

FEW_SMS = 4
"""`variants` are planned for so few SMs, which lets small cases reach the kernels of large ones."""

family = dataclass(frozen=True, kw_only=True)


def size(typical, most, step=1):
    """A multiple of `step` from 0 to `most`; often whole vectors, or next to a power of two."""
    edges = [2**power + offset for power in range(most.bit_length()) for offset in (-1, 0, 1)]
    steps = st.integers(0, most // step) | st.sampled_from([e for e in edges if e * step <= most])
    draw = steps.map(lambda count: count * step)
    if step == 1 and most > 8:
        draw |= st.integers(1, most // 8).map(lambda count: count * 8)
    return field(default=typical, metadata={"kind": "size", "draw": draw, "step": step})


def option(*values, kind="option"):
    return field(default=values[0], metadata={"kind": kind, "draw": st.sampled_from(values)})


def attribute(*values):
    """An option that `run` hands to the op as it is. It is also tried with bad values."""
    return option(*values, kind="attribute")


class Family:
    uses_autograd = False
    """Such a case cannot be put in a static or CUDA graph."""
    codes: ClassVar = ()
    """Float inputs that only make integers, so that no NaN passes through them."""
    term = 0
    """The size of a sum's terms, where they may cancel in every element of an output at once."""

    def inputs(self, rng):
        """NumPy arrays by name, with None for an absent one."""
        raise NotImplementedError

    def run(self, **tensors):
        """The forward's and the gradient's outputs, in one list. Leaves its inputs unchanged."""
        raise NotImplementedError

    def exact(self, **arrays):
        """The same in float64. Where a NaN spreads here says which outputs depend on an input."""
        raise NotImplementedError

    @staticmethod
    def variants():
        """Small cases with ragged edges, which between them launch each of the GPU kernels."""
        raise NotImplementedError

    @staticmethod
    def large():
        """(case, size, length, arch): with `size` grown to `length`, a tensor passes 2^32."""
        raise NotImplementedError

    def spread_apart(self, arrays, gap):
        """The inputs as they must read once `gap` rows stand between their two halves."""
        return arrays

    @classmethod
    def fields_of(cls, *kinds):
        return {f.name: f.metadata for f in fields(cls) if f.metadata["kind"] in kinds}


def normal(rng, shape, dtype, mean=0):
    return np.asarray(rng.normal(mean, 1, shape)).astype(dtype)


def factors(rng, dtype, sizes, tf32=False):
    """Draws the operands of products with these sizes.

    Quarters, whose sums are exact in float32 and TF32, stand in where rounding alone could exceed
    the tolerance: in very long sums, and in results so small that all of one may cancel.
    """
    if tf32 or min(sizes) < 16 or max(sizes) > 2**15:
        return lambda *shape: np.asarray(rng.integers(-8, 9, shape) / 4).astype(dtype)
    return lambda *shape: normal(rng, shape, dtype)


@family
class AnyNorm:
    rows: int = size(37, 400)
    width: int = size(72, 1200)
    dtype: str = option(*FLOATS)
    wide_parameters: bool = option(False, True)
    has_scale: bool = option(True, False)
    has_bias: bool = option(True, False)
    epsilon: float = attribute(1e-5, 1e-3)
    variant: str = attribute("auto", "generic")

    @property
    def term(self):
        if self.width >= 16:
            return 0
        return self.rows**0.5 + (self.epsilon**-0.5 if self.width == 1 else 0)

    def inputs(self, rng):
        x = normal(rng, (self.rows, self.width), "float64")
        if self.width > 1:
            x = reference.layer_norm(x, None, None, 0)[0]
        x += rng.uniform(1, 2, (self.rows, 1)) * rng.choice([-1, 1], (self.rows, 1))
        wide = "float32" if self.wide_parameters and self.dtype in HALVES else self.dtype
        return {
            "x": x.astype(self.dtype),
            "scale": normal(rng, self.width, wide, 1) if self.has_scale else None,
            "bias": normal(rng, self.width, wide) if self.has_bias else None,
            "dy": normal(rng, x.shape, self.dtype),
        }


@family
class LayerNorm(AnyNorm, Family):
    wanted: tuple = option(*subsets(("x", "scale", "bias"))[:0:-1])

    def run(self, x, scale, bias, dy):
        options = {"epsilon": self.epsilon, "variant": self.variant}
        out, *saved = ops.layer_norm(x, scale, bias, **options)
        grads = ops.layer_norm_grad(x, scale, bias, *saved, dy, **options, wanted=self.wanted)
        return [out, *saved, *grads]

    def exact(self, x, scale, bias, dy):
        forward = reference.layer_norm(x, scale, bias, self.epsilon)
        grads = reference.layer_norm_grad(x, scale, dy, self.epsilon)
        named = zip(("x", "scale", "bias"), (x, scale, bias), grads, strict=True)
        return [
            *(forward if self.width else map(np.nan_to_num, forward)),
            *(g if name in self.wanted and a is not None else None for name, a, g in named),
        ]

    @staticmethod
    def variants():
        yield LayerNorm(rows=301, width=13, dtype="float32")
        yield LayerNorm(rows=21, width=1133, dtype="bfloat16", wide_parameters=True)
        yield LayerNorm(rows=3, width=16391)
        yield LayerNorm(rows=3, width=8200, dtype="float64")
        yield LayerNorm(rows=19, width=267, variant="generic")
        yield LayerNorm(rows=3, width=16392, dtype="float32", variant="generic")

    @staticmethod
    def large():
        yield LayerNorm(rows=6, width=4096), "rows", 2**20 + 6, 90
        yield LayerNorm(rows=6, width=4099, variant="generic"), "rows", 2**20 + 6, 90
        yield LayerNorm(rows=6, width=32771), "rows", 2**17 + 6, 90


@family
class FusedNorm(AnyNorm, Family):
    """RMS norm, and both norms with a residual. Only autograd reaches their gradients."""

    centered: bool = option(True, False)
    has_residual: bool = option(True, False)
    uses_autograd: bool = option(False, True)

    def inputs(self, rng):
        arrays = super().inputs(rng) | {"residual": None, "dsum": None}
        if self.has_residual:
            residual, dsum = normal(rng, (2, self.rows, self.width), self.dtype)
            arrays |= {"x": arrays["x"] - residual, "residual": residual, "dsum": dsum}
        unused = [] if self.uses_autograd else ["dy", "dsum"]
        return arrays | dict.fromkeys(unused if self.centered else [*unused, "bias"])

    def run(self, x, scale, bias, dy, residual, dsum):
        if self.uses_autograd:
            x, scale, bias, residual = map(_leaf, (x, scale, bias, residual))
        parameters = (scale, bias) if self.centered else (scale,)
        attrs = (self.epsilon, 1, self.variant)
        if residual is None:
            op = norm.LAYER_NORM if self.centered else norm.RMS_NORM
            outs = op((x, *parameters), attrs)[:1]
        else:
            op = norm.ADD_LAYER_NORM if self.centered else norm.ADD_RMS_NORM
            outs = op((x, residual, *parameters), attrs)[:2]
        if not self.uses_autograd:
            return outs
        leaves = [leaf for leaf in (x, residual, scale, bias) if leaf is not None]
        return [*outs, *paddle.grad(outs, leaves, [dy, dsum][: len(outs)])]

    def exact(self, x, scale, bias, dy, residual, dsum):
        total = x if residual is None else x + residual
        out = reference.layer_norm(total, scale, bias, self.epsilon, self.centered)[0]
        outs = [out] if residual is None else [out, total]
        if not self.uses_autograd:
            return outs
        x_grad, *others = reference.layer_norm_grad(total, scale, dy, self.epsilon, self.centered)
        x_grad += 0 if residual is None else dsum.astype("float64")
        grads = zip((x, residual, scale, bias), (x_grad, x_grad, *others), strict=True)
        return [*outs, *(grad for array, grad in grads if array is not None)]

    @staticmethod
    def variants():
        yield FusedNorm(centered=False, dtype="bfloat16")
        yield FusedNorm(width=77, uses_autograd=True)
        yield FusedNorm(centered=False, has_residual=False, dtype="float32", uses_autograd=True)
        yield FusedNorm(rows=3, width=16391, centered=False, uses_autograd=True)
        yield FusedNorm(rows=19, width=267, variant="generic", uses_autograd=True)

    @staticmethod
    def large():
        yield FusedNorm(rows=6, width=4096), "rows", 2**20 + 6, 90


def _leaf(tensor):
    if isinstance(tensor, paddle.Tensor):
        tensor = tensor.detach()
        tensor.stop_gradient = False
    return tensor


@family
class Linear(Family):
    rows: int = size(67, 1200)
    k: int = size(72, 400)
    n: int = size(40, 400)
    dtype: str = option(*FLOATS)
    bias: str = option("row", "scalar", None)
    transposed: bool = attribute(False, True)
    tf32: bool = attribute(False, True)
    wanted: tuple = option(*subsets(("input", "weight", "bias"))[:0:-1])

    def inputs(self, rng):
        columns = 1 if self.bias == "scalar" else self.n
        draw = factors(rng, self.dtype, (self.rows, self.k, columns), self.tf32)
        return {
            "x": draw(self.rows, self.k),
            "weight": draw(self.n, self.k) if self.transposed else draw(self.k, self.n),
            "bias": draw(columns) if self.bias else None,
            "dy": draw(self.rows, self.n),
        }

    def run(self, x, weight, bias, dy):
        options = {"transpose_weight": self.transposed, "allow_tf32": self.tf32}
        grads = ops.linear_v2_grad(x, weight, bias, dy, **options, wanted=self.wanted)
        return [ops.linear_v2(x, weight, bias, **options), *grads]

    def exact(self, x, weight, bias, dy):
        upright = np.transpose if self.transposed else np.asarray
        x_grad, weight_grad, bias_grad = reference.linear_grad(x, upright(weight), dy)
        if bias is None or bias.shape != bias_grad.shape:
            bias_grad = None if bias is None else bias_grad.sum().reshape(bias.shape)
        grads = {"input": x_grad, "weight": upright(weight_grad), "bias": bias_grad}
        out = reference.linear(x, upright(weight), bias)
        return [out, *(grad if name in self.wanted else None for name, grad in grads.items())]

    @staticmethod
    def variants():
        yield Linear(rows=531, k=248, n=200, dtype="bfloat16", transposed=True)
        yield Linear(rows=1031, k=376, n=328)
        yield Linear(rows=41, k=264, n=24)
        yield Linear(rows=1031, k=19, n=33, dtype="float32")
        yield Linear(rows=1031, k=8, n=40, dtype="float64", wanted=("bias",))
        yield Linear(bias="scalar")

    @staticmethod
    def large():
        yield Linear(rows=32, k=256, n=256), "rows", 2**24 + 32, 90
        yield Linear(rows=32, k=768, n=768), "rows", 2**32 // 768 + 32, 90
        yield Linear(rows=32, k=264, n=4096), "rows", 2**20 + 32, 80
        yield Linear(rows=32, k=16, n=4096, wanted=("bias",)), "rows", 2**20 + 32, 90


@family
class ParamGradAdd(Family):
    rows: int = size(67, 1200)
    k: int = size(24, 300)
    n: int = size(40, 300)
    dtype: str = option(*FLOATS)
    multi_precision: bool = attribute(True, False)
    has_bias: bool = option(True, False)

    def inputs(self, rng):
        draw = factors(rng, self.dtype, (self.rows, self.k, self.n))
        return {"x": draw(self.rows, self.k), "dy": draw(self.rows, self.n)}

    def run(self, x, dy):
        options = (self.multi_precision, self.has_bias)
        first = ops.linear_param_grad_add(x, dy, None, None, *options)
        return list(ops.linear_param_grad_add(x, dy, *first, *options))

    def exact(self, x, dy):
        _, weight_grad, bias_grad = reference.linear_grad(x, np.zeros((0, dy.shape[-1])), dy)
        return [2 * weight_grad, 2 * bias_grad if self.has_bias else None]

    @staticmethod
    def variants():
        yield ParamGradAdd(rows=1031, k=7, n=33, dtype="bfloat16")

    @staticmethod
    def large():
        yield ParamGradAdd(rows=32, k=8, n=4096), "rows", 2**20 + 32, 90


@family
class WeightOnly(Family):
    rows: int = size(9, 300)
    k: int = size(192, 768, step=64)
    n: int = size(80, 640, step=16)
    dtype: str = option(*HALVES)
    has_bias: bool = option(True, False)
    weight_dtype: str = attribute("int8", "int4")
    group_size: int = attribute(-1, 64, 128)

    def inputs(self, rng):
        bits = int(self.weight_dtype[3:])
        scales = self.n if self.group_size < 0 else (-(-self.k // self.group_size), self.n)
        return {
            "x": normal(rng, (self.rows, self.k), self.dtype),
            "weight": rng.integers(-128, 128, (self.n * bits // 8, self.k), "int8"),
            "bias": normal(rng, self.n, self.dtype) if self.has_bias else None,
            "scale": (2 ** rng.uniform(-5, 0, scales) / 2**bits).astype(self.dtype),
            "dy": normal(rng, (self.rows, self.n), self.dtype),
        }

    def run(self, x, weight, bias, scale, dy):
        inputs, options = (x, weight, bias, scale), (self.weight_dtype, None, self.group_size)
        return [
            ops.weight_only_linear(*inputs, *options),
            ops.weight_only_linear_grad(*inputs, dy, *options),
        ]

    def exact(self, x, weight, bias, scale, dy):
        bits = int(self.weight_dtype[3:])
        dense = reference.weight_dequantize(weight, scale, bits, self.group_size)
        return [reference.linear(x, dense, bias), reference.linear(dy, dense.T)]

    @staticmethod
    def variants():
        int4 = {"weight_dtype": "int4", "dtype": "bfloat16"}
        for rows, options in [
            (15, {"group_size": 128}),
            (31, int4),
            (50, {"group_size": 64}),
            (120, {"group_size": 128, **int4}),
            (170, {}),
            (250, {"group_size": 64, **int4}),
            (261, {"group_size": 128}),
        ]:
            yield WeightOnly(rows=rows, k=448, n=400, **options)
        yield WeightOnly(rows=3, k=3136, n=48, **int4)  # Split along the depth.

    @staticmethod
    def large():
        for rows, arch in [*((m, 90) for m in (16, 31, 50, 120, 170, 250)), (16, 80), (50, 80)]:
            yield WeightOnly(rows=rows, k=4096, n=32), "n", 2**20 + 32, arch
        yield WeightOnly(rows=257, k=4096, n=32), "n", 2**20 + 32, 80
        yield WeightOnly(rows=6, k=4096, n=6160), "rows", 2**20 + 6, 90


@family
class Packing(Family):
    k: int = size(192, 512, step=64)
    n: int = size(48, 256, step=16)
    dtype: str = option(*HALVES)
    algo: str = attribute("weight_only_int8", "weight_only_int4")
    group_size: int = attribute(-1, 64, 128)
    through_arch70: bool = option(False, True)

    def inputs(self, rng):
        return {"x": normal(rng, (self.k, self.n), self.dtype)}

    def run(self, x):
        arch = 70 if self.through_arch70 else None
        packed, scale = quant.weight_quantize(x, self.algo, arch, self.group_size)
        packed = quant.convert_arch70(packed, self.algo) if arch else packed
        return [scale, quant.weight_dequantize(packed, scale, self.algo, self.group_size)]

    def exact(self, x):
        """The rule of docs/formats.md, whose divisions are in float32."""
        limit, wide = np.float32(2 ** (int(self.algo[-1]) - 1) - 1), x.astype("float32")
        group = max(len(x), 1) if self.group_size < 0 else self.group_size
        peaks = np.maximum.reduceat(np.abs(wide), np.arange(0, len(x), group))
        scale = (peaks / limit).astype(x.dtype).astype("float32")
        steps = scale[np.arange(len(x)) // group]
        ratio = (wide / steps).astype("float64")
        levels = np.clip(np.trunc(ratio + np.copysign(0.5, ratio)), -limit, limit)
        return [scale.sum(0) if self.group_size < 0 else scale, (levels * steps).astype(x.dtype)]

    @staticmethod
    def variants():
        yield Packing(algo="weight_only_int4", group_size=128, through_arch70=True)

    @staticmethod
    def large():
        yield Packing(k=256, n=4096, group_size=128, through_arch70=True), "k", 2**20 + 256, 90


@family
class RankAttention(Family):
    rows: int = size(67, 400)
    d: int = size(12, 140)  # So narrow that the typical inputs are exact in TF32 too.
    c: int = size(28, 140)
    dtype: str = option("float32", "float64")
    index_dtype: str = option("int32", "int64")
    canonical: bool = option(True, False)
    with_helpers: bool = option(True, False)
    max_rank: int = attribute(3, 1, 2, 5)
    max_size: int = attribute(0, 100)
    tf32: bool = attribute(False, True)

    def inputs(self, rng):
        draw = factors(rng, self.dtype, (self.rows, self.d, self.c), self.tf32)
        table = samples.page_views(rng, self.rows, self.max_rank, [1, 2, 3, 4])
        if not self.canonical:  # Slots that are not ranks, and peers from anywhere.
            table = rng.integers(0, self.max_rank + 1, table.shape)
            table[:, 2::2] = rng.integers(0, max(self.rows, 1), (self.rows, self.max_rank))
            table[[0, -1][: self.rows], :2] = 1
        return {
            "x": draw(self.rows, self.d),
            "table": table.astype(self.index_dtype),
            "param": draw(self.max_rank**2 * self.d, self.c),
            "dy": draw(self.rows, self.c),
        }

    def run(self, x, table, param, dy):
        options = {"max_rank": self.max_rank, "allow_tf32": self.tf32, "input_grad": True}
        if self.with_helpers:
            features, out, ranks = ops.rank_attention(
                x, table, param, max_size=self.max_size, **options
            )
        else:
            features, out, ranks = None, functional.rank_attention(x, table, param, **options), None
        grads = ops.rank_attention_grad(x, table, param, features, ranks, dy, **options)
        return [features, ranks, out, *grads]

    def exact(self, x, table, param, dy):
        helpers = [None, None]
        if self.with_helpers:
            live = (table[:, :1] > 0) & (table[:, 1::2] > 0)
            features = np.where(live[..., None], x[table[:, 2::2] * live], 0)
            padding = [(0, max(self.max_size - len(x), 0)), (0, 0)]
            helpers = [
                np.pad(features.reshape(len(x), self.max_rank * self.d), padding),
                np.pad(table[:, :1], padding, constant_values=-1),
            ]
        out = reference.rank_attention(x, table, param)
        return [*helpers, out, *reference.rank_attention_grad(x, table, param, dy)]

    def spread_apart(self, arrays, gap):
        table = arrays["table"].copy()
        table[:, 2::2] += gap * (table[:, 2::2] >= self.rows // 2)
        return arrays | {"table": table}

    @staticmethod
    def variants():
        yield RankAttention(d=7, c=13, dtype="float64", canonical=False, max_size=100)
        yield RankAttention(rows=331, d=127, c=125, max_rank=2, with_helpers=False)
        yield RankAttention(rows=331, d=124, c=68, max_rank=2, tf32=True)

    @staticmethod
    def large():
        one = {"rows": 8, "max_rank": 1, "canonical": False}
        for tf32 in (False, True):
            yield RankAttention(d=8, c=4096, tf32=tf32, **one), "rows", 2**20 + 8, 90
        yield RankAttention(d=4096, c=8, **one), "rows", 2**20 + 8, 90


@family
class Unzip(Family):
    batch: int = size(2, 4)
    k: int = size(192, 384, step=64)
    n: int = size(40, 300)
    dtype: str = option(*HALVES)
    method: str = attribute("weight_only_int2", "weight_only_int2.5")

    codes = ("code_scale", "code_zp")

    def inputs(self, rng):
        draw = samples.int25_weight if self.method.endswith(".5") else samples.int2_weight
        arrays = draw(rng, self.k, self.batch * self.n, self.dtype)
        names = ("zipped", "local_scale", "code_scale", "code_zp", "scale")
        return dict(zip(names, map(self._stacked, arrays), strict=True))

    def _stacked(self, array):
        """From entries that stand side by side, as the columns of one matrix."""
        if array is not None:
            return np.moveaxis(array.reshape(*array.shape[:-1], self.batch, self.n), -2, 0).copy()

    def _side_by_side(self, array):
        return np.moveaxis(array, 0, -2).reshape(*array.shape[1:-1], self.batch * self.n)

    def run(self, zipped, local_scale, code_scale, code_zp, scale):
        return [ops.winx_unzip(zipped, local_scale, code_scale, code_zp, scale, self.method)]

    def exact(self, zipped, local_scale, code_scale, code_zp, scale):
        if self.method.endswith(".5"):
            weight = reference.unzip_int25(*map(self._side_by_side, (zipped, scale)))
        else:
            arrays = (zipped, local_scale, code_scale, code_zp, scale)
            weight = reference.unzip_int2(*map(self._side_by_side, arrays))
        return [self._stacked(weight)]

    @staticmethod
    def variants():
        yield Unzip(n=13)
        yield Unzip(n=264, method="weight_only_int2.5", dtype="bfloat16")
        yield Unzip(n=13, method="weight_only_int2.5")

    @staticmethod
    def large():
        for method in ("weight_only_int2", "weight_only_int2.5"):
            for n in (1024, 1027):
                yield Unzip(k=1024, n=n, method=method), "batch", 2**12 + 2, 90


FAMILIES = Family.__subclasses__()
TYPICAL = [kind() for kind in FAMILIES]
VARIANTS = [case for kind in FAMILIES for case in (kind(), *kind.variants())]
