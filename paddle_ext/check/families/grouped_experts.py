"""A whole mixture of experts with adapters, in both directions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import paddle

from paddle_ext import formats
from paddle_ext._runtime.arrays import Array
from paddle_ext._runtime.compat import Tensor
from paddle_ext.check import reference, samples
from paddle_ext.check.approximate import Approximate
from paddle_ext.check.families.asymmetric import Levels, dequantize_asymmetric
from paddle_ext.check.families.base import (
    HALVES,
    Family,
    attribute,
    layer_scales,
    leaf,
    option,
    size,
)
from paddle_ext.check.families.layers import SCALING, LayerFormulas, activation_and_slope, inputs_of
from paddle_ext.check.samples import Codes, Input, Inputs, Normal, Rng, Table, Uniform
from paddle_ext.formats.weight_only import WeightOnlyFormat
from paddle_ext.nn.lora import ADAPTER_KEYS
from paddle_ext.ops import layers as ops

_KINDS = {
    "int4": formats.INT4,
    "int8": formats.INT8,
    "int2": formats.INT2,
    "interleaved": formats.INT2,
}


@dataclass(frozen=True, kw_only=True)
class GroupedExperts(Family):
    rows: int = size(9, 200)
    hidden: int = size(128, 320, step=64)
    inner: int = size(64, 320, step=64)
    rank: int = size(8, 72)
    """0 for no adapters."""
    experts: int = option(3, 1, 7)
    top_k: int = option(2, 1, 3)
    busiest: float = option(0.0, 0.5, 1.0)
    """The share of the slots that go to the last expert, besides its turn."""
    dtype: str = option(*HALVES, "float32")
    half: str | None = option(None, "float16")
    """The scales' dtype, if it does not follow from x's."""
    kind: str = option(*_KINDS)
    group_size: int = option(-1, 32, 64, 128)
    zero_point: bool = option(False, True)
    adapted: tuple[str, ...] = option(("up_gate_", "down_"), ("up_gate_",), ("down_",))
    id_dtype: str = option("int64", "int32")
    dropout: float = option(0.0, 0.25)
    activation: str = attribute(*ops.ACTIVATIONS)
    autograd: bool = option(False, True)

    codes = tuple(p + name for p in ("up_gate_", "down_") for name in ("code_scale", "code_zp"))

    @property
    def format(self) -> formats.Format:
        """int2 has neither groups nor zero points to choose."""
        kind = _KINDS[self.kind]
        return kind if kind is formats.INT2 else replace(kind, group_size=self.group_size)

    def layers(self) -> dict[str, tuple[int, int]]:
        return {"up_gate_": (self.hidden, 2 * self.inner), "down_": (self.inner, self.hidden)}

    def _ids(self, rng: Rng) -> Array:
        shape = self.rows, self.top_k
        return np.where(
            rng.random(shape) < self.busiest, self.experts - 1, rng.integers(0, self.experts, shape)
        )

    def _described(self, k: int, n: int, rank: int) -> Iterator[tuple[str, Input | None]]:
        kind, spread, count = self.format, max(k, 1) ** -0.5, self.experts
        half, is_int2 = self.half or formats.half_for(self.dtype), kind is formats.INT2
        gain = 0.6 if is_int2 else 8
        weight = samples.packed_weight(kind, k, n, half, kind.group_size, [count], gain * spread)
        yield from weight.items()
        if self.zero_point and isinstance(kind, WeightOnlyFormat) and (scale := weight[kind.scale]):
            yield "zero_point", Levels(scale.shape, "int8", kind.bits)
        yield "lora_a", Normal((count, k, rank), "float32", 0, spread) if rank else None
        yield "lora_b", Normal((count, rank, n), "float32", 0, rank**-0.5) if rank else None
        yield "seed", Codes((1,), "int64") if rank and self.dropout else None

    def described(self) -> Inputs:
        slots = self.rows, self.top_k
        inputs: dict[str, Input | None] = {
            "x": Normal((self.rows, self.hidden), self.dtype),
            "expert_ids": Table(slots, self.id_dtype, self._ids),
            "weights": Uniform(slots, "float32", 0.1, 1),
        }
        for prefix, sizes in self.layers().items():
            rank = self.rank if prefix in self.adapted else 0
            inputs |= {prefix + name: each for name, each in self._described(*sizes, rank)}
        return inputs | ({"dy": inputs["x"]} if self.autograd else {})

    def _operands(self, given: dict[str, Tensor], k: int, n: int) -> ops.Operands:
        kind, adapter = (
            self.format,
            (given["lora_a"], given["lora_b"], given["seed"], SCALING, self.dropout),
        )
        weight = [*kind.weight(given), *([given["zero_point"]] if "zero_point" in given else [])]
        algo = ops.INTERLEAVED_INT2 if self.kind == "interleaved" else kind.algo
        return ops.packed_operands(
            weight, None, None, (algo, kind.group_size, k, n, False), adapter
        )

    def run(self, **given: Tensor) -> list[Tensor]:
        """The result; and with autograd the gradients of x, the weights and the adapters."""
        names = [
            "x",
            "weights",
            *(prefix + name for prefix in self.layers() for name in ADAPTER_KEYS),
        ]
        leaves = {n: leaf(given[n]) for n in names if self.autograd and given[n] is not None}
        given |= leaves
        up_gate, down = (
            self._operands(inputs_of(given, p), *each) for p, each in self.layers().items()
        )
        routing = given["expert_ids"], given["weights"]
        out = ops.grouped_experts(given["x"], *routing, up_gate, down, self.activation)
        return [out, *paddle.grad(out, list(leaves.values()), given["dy"])] if leaves else [out]

    def _formulas(self, arrays: Mapping[str, Array], prefix: str, expert: int) -> LayerFormulas:
        stacks, kind = inputs_of(arrays, prefix), self.format
        own = {n: a if a is None or n == "seed" else a[expert] for n, a in stacks.items()}
        codes, *others, scales = kind.weight(own)
        scales = layer_scales(scales, arrays["x"])
        if isinstance(kind, WeightOnlyFormat):
            dense = dequantize_asymmetric(
                codes, scales, own.get("zero_point"), kind.bits, kind.group_size
            )
        elif self.kind == "interleaved":
            dense = reference.unshuffle(
                reference.unzip(reference.deinterleave(codes), *others, scales)
            )
        else:
            dense = reference.unzip(codes, *others, scales)
        sizes = self.layers()[prefix]
        return LayerFormulas(
            Approximate.exactly(dense), scales.dtype, own | {"bias": None}, sizes, self.dropout
        )

    def _expert(
        self, arrays: Mapping[str, Array], expert: int
    ) -> tuple[list[Approximate], list[Any]]:
        """For each of its slots the result, dx and the weight's gradient; and its adapters'."""
        up_gate, down = (self._formulas(arrays, prefix, expert) for prefix in self.layers())
        ids, dtype, inner = arrays["expert_ids"].ravel(), down.dtype, self.inner
        slots, first_row = np.flatnonzero(ids == expert), int((ids < expert).sum())

        def of_slots(name: str) -> Approximate:
            return down.read(arrays[name]).map(lambda a: a[slots // self.top_k])

        wide = up_gate.forward(of_slots("x"), first_row)
        gate, up = wide.map(lambda a: a[:, :inner]), wide.map(lambda a: a[:, inner:])
        function, slope = activation_and_slope(self.activation)
        weights, activated = (
            Approximate.exactly(arrays["weights"].reshape(-1, 1)[slots]),
            gate.through(function),
        )
        out = down.forward((weights * activated * up).rounded(dtype), first_row)
        if not self.autograd:
            return [out], []
        act_grad, down_grads = down.backward(of_slots("dy"))
        weights_grad = (act_grad * activated * up).times(
            Approximate.exactly(np.ones((inner, 1))), dtype
        )
        parts = [weights * act_grad * up * gate.through(slope), weights * act_grad * activated]
        dx, grads = up_gate.backward(Approximate.joined(parts, 1).rounded(dtype))
        return [out, dx, weights_grad], [*grads, *down_grads]

    def exact(self, **arrays: Array) -> list[Any]:
        x, ids = arrays["x"], arrays["expert_ids"]
        by_row, grads = zip(*(self._expert(arrays, e) for e in range(self.experts)), strict=True)
        rows = np.argsort(np.argsort(ids, None, kind="stable")).reshape(ids.shape)
        out, *others = (
            Approximate.joined(each, 0).map(lambda a: a[rows]) for each in zip(*by_row, strict=True)
        )
        dtype = layer_scales(arrays[f"down_{self.format.scale}"], x).dtype
        sums = [
            each.map(lambda a: a.sum(1)).rounded(dtype).output(x.shape)
            for each in (out, *others[:1])
        ]
        stacks = [
            tuple(map(np.stack, zip(*each, strict=True))) for each in zip(*grads, strict=True)
        ]
        return [*sums, *(each.output(ids.shape) for each in others[1:]), *stacks]
