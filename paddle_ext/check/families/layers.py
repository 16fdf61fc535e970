"""The ops on linear layers of any kind: siblings, the gated MLP, and a head with its loss."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import paddle

from paddle_ext import formats
from paddle_ext._runtime.arrays import Array
from paddle_ext._runtime.compat import Tensor
from paddle_ext.check import reference, samples
from paddle_ext.check.approximate import Approximate
from paddle_ext.check.families.asymmetric import Levels, dequantize_asymmetric
from paddle_ext.check.families.base import (
    FLOATS,
    Family,
    attribute,
    layer_scales,
    leaf,
    option,
    size,
)
from paddle_ext.check.samples import Codes, Input, Inputs, Normal, Table
from paddle_ext.formats.weight_only import WeightOnlyFormat
from paddle_ext.ops import layers as ops

SCALING = 0.75
_TRAINED = ("weight", "bias", "lora_a", "lora_b")
_PACKED = {
    "int4": formats.INT4,
    "int8": formats.INT8,
    "int2": formats.INT2,
    "int2.5": formats.INT25,
}
_PACKED |= {"zero_point": formats.INT4, "act_order": formats.INT8}


def inputs_of(arrays: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {n.removeprefix(prefix): a for n, a in arrays.items() if n.startswith(prefix)}


def _padded(matrix: Approximate, width: int) -> Approximate:
    return matrix.map(lambda array: np.pad(array, [(0, 0), (0, width - array.shape[1])]))


def activation_and_slope(name: str) -> tuple[Callable[[Array], Array], Callable[[Array], Array]]:
    def function(gate: Array) -> Array:
        half = gate / 2 if name == "silu" else (2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3)
        return gate * (1 + np.tanh(half)) / 2

    def slope(gate: Array) -> Array:
        """By a complex step, which is exact. Far out the slope is flat."""
        return function(np.clip(gate, -60, 60) + 1e-30j).imag / 1e-30 + 0 * gate

    return function, slope


class LayerFormulas:
    """A layer's formulas, as docs/models.md has them. `weight` is [K, N] with any padding."""

    def __init__(
        self,
        weight: Approximate,
        dtype: Any,
        given: dict[str, Array],
        features: tuple[int, int],
        dropout: float,
        trained_as: str | None = None,
    ) -> None:
        """`trained_as` is "float" or "transposed" for a weight that has a gradient."""
        self.weight, self.dtype, self.given, (self.k, self.n) = weight, dtype, given, features
        self.dropout, self.trained_as = dropout, trained_as
        self.boost, self.a = 1 / (1 - dropout), None
        if given["lora_a"] is not None:
            wide = np.promote_types(self.dtype, "float32").type
            self.a, self.b = (
                Approximate.exactly((given[name].astype(wide) * wide(scale)).astype(self.dtype))
                for name, scale in [("lora_a", self.boost), ("lora_b", SCALING)]
            )

    def read(self, array: Array) -> Approximate:
        rows = array.reshape(math.prod(array.shape[:-1]), array.shape[-1])
        return Approximate.exactly(reference.cast(rows, self.dtype))

    def _product(self, left: Approximate, right: Approximate) -> Approximate:
        return left.times(right, self.dtype).rounded(self.dtype)

    def forward(self, x: Approximate, first_row: int = 0) -> Approximate:
        """x is the rows from `first_row` on of what dropout's mask covers."""
        padded = _padded(x, len(self.weight.value))
        out = self._product(padded, self.weight.map(lambda w: w[:, : self.n]))
        self.x = x
        if self.a is not None:
            shape = first_row + len(x.value), len(self.weight.value)
            kept = reference.dropout_mask(self.given["seed"], shape, self.dropout)[first_row:]
            self.drop = lambda array: np.where(kept[:, : self.k], array, 0)
            self.hidden = self._product(x.map(self.drop), self.a)
            out = out + self._product(self.hidden, self.b)
        if self.given["bias"] is not None:
            out = out + self.read(self.given["bias"]).rounded(self.dtype)
        return out.rounded(self.dtype)

    def backward(self, dy: Approximate, parts: int = 1) -> tuple[Approximate, list[Any]]:
        """x's gradient, and the outputs for the parameters', which are sums of `parts` parts."""
        padded = _padded(dy, self.weight.value.shape[1])
        dx, sums = self._product(padded, self.weight.map(lambda w: w[: self.k].T)), {}
        if self.trained_as:
            sums["weight"] = (dy, self.x) if self.trained_as == "transposed" else (self.x, dy)
        if self.given["bias"] is not None:
            sums["bias"] = Approximate.exactly(np.ones((len(dy.value), 1))), dy
        if self.a is not None:
            dh = self._product(dy, self.b.T)
            dx = dx + self._product(dh, self.a.T).map(self.drop)
            sums["lora_a"] = self.x.map(self.drop), dh * Approximate.exactly(np.array(self.boost))
            sums["lora_b"] = self.hidden * Approximate.exactly(np.array(SCALING)), dy
        grads = []
        for name, (left, right) in sums.items():
            grad, stored = left.T.times(right, self.dtype), self.given[name]
            grad = grad.rounded(self.dtype) if name == "bias" else grad
            if parts > 1:  # Each partial sum is rounded, and may be larger than the whole.
                sizes = left.T.map(np.abs).times(right.map(np.abs), self.dtype)
                step = Approximate.exactly(sizes.value).rounded(stored.dtype).squares
                grad = Approximate(grad.value, grad.squares + parts * step)
            grads.append(grad.rounded(stored.dtype).output(stored.shape))
        return dx.rounded(self.dtype), grads


