"""The small calls on which a kernel of ours must agree with Paddle's, or else with float64.

A sample holds the inputs and results of a forward and of its gradient, under the names of the
families' `builtin_op.cc`. Each kernel takes those that it has.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from paddle_ext._runtime import compat, formulas
from paddle_ext._runtime.arrays import Array, Draws

Sample = tuple[dict[str, Array], dict[str, Any]]


class _Sampler:
    def __init__(self, dtype: str) -> None:
        self.dtype, self.rng = dtype, Draws()

    def normal(self, *shape: int, mean: float = 0, spread: float = 1) -> Array:
        return self.rng.normal(mean, spread, shape).astype(self.dtype)

    def rounded(self, **arrays: Array) -> dict[str, Array]:
        return {name: array.astype(self.dtype) for name, array in arrays.items()}

    def norm(self, centered: bool) -> Iterator[Sample]:
        epsilon = 9e-4  # About x's variance, so that a kernel must have read it.
        x, dy = self.normal(3, 4, 48, mean=0.02, spread=0.03), self.normal(3, 4, 48)
        scale, bias = self.normal(48, mean=1), self.normal(48)
        out, mean, variance = formulas.layer_norm(x, scale, bias * centered, epsilon, centered)
        dx, dscale, dbias = formulas.layer_norm_grad(x, scale, dy, epsilon, centered)
        tensors = self.rounded(x=x, scale=scale, bias=bias, out=out, out_grad=dy)
        tensors |= self.rounded(x_grad=dx, scale_grad=dscale, bias_grad=dbias)
        wide = np.promote_types(self.dtype, "float32")
        saved = variance if centered else (variance + epsilon) ** -0.5
        tensors |= {"mean": mean.astype(wide), "variance": saved.astype(wide)}
        yield tensors, {"epsilon": epsilon, "begin_norm_axis": 2, "normalized_shape": [48]}

    def linear(self) -> Iterator[Sample]:
        for transposed in (False, True):
            x, weight = self.normal(2, 5, 24), self.normal(24, 16)
            bias, dy = self.normal(16), self.normal(2, 5, 16)
            out = formulas.linear(x, weight, bias)
            dx, dw, dbias = formulas.linear_grad(x, weight, dy)
            weight, dw = (weight.T, dw.T) if transposed else (weight, dw)
            tensors = self.rounded(input=x, weight=weight, bias=bias, out=out, out_grad=dy)
            tensors |= self.rounded(input_grad=dx, weight_grad=dw, bias_grad=dbias)
            yield tensors, {"transpose_weight": transposed}

    def packed(self, bits: int, group_size: int = -1) -> tuple[Array, Array, Array]:
        """The codes and scales of a [128, 64] weight, and its values."""
        codes = self.rng.int8((64 * bits // 8, 128))
        shape = (64,) if group_size < 0 else (128 // group_size, 64)
        scale = (self.rng.normal(2, 0.5, shape) / 2**bits).astype(self.dtype)
        return codes, scale, formulas.weight_dequantize(codes, scale, bits, group_size)

    def weight_only(self, with_groups: bool, arch: int) -> Iterator[Sample]:
        for bits, group_size in [(8, -1), (4, -1), *([(4, 64)] if with_groups else [])]:
            codes, scale, weight = self.packed(bits, group_size)
            x, bias, dy = self.normal(5, 128), self.normal(64, spread=8), self.normal(5, 64)
            out, dx = formulas.linear(x, weight, bias), formulas.linear(dy, weight.T)
            tensors = self.rounded(x=x, bias=bias, out=out, out_grad=dy, x_grad=dx)
            attrs = {"weight_dtype": f"int{bits}", "arch": arch}
            yield (
                tensors | {"weight": codes, "weight_scale": scale},
                attrs | {"group_size": group_size},
            )

    def dequantize(self) -> Iterator[Sample]:
        for bits in (8, 4):
            codes, scale, weight = self.packed(bits)
            attrs = {"algo": f"weight_only_int{bits}", "out_dtype": self.dtype, "group_size": -1}
            yield {"x": codes, "scale": scale, "out": weight}, attrs

    def rank_attention(self) -> Iterator[Sample]:
        """Slot s holds rank s + 1, where upstream's results are the same as ours."""
        table = np.array([[2, 1, 1, 2, 0], [1, 1, 1, 2, 0], [2, -1, -1, 2, 2], [-1] * 5], np.int32)
        x, param, dy = self.normal(4, 6), self.normal(24, 5), self.normal(4, 5)
        helper = x[table[:, 2::2]] * (table[:, 1::2, None] > 0)
        tensors = self.rounded(
            x=x,
            rank_param=param,
            input_help=helper.reshape(4, 12),
            ins_rank=table[:, :1],
            out=formulas.rank_attention(x, table, param),
            out_grad=dy,
            rank_param_grad=formulas.rank_attention_grad(x, table, param, dy)[1],
        )
        yield tensors | {"rank_offset": table}, {"max_rank": 2, "max_size": 0}


def make_samples(
    kernel: str, dtype: str, arguments: Sequence[str], is_tested: bool
) -> list[Sample]:
    """`arguments` are the names in the kernel's signature. No global random state is touched."""
    sampler = _Sampler(dtype)
    # An untested release may give a GPU a layout of its own, so we try the one that users get.
    arch = 80 if is_tested or not compat.has_gpu() else compat.default_quant_arch()
    # Of Paddle's weight-only kernels, only the forward is right with groups.
    with_groups = kernel == "weight_only_linear" and "group_size" in arguments
    families: dict[str, Callable[[], Iterator[Sample]]] = {
        "layer_norm": lambda: sampler.norm(centered=True),
        "rms_norm": lambda: sampler.norm(centered=False),
        "fused_rms_norm_ext": lambda: sampler.norm(centered=False),
        "linear_v2": sampler.linear,
        "weight_only_linear": lambda: sampler.weight_only(with_groups, arch),
        "weight_dequantize": sampler.dequantize,
        "rank_attention": sampler.rank_attention,
    }
    return list(families[kernel.removesuffix("_grad")]())
