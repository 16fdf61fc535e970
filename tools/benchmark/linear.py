"""The dense linear layer."""

from __future__ import annotations

from collections.abc import Iterator

import paddle
import torch

from benchmark.harness import Case, backward_of, normal, specs, to_paddle
from paddle_ext import kernel_for, ops

SHAPES = [(16384, 768, 768), (16384, 768, 3072), (16384, 3072, 768), (8192, 4096, 4096)]
SHAPES += [(8192, 4096, 11008), (512, 1024, 1024), (65536, 256, 256), (65536, 64, 64)]


class Linear:
    def __init__(self, m: int, k: int, n: int, transposed: bool) -> None:
        self.x, self.bias, self.dy = normal(m, k), normal(n), normal(m, n)
        stored = normal(n, k) if transposed else normal(k, n)
        self.weight, self.transposed = stored.T if transposed else stored, transposed
        self.inputs = to_paddle(self.x), to_paddle(stored), to_paddle(self.bias)
        self.specs = specs(input=self.x, weight=stored, bias=self.bias, transpose_weight=transposed)
        self.label = f"{m} x {k} x {n}" + (", [N, K] weight" if transposed else "")

    def _products(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        x, weight, dy = tensors or (self.x, self.weight, self.dy)
        return [dy @ weight.T, dy.T @ x if self.transposed else x.T @ dy]

    def forward(self) -> Case:
        builtin = paddle.nn.functional.linear
        return Case(
            self.label,
            lambda: [ops.linear_v2(*self.inputs, self.transposed)],
            lambda: [self.x.double() @ self.weight.double() + self.bias],
            kernel_for("linear_v2", **self.specs),
            floor=lambda: torch.addmm(self.bias, self.x, self.weight),
            builtin=None if self.transposed else lambda: lambda: builtin(*self.inputs),
        )

    def backward(self) -> Case:
        out_grad = to_paddle(self.dy)
        builtin = paddle.nn.functional.linear
        return Case(
            self.label,
            lambda: ops.linear_v2_grad(*self.inputs, out_grad, self.transposed),
            lambda: [
                *self._products(self.x.double(), self.weight.double(), self.dy.double()),
                self.dy.double().sum(0),
            ],
            kernel_for("linear_v2_grad", **self.specs, **specs(out_grad=self.dy)),
            floor=self._products,
            peers={"upstream's steps": lambda: [*self._products(), self.dy.sum(0)]},
            builtin=None
            if self.transposed
            else lambda: backward_of(builtin, self.inputs, out_grad),
        )


def _layers() -> Iterator[Linear]:
    return (Linear(*shape, transposed) for transposed in (False, True) for shape in SHAPES)


def backward() -> Iterator[Case]:
    return (layer.backward() for layer in _layers())


def forward() -> Iterator[Case]:
    return (layer.forward() for layer in _layers())
