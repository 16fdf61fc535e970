"""The dense linear layer."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from benchmark.harness import Case, Sample
from paddle_ext.check import families

SHAPES = [(16384, 768, 768), (16384, 768, 3072), (16384, 3072, 768), (8192, 4096, 4096)]
SHAPES += [(8192, 4096, 11008), (512, 1024, 1024), (65536, 256, 256), (65536, 64, 64)]
SHAPES += [(9915, 1024, 1024), (12000, 1024, 1024)]


class Linear(Sample):
    def __init__(self, m: int, k: int, n: int, transposed: bool) -> None:
        super().__init__(families.Linear(rows=m, k=k, n=n, dtype="bfloat16", transposed=transposed))
        self.transposed = transposed
        self.weight = self.torch.weight.T if transposed else self.torch.weight
        self.label = f"{m} x {k} x {n}" + (", [N, K] weight" if transposed else "")

    def _products(self, dtype: torch.dtype = torch.bfloat16) -> list[torch.Tensor]:
        x, weight, dy = (t.to(dtype) for t in (self.torch.x, self.weight, self.torch.dy))
        return [dy @ weight.T, dy.T @ x if self.transposed else x.T @ dy]

    def forward(self) -> Case:
        x, bias = self.torch.x, self.torch.bias
        return self.case(
            "linear_v2",
            self.label,
            lambda: [x.double() @ self.weight.double() + bias],
            floor=lambda: torch.addmm(bias, x, self.weight),
        )

    def backward(self) -> Case:
        return self.case(
            "linear_v2_grad",
            self.label,
            lambda: [*self._products(torch.float64), self.torch.dy.double().sum(0)],
            floor=self._products,
            peers={"upstream's steps": lambda: [*self._products(), self.torch.dy.sum(0)]},
        )


def _layers() -> Iterator[Linear]:
    return (Linear(*shape, transposed) for transposed in (False, True) for shape in SHAPES)


def backward() -> Iterator[Case]:
    return (layer.backward() for layer in _layers())


def forward() -> Iterator[Case]:
    return (layer.forward() for layer in _layers())
