"""The mixture of experts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from paddle_ext import formats
from paddle_ext._runtime.arrays import Array
from paddle_ext._runtime.compat import Tensor
from paddle_ext.check import reference, samples
from paddle_ext.check.families.base import (
    HALVES,
    Family,
    attribute,
    option,
    rounds_int2_experts,
    size,
)
from paddle_ext.check.samples import Input, Inputs, Normal, Rng, Table
from paddle_ext.formats import INT2
from paddle_ext.formats.experts import LAYERS, argument_names


@dataclass(frozen=True, kw_only=True)
class Routing(Family):
    rows: int = size(37, 600)
    width: int = size(24, 200)
    experts: int = option(5, 70)
    dtype: str = option(*HALVES)
    top_k: int = attribute(2, 1, 5)
    normalize: bool = attribute(False, True)

    codes = ("logits",)  # They choose the rows.

    def described(self) -> Inputs:
        return {
            "x": Normal((self.rows, self.width), self.dtype),
            "logits": Normal((self.rows, self.experts), "float32"),
        }

    def run(self, x: Tensor, logits: Tensor) -> list[Tensor]:
        by_expert, _, weights, rows = self.ops.moe_dispatch(
            x, logits, self.top_k, normalize=self.normalize
        )
        return [by_expert, weights, self.ops.moe_combine(by_expert, weights, rows)]

    def exact(self, x: Array, logits: Array) -> list[Array]:
        _, weights, rows = reference.route(logits, self.top_k, None, self.normalize)
        by_expert = x[np.argsort(rows, None) // self.top_k]
        return [by_expert, weights, reference.combine(by_expert, weights, rows)]


@dataclass(frozen=True, kw_only=True)
class _AnyExperts(Family):
    rows: int = size(20, 600)
    hidden: int = size(64, 320, step=64)
    inner: int = size(64, 320, step=64)
    experts: int = option(2, 1, 9)
    dtype: str = option(*HALVES)
    has_bias: bool = option(True, False)
    low_latency: bool = attribute(False, True)

    algo: ClassVar[str]

    def _counts(self, rng: Rng) -> Array:
        counts = np.sort(rng.integers(0, self.rows + 1, self.experts))
        return counts if self.low_latency else np.append(counts[:-1], self.rows)

    def described(self) -> Inputs:
        kind, both = formats.FORMATS[self.algo], 2 * self.inner
        rows = (self.experts, self.rows) if self.low_latency else (self.rows,)
        inputs: dict[str, Input | None] = {
            "x": Normal((*rows, self.hidden), self.dtype),
            "counts": Table((self.experts,), "int64", self._counts),
            "up_gate_proj_bias": Normal((self.experts, both), self.dtype)
            if self.has_bias
            else None,
        }
        for layer, (k, n) in zip(
            LAYERS, [(self.hidden, both), (self.inner, self.hidden)], strict=True
        ):
            stack = samples.expert_stack(kind, self.experts, k, n, self.dtype)
            inputs |= zip(argument_names(kind, layer), stack.values(), strict=True)
        return inputs

    def _dense(self, stack: list[Array]) -> Sequence[Array]:
        """Each expert's [K, N]."""
        raise NotImplementedError

    def exact(
        self, x: Array, counts: Array, up_gate_proj_bias: Array, **weights: Array
    ) -> list[Array]:
        out, slack = np.zeros((2, *x.shape))
        if counts.max() > x.shape[-2]:  # Only a GPU gets here.
            return [out + np.nan]
        kind, biases = formats.FORMATS[self.algo], up_gate_proj_bias
        layers = [
            self._dense([weights[n] for n in argument_names(kind, layer)]) for layer in LAYERS
        ]
        for e, (up_gate, down) in enumerate(zip(*layers, strict=True)):
            rows = (
                (e, slice(counts[e])) if self.low_latency else slice(e and counts[e - 1], counts[e])
            )
            out[rows], slack[rows] = reference.expert_ffn(
                x[rows], up_gate, down, None if biases is None else biases[e]
            )
        return [(out, slack)]

    def flops(self, op: str) -> int:
        return 6 * self.rows * self.hidden * self.inner


@dataclass(frozen=True, kw_only=True)
class Experts(_AnyExperts):
    algo = INT2.algo
    codes = tuple(f"{layer}_{name}" for layer in LAYERS for name in ("code_scale", "code_zp"))

    def run(self, x: Tensor, counts: Tensor, **weights: Tensor) -> list[Tensor]:
        options = {"used_in_ep_low_latency": self.low_latency}
        return [self.ops.moe_expert_ffn_wint2(x, counts, **weights, **options)]

    def _dense(self, stack: list[Array]) -> Sequence[Array]:
        interleaved, *scales = stack
        rounded = rounds_int2_experts(self.rows, self.experts, self.low_latency)
        plain = [reference.deinterleave(interleaved), *scales]
        return reference.unshuffle(reference.dequantize(self.algo, plain, rounded))


@dataclass(frozen=True, kw_only=True)
class WeightOnlyExperts(_AnyExperts):
    algo: str = option("weight_only_int4", "weight_only_int8")  # type: ignore[misc]

    def run(self, x: Tensor, counts: Tensor, **weights: Tensor) -> list[Tensor]:
        options = {"quant_method": self.algo, "used_in_ep_low_latency": self.low_latency}
        return [self.ops.moe_expert_ffn(x, counts, **weights, **options)]

    def _dense(self, stack: list[Array]) -> Sequence[Array]:
        return [reference.dequantize(self.algo, matrix) for matrix in zip(*stack, strict=True)]
