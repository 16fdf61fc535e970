"""The 2-bit formats, on the expert shapes of ERNIE-4.5."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from benchmark.harness import Case, Sample, kernel_of, normal, to_paddle, to_torch
from paddle_ext import ops, quant
from paddle_ext._runtime.arrays import to_array
from paddle_ext.check import families, reference, samples
from paddle_ext.check.families.base import rounds_weights
from paddle_ext.formats import FORMATS, INT2, INT25, Format
from paddle_ext.formats.base import CHUNK
from paddle_ext.formats.two_bit import Packed

METHODS = (INT2.algo, INT25.algo)
ROWS = [1, 16, 64, 128, 512, 1024, 1536, 2048, 8192, 20000]


def _on_gpu(array: np.ndarray, batch: int) -> torch.Tensor:
    is_bfloat16 = array.dtype == "bfloat16"
    tensor = torch.from_numpy(array.view(np.int16) if is_bfloat16 else array).cuda()
    return torch.stack([tensor.view(torch.bfloat16) if is_bfloat16 else tensor] * batch)


def _label(shape: Sequence[int], method: str) -> str:
    return f"{' x '.join(map(str, shape))}, {method.removeprefix('weight_only_')}"


def unrounded(kind: Format, weight: Packed) -> torch.Tensor:
    """The [K, N] in float64, for whole models, on which `reference.dequantize` is too slow.

    With scales of 1 the weight decodes to integers, which fp16 holds exactly.
    """
    codes, scales = to_torch(weight.zipped_weight), to_torch(weight.super_scale).double()
    ones = torch.ones_like(scales, dtype=torch.float16)
    if kind.algo == INT25.algo:  # The last word of each group holds a 13-bit scale as well.
        codes, steps = codes.clone(), codes[9::10] & 0x1FFF
        codes[9::10] ^= steps ^ 1
        scales = (steps * scales).repeat_interleave(CHUNK, 0)
    unscaled = weight._replace(zipped_weight=to_paddle(codes), super_scale=to_paddle(ones))
    integers = to_torch(kind.unpack(unscaled))
    exact = integers * scales
    torch.cuda.synchronize()  # Before Paddle reuses the memory of the integers.
    return exact


def unzipping(batch: int, k: int, n: int, method: str) -> Case:
    """A strip of columns is decoded by the reference, and repeated across the matrix."""
    strip = samples.sample(
        samples.packed_weight(FORMATS[method], k, 64, "bfloat16"), np.random.default_rng(0)
    )
    given = {name: _on_gpu(a, batch).tile(n // 64) for name, a in strip.items() if a is not None}
    out = _on_gpu(reference.unzip(*strip.values()), batch).tile(n // 64)
    filled = torch.empty_like(out)
    return Sample(
        families.Unzip(batch=batch, k=k, n=n, dtype="bfloat16", method=method), **given
    ).case(
        "winx_unzip", _label([batch, k, n], method), lambda: [out], floor=lambda: filled.fill_(1.5)
    )


def unzip() -> Iterator[Case]:
    shapes = [(2, 8192, 7168), (4, 3584, 8192)]
    return (unzipping(*shape, method) for shape in shapes for method in METHODS)


class Layer:
    def __init__(self, k: int, n: int, method: str) -> None:
        self.k, self.n, self.method = k, n, method
        self.weight = to_paddle(normal(k, n) / 50)
        self.packed = Packed(*quant.winx_zip(self.weight, method))
        self.decoded = ops.winx_unzip(*self.packed, method)
        self.dense = to_torch(self.decoded)
        self.tensors = {
            name: to_torch(t) for name, t in self.packed._asdict().items() if t is not None
        }

    @functools.cached_property
    def unrounded(self) -> torch.Tensor:
        arrays = [None if tensor is None else to_array(tensor) for tensor in self.packed]
        return torch.from_numpy(reference.dequantize(self.method, arrays, rounded=False)).cuda()

    def encoding(self) -> Case:
        """The check is that it repeats itself. Its quality is in the label."""
        original = to_torch(self.weight).double()
        error = ((self.dense - original).square().mean() / original.var()).item()
        return Case(
            f"{_label([self.k, self.n], self.method)}, error {error:.4f}",
            lambda: [
                ops.winx_unzip(*quant.zip_unchecked(self.weight, self.method, None), self.method)
            ],
            lambda: [self.dense],
            kernel_of("winx_zip_int2", weight=self.weight),
            floor=self.dense.neg,
        )

    def product(self, m: int, backward: bool) -> Case:
        family = families.WintxLinear(
            rows=m, k=self.k, n=self.n, dtype="bfloat16", has_bias=False, method=self.method
        )
        sample = Sample(family, **self.tensors)
        x, dy = sample.torch.x, sample.torch.dy
        rounded = backward or rounds_weights(self.method, m, self.n)

        def product(weight: torch.Tensor) -> torch.Tensor:
            return dy.to(weight.dtype) @ weight.T if backward else x.to(weight.dtype) @ weight

        def unzip_first() -> Any:
            weight = ops.winx_unzip(*self.packed, self.method)
            return ops.linear_v2(sample.paddle["dy" if backward else "x"], weight, None, backward)

        return sample.case(
            "wintx_linear_grad" if backward else "wintx_linear",
            f"{_label([self.k, self.n], self.method)}, M = {m}",
            lambda: [product(self.dense.double() if rounded else self.unrounded)],
            floor=lambda: product(self.dense),
            paddle_peers={"unzip, cuBLAS": unzip_first},
        )


def encoding() -> Iterator[Case]:
    return (Layer(8192, 7168, method).encoding() for method in METHODS)


def _products(backward: bool) -> Iterator[Case]:
    for method in METHODS:
        for shape, rows in [((8192, 7168), ROWS), ((3584, 4096), [16, 300, 2048, 8192])]:
            layer = Layer(*shape, method)
            yield from (layer.product(m, backward) for m in rows)


def forward() -> Iterator[Case]:
    return _products(backward=False)


def backward() -> Iterator[Case]:
    return _products(backward=True)
