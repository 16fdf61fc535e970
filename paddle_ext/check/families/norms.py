"""Layer norm and RMS norm."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from paddle_ext._runtime.arrays import Array
from paddle_ext._runtime.compat import Tensor
from paddle_ext.check import reference
from paddle_ext.check.families.base import (
    FLOATS,
    HALVES,
    Family,
    OpCall,
    any_of,
    attribute,
    backward_of,
    leaf,
    option,
    size,
)
from paddle_ext.check.samples import Inputs, Normal, OffCentreRows, Rng
from paddle_ext.ops import norm


@dataclass(frozen=True, kw_only=True)
class _AnyNorm(Family):
    rows: int = size(37, 400)
    width: int = size(72, 1200)
    dtype: str = option(*FLOATS)
    wide_parameters: bool = option(False, True)
    has_scale: bool = option(True, False)
    has_bias: bool = option(True, False)
    epsilon: float = attribute(1e-5, 1e-3)
    variant: str = attribute("auto", "generic")

    @property
    def term(self) -> float:
        if self.width >= 16:
            return 0
        return self.rows**0.5 + (self.epsilon**-0.5 if self.width == 1 else 0)

    def described(self) -> Inputs:
        wide = "float32" if self.wide_parameters and self.dtype in HALVES else self.dtype
        return {
            "x": OffCentreRows((self.rows, self.width), self.dtype, mean=0.3),
            "scale": Normal((self.width,), wide, mean=1) if self.has_scale else None,
            "bias": Normal((self.width,), wide) if self.has_bias else None,
            "dy": Normal((self.rows, self.width), self.dtype),
        }


@dataclass(frozen=True, kw_only=True)
class LayerNorm(_AnyNorm):
    wanted: tuple[str, ...] = any_of("x", "scale", "bias")

    def run(self, x: Tensor, scale: Tensor, bias: Tensor, dy: Tensor) -> list[Tensor]:
        options = {"epsilon": self.epsilon, "variant": self.variant}
        out, *saved = self.ops.layer_norm(x, scale, bias, **options)
        grads = self.ops.layer_norm_grad(x, scale, bias, *saved, dy, **options, wanted=self.wanted)
        return [out, *saved, *grads]

    def exact(self, x: Array, scale: Array, bias: Array, dy: Array) -> list[Array]:
        forward = reference.layer_norm(x, scale, bias, self.epsilon)
        grads = reference.layer_norm_grad(x, scale, dy, self.epsilon)
        named = zip(("x", "scale", "bias"), (x, scale, bias), grads, strict=True)
        return [
            *(forward if self.width else map(np.nan_to_num, forward)),
            *(g if name in self.wanted and a is not None else None for name, a, g in named),
        ]

    def builtin(self, call: OpCall) -> Callable[[], Any] | None:
        def layer_norm(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
            return paddle.nn.functional.layer_norm(x, self.width, scale, bias, self.epsilon)

        if call.op == "layer_norm":
            return lambda: layer_norm(*call.args)
        return (
            backward_of(layer_norm, call.args[:3], call.args[5]) if len(self.wanted) == 3 else None
        )


@dataclass(frozen=True, kw_only=True)
class FusedNorm(_AnyNorm):
    """RMS norm, and both norms with a residual. Only autograd reaches their gradients."""

    centered: bool = option(True, False)
    has_residual: bool = option(True, False)
    autograd: bool = option(False, True)

    def described(self) -> Inputs:
        like_x = Normal((self.rows, self.width), self.dtype) if self.has_residual else None
        inputs = {**super().described(), "residual": like_x, "dsum": like_x}
        unused = [] if self.autograd else ["dy", "dsum"]
        return inputs | dict.fromkeys(unused if self.centered else [*unused, "bias"])

    def inputs(self, rng: Rng) -> dict[str, Array]:
        """It is the sum whose rows must have a variance of 1."""
        arrays = super().inputs(rng)
        return arrays | ({"x": arrays["x"] - arrays["residual"]} if self.has_residual else {})

    def forward(self, x: Tensor, residual: Tensor, scale: Tensor, bias: Tensor) -> list[Tensor]:
        parameters = (scale, bias) if self.centered else (scale,)
        attrs = (self.epsilon, 1, self.variant)
        if residual is None:
            return (norm.LAYER_NORM if self.centered else norm.RMS_NORM)((x, *parameters), attrs)[
                :1
            ]
        op = norm.ADD_LAYER_NORM if self.centered else norm.ADD_RMS_NORM
        return op((x, residual, *parameters), attrs)[:2]

    def run(
        self, x: Tensor, scale: Tensor, bias: Tensor, dy: Tensor, residual: Tensor, dsum: Tensor
    ) -> list[Tensor]:
        if not self.autograd:
            return self.forward(x, residual, scale, bias)
        leaves = list(map(leaf, (x, residual, scale, bias)))
        outs, present = self.forward(*leaves), [t for t in leaves if t is not None]
        return [*outs, *paddle.grad(outs, present, [dy, dsum][: len(outs)])]

    def exact(
        self, x: Array, scale: Array, bias: Array, dy: Array, residual: Array, dsum: Array
    ) -> list[Array]:
        total = x if residual is None else x + residual
        out = reference.layer_norm(total, scale, bias, self.epsilon, self.centered)[0]
        outs = [out] if residual is None else [out, total]
        if not self.autograd:
            return outs
        x_grad, *others = reference.layer_norm_grad(total, scale, dy, self.epsilon, self.centered)
        x_grad += 0 if residual is None else dsum.astype("float64")
        grads = zip((x, residual, scale, bias), (x_grad, x_grad, *others), strict=True)
        return [*outs, *(grad for array, grad in grads if array is not None)]
