"""The 2-bit formats, on the expert shapes of ERNIE-4.5."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from benchmark.harness import Case, normal, specs, to_paddle, to_torch
from paddle_ext import kernel_for, ops, quant
from paddle_ext.check import reference, samples

METHODS = ("weight_only_int2", "weight_only_int2.5")
NAMES = ("zipped_weight", "local_scale", "code_scale", "code_zp", "super_scale")
ROWS = [1, 16, 64, 128, 512, 1024, 1536, 2048, 8192, 20000]


def _on_gpu(array: np.ndarray, batch: int) -> torch.Tensor:
    is_bfloat16 = array.dtype == "bfloat16"
    tensor = torch.from_numpy(array.view(np.int16) if is_bfloat16 else array).cuda()
    return torch.stack([tensor.view(torch.bfloat16) if is_bfloat16 else tensor] * batch)


def _specs(tensors: Sequence[torch.Tensor | None], method: str) -> dict[str, Any]:
    return specs(**dict(zip(NAMES, tensors, strict=True)), quant_method=method)


def _label(shape: Sequence[int], method: str) -> str:
    return f"{' x '.join(map(str, shape))}, {method.removeprefix('weight_only_')}"


def unzipping(batch: int, k: int, n: int, method: str) -> Case:
    """A strip of columns is decoded by the reference, and repeated across the matrix."""
    strip, make = 64, samples.int2_weight if method == METHODS[0] else samples.int25_weight
    arrays = make(np.random.default_rng(0), k, strip, "bfloat16")
    *tensors, out = (
        None if a is None else _on_gpu(a, batch).tile(n // strip)
        for a in [*arrays, reference.unzip(*arrays)]
    )
    inputs, filled = [to_paddle(tensor) for tensor in tensors], torch.empty_like(out)
    return Case(
        _label([batch, k, n], method),
        lambda: [ops.winx_unzip(*inputs, method)],  # type: ignore[call-arg]
        lambda: [out],
        kernel_for("winx_unzip", **_specs(tensors, method)),
        floor=lambda: filled.fill_(1.5),
    )


def unzip() -> Iterator[Case]:
    shapes = [(2, 8192, 7168), (4, 3584, 8192)]
    return (unzipping(*shape, method) for shape in shapes for method in METHODS)


class Layer:
    def __init__(self, k: int, n: int, method: str) -> None:
        self.k, self.n, self.method = k, n, method
        self.weight = to_paddle(normal(k, n) / 50)
        self.packed = quant.winx_zip(self.weight, method)
        self.decoded = ops.winx_unzip(*self.packed, method)
        self.dense = to_torch(self.decoded)
        self.specs = _specs([None if t is None else to_torch(t) for t in self.packed], method)

    def encoding(self) -> Case:
        """The check is that it repeats itself. Its quality is in the label."""
        original = to_torch(self.weight).double()
        error = ((self.dense - original).square().mean() / original.var()).item()
        return Case(
            f"{_label([self.k, self.n], self.method)}, error {error:.4f}",
            lambda: [ops.winx_unzip(*quant._encode(self.weight, self.method, None), self.method)],
            lambda: [self.dense],
            kernel_for("winx_zip_int2", **specs(weight=self.dense)),
            floor=self.dense.neg,
        )

    def product(self, m: int, backward: bool) -> Case:
        x, dy = normal(m, self.k), normal(m, self.n)
        inputs = [to_paddle(x), *self.packed, *([to_paddle(dy)] if backward else [])]
        op: Any = ops.wintx_linear_grad if backward else ops.wintx_linear

        def product(weight: torch.Tensor) -> torch.Tensor:
            return dy.to(weight.dtype) @ weight.T if backward else x.to(weight.dtype) @ weight

        def unzip_first() -> Any:
            weight = ops.winx_unzip(*self.packed, self.method)
            return ops.linear_v2(inputs[-1 if backward else 0], weight, None, backward)

        return Case(
            f"{_label([self.k, self.n], self.method)}, M = {m}",
            lambda: [op(*inputs, self.method)],
            lambda: [product(self.dense.double())],
            kernel_for(op.__name__, **self.specs, **specs(x=x, out_grad=dy if backward else None)),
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
