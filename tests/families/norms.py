"""Layer norm and RMS norm."""

import numpy as np
import paddle
from support import FLOATS, HALVES, subsets

from families.base import Family, attribute, family, normal, option, size
from paddle_ext import ops
from paddle_ext.check import reference
from paddle_ext.ops import norm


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