@dataclass(frozen=True, kw_only=True)
class _OnLayers(Family):
    rows: int = size(9, 100)
    k: int = size(104, 400)
    n: int = size(40, 400)
    rank: int = size(8, 72)
    """0 for no adapters."""
    dtype: str = option(*FLOATS)
    kind: str = option(*_PACKED, "float", "transposed")
    adapter_dtype: str = option("float32", "float32", *FLOATS)
    has_bias: bool = option(True, False)
    dropout: float = option(0.0, 0.25)
    autograd: bool = option(False, True)

    @property
    def codes(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(p + name for p in self.layers() for name in ("code_scale", "code_zp"))

    @property
    def trained(self) -> Sequence[str]:
        return _TRAINED

    def layers(self) -> dict[str, tuple[int, int]]:
        """K and N, by the prefix of each layer's inputs."""
        raise NotImplementedError

    def _described(self, k: int, n: int) -> Iterator[tuple[str, Input | None]]:
        spread = max(k, 1) ** -0.5
        if kind := _PACKED.get(self.kind):
            padded, half = kind.padded_sizes(k, n), formats.half_for(self.dtype)
            gain = (
                8 if isinstance(kind, WeightOnlyFormat) else 0.1 if kind is formats.INT25 else 0.6
            )
            yield from samples.packed_weight(kind, *padded, half, size=gain * spread).items()
            if self.kind == "zero_point":
                yield "zero_point", Levels(padded[1:], "int8", 4)
            if self.kind == "act_order" and padded[0] == k:
                yield "order", Table((k,), "int32", lambda rng: rng.permutation(k))
        else:
            yield (
                "weight",
                Normal((k, n) if self.kind == "float" else (n, k), self.dtype, 0, spread),
            )
        yield "bias", Normal((n,), self.dtype) if self.has_bias else None
        rank = self.rank
        yield "lora_a", Normal((k, rank), self.adapter_dtype, 0, spread) if rank else None
        yield "lora_b", Normal((rank, n), self.adapter_dtype, 0, rank**-0.5) if rank else None
        yield "seed", Codes((1,), "int64") if rank and self.dropout else None

    def layer_inputs(self) -> Inputs:
        inputs: dict[str, Input | None] = {"x": Normal((self.rows, self.k), self.dtype)}
        for prefix, sizes in self.layers().items():
            inputs |= {prefix + name: each for name, each in self._described(*sizes)}
        return inputs

    def _operands(self, given: dict[str, Tensor], k: int, n: int) -> ops.Operands:
        adapter = given["lora_a"], given["lora_b"], given["seed"], SCALING, self.dropout
        if not (kind := _PACKED.get(self.kind)):
            transposed = self.kind != "float"
            return ops.float_operands(given["weight"], given["bias"], transposed, adapter, False)
        weight = [*kind.weight(given), *([given["zero_point"]] if "zero_point" in given else [])]
        settings = (kind.algo, -1, k, n, False)
        return ops.packed_operands(weight, given.get("order"), given["bias"], settings, adapter)

    def apply(
        self, x: Tensor, layers: list[ops.Operands], given: dict[str, Tensor]
    ) -> list[Tensor]:
        raise NotImplementedError

    out_grads: ClassVar[Sequence[str]] = ("dy",)

    def run(self, **given: Tensor) -> list[Tensor]:
        """The results; and with autograd the gradients of x, and of each layer's parameters."""
        names = ["x", *(prefix + name for prefix in self.layers() for name in self.trained)]
        leaves = {n: leaf(given[n]) for n in names if self.autograd and given.get(n) is not None}
        given |= leaves
        layers = [self._operands(inputs_of(given, p), *sizes) for p, sizes in self.layers().items()]
        outs = self.apply(given["x"], layers, given)
        if not self.autograd:
            return outs
        dys = [given[name] for name in self.out_grads[: len(outs)]]
        return [*outs, *paddle.grad(outs, list(leaves.values()), dys)]

    def _formulas(self, given: dict[str, Array], x: Array, sizes: tuple[int, int]) -> LayerFormulas:
        if not (kind := _PACKED.get(self.kind)):
            weight = Approximate.exactly(
                given["weight"].T if self.kind == "transposed" else given["weight"]
            )
            return LayerFormulas(weight, x.dtype, given, sizes, self.dropout, self.kind)
        tensors = list(kind.weight(given))
        scales = tensors[-1] = layer_scales(tensors[-1], x)
        if "zero_point" in given:
            dense = dequantize_asymmetric(tensors[0], scales, given["zero_point"], 4, -1, True)
        else:
            dense = reference.dequantize(kind.algo, tensors)
        dense = dense[np.argsort(given["order"])] if given.get("order") is not None else dense
        weight = Approximate.exactly(dense).rounded(scales.dtype)  # Few rows skip a rounding.
        return LayerFormulas(weight, scales.dtype, given, sizes, self.dropout)

    def formulas(self, arrays: Mapping[str, Array]) -> list[LayerFormulas]:
        sizes = self.layers().items()
        return [
            self._formulas(inputs_of(arrays, prefix), arrays["x"], each) for prefix, each in sizes
        ]


def _total(terms: Sequence[Approximate], dtype: Any) -> Approximate:
    return functools.reduce(lambda total, term: (total + term).rounded(dtype), terms)


@dataclass(frozen=True, kw_only=True)
class Siblings(_OnLayers):
    count: int = option(3, 2, 1)

    out_grads = ("dy_0", "dy_1", "dy_2")

    def layers(self) -> dict[str, tuple[int, int]]:
        widths = {"q_": self.n, "k_": -(-self.n // 2), "v_": self.n}
        return {prefix: (self.k, n) for prefix, n in list(widths.items())[: self.count]}

    def described(self) -> Inputs:
        sizes = zip(self.out_grads, self.layers().values(), strict=False)
        dys = {name: Normal((self.rows, n), self.dtype) for name, (_, n) in sizes}
        return {**self.layer_inputs(), **(dys if self.autograd else {})}

    def apply(
        self, x: Tensor, layers: list[ops.Operands], given: dict[str, Tensor]
    ) -> list[Tensor]:
        return ops.project(x, layers)

    def exact(self, **arrays: Array) -> list[Any]:
        x, layers = arrays["x"], self.formulas(arrays)
        outs = [each.forward(each.read(x)).output((*x.shape[:-1], each.n)) for each in layers]
        if not self.autograd:
            return outs
        pairs = zip(layers, self.out_grads, strict=False)
        dxs, grads = zip(*(each.backward(each.read(arrays[dy])) for each, dy in pairs), strict=True)
        return [
            *outs,
            _total(dxs, layers[0].dtype).output(x.shape),
            *(g for own in grads for g in own),
        ]


@dataclass(frozen=True, kw_only=True)
class GatedMlp(_OnLayers):
    inner: int = size(72, 600)
    joined: bool = option(False, True)
    activation: str = attribute(*ops.ACTIVATIONS)

    def layers(self) -> dict[str, tuple[int, int]]:
        first = (self.k, self.inner * (2 if self.joined else 1))
        return {
            "gate_": first,
            **({} if self.joined else {"up_": first}),
            "down_": (self.inner, self.n),
        }

    def described(self) -> Inputs:
        dy = {"dy": Normal((self.rows, self.n), self.dtype)}
        return {**self.layer_inputs(), **(dy if self.autograd else {})}

    def apply(
        self, x: Tensor, layers: list[ops.Operands], given: dict[str, Tensor]
    ) -> list[Tensor]:
        up = None if self.joined else layers[1]
        return [ops.gated_mlp(x, layers[0], up, layers[-1], self.activation)]

    def exact(self, **arrays: Array) -> list[Any]:
        x, (*first, down) = arrays["x"], self.formulas(arrays)
        dtype, inner = down.dtype, self.inner
        outs = [each.forward(each.read(x)) for each in first]
        gate, up = (
            outs[0].map(lambda a: a[:, :inner]),
            outs[-1].map(lambda a: a[:, a.shape[1] - inner :]),
        )
        function, slope = activation_and_slope(self.activation)
        activated = gate.through(function)
        out = down.forward((activated * up).rounded(dtype)).output((*x.shape[:-1], self.n))
        if not self.autograd:
            return [out]
        act_grad, down_grads = down.backward(down.read(arrays["dy"]))
        dys = [act_grad * up * gate.through(slope), act_grad * activated]
        if self.joined:
            dys = [Approximate.joined(dys, 1)]
        pairs = zip(first, dys, strict=True)
        dxs, grads = zip(*(each.backward(dy.rounded(dtype)) for each, dy in pairs), strict=True)
        return [
            out,
            _total(dxs, dtype).output(x.shape),
            *(g for own in grads for g in own),
            *down_grads,
        ]


@dataclass(frozen=True, kw_only=True)
class HeadLoss(_OnLayers):
    reduction: str = attribute("mean", "sum", "none")
    chunk_rows: int = attribute(0, 8, 64)
    ignores: bool = option(False, True)
    label_dtype: str = option("int64", "int32")
    only_x: bool = option(False, True)
    """With autograd, whether the head is frozen."""

    @property
    def codes(self) -> tuple[str, ...]:  # type: ignore[override]
        """A bias of -Inf only rules its class out."""
        return (*super().codes, "head_bias")

    def layers(self) -> dict[str, tuple[int, int]]:
        return {"head_": (self.k, self.n)}

    def _labels(self, rng: samples.Rng) -> Array:
        is_ignored = (np.arange(self.rows) % 5 % 3 == 1) & self.ignores | (self.n == 0)
        return np.where(is_ignored, -100, rng.integers(0, max(self.n, 1), self.rows))

    def described(self) -> Inputs:
        is_double = self.dtype == "float64" and self.kind not in _PACKED
        shape = (self.rows,) if self.reduction == "none" else ()
        dy = {"dy": Normal(shape, "float64" if is_double else "float32", 2)}
        labels = Table((self.rows,), self.label_dtype, self._labels)
        return {**self.layer_inputs(), "labels": labels, **(dy if self.autograd else {})}

    @property
    def trained(self) -> Sequence[str]:
        return () if self.only_x else _TRAINED

    def apply(
        self, x: Tensor, layers: list[ops.Operands], given: dict[str, Tensor]
    ) -> list[Tensor]:
        options = (-100, self.reduction, self.chunk_rows)
        return [ops.linear_cross_entropy(x, layers[0], given["labels"], *options)]

    def exact(self, **arrays: Array) -> list[Any]:
        x, (head,), labels = arrays["x"], self.formulas(arrays), arrays["labels"].ravel()
        rows = np.flatnonzero(labels != -100)
        logits = head.forward(head.read(x).map(lambda a: a[rows]))
        peaks = logits.value.max(1, keepdims=True, initial=-np.inf)
        totals = np.log(np.exp(logits.value - peaks).sum(1, keepdims=True)) + peaks
        softmax, onehot = np.exp(logits.value - totals), np.arange(self.n) == labels[rows, None]
        # A logit moves the loss by its entry of softmax - onehot, and the softmax in proportion.
        total_squares = np.nan_to_num(softmax**2 * logits.squares).sum(1, keepdims=True)
        squares = np.nan_to_num((softmax - onehot) ** 2) * logits.squares + (
            1e-6 * logits.value * onehot
        ) ** 2 * (head.dtype != "float64")
        own = Approximate((totals - logits.value)[onehot], np.nan_to_num(squares).sum(1))

        def scattered(array: Array) -> Array:
            whole = np.zeros((len(labels), *array.shape[1:]))
            whole[rows] = array
            return whole

        share = 1 / max(len(rows), 1) if self.reduction == "mean" else 1
        if self.reduction == "none":
            loss = own.map(scattered).output(arrays["labels"].shape)
        else:
            loss = Approximate(share * own.value.sum(), share**2 * own.squares.sum()).output(())
        if not self.autograd:
            return [loss]
        weights = share * np.broadcast_to(reference.wide(arrays["dy"]), labels.shape)[rows, None]
        squares = np.nan_to_num(softmax**2) * (
            2 * logits.squares + 2 * total_squares + reference.sum_noise(head.dtype) ** 2
        )
        dy = Approximate(softmax - onehot, squares).rounded(head.dtype) * Approximate.exactly(
            weights
        )
        parts = -(-len(rows) // self.chunk_rows) if self.chunk_rows else 1
        dx, grads = head.backward(dy.rounded(head.dtype), parts)
        x_grad = dx.rounded(head.dtype).map(scattered).output(x.shape)
        return [loss, x_grad, *([] if self.only_x else grads)]
