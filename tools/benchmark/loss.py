"""A head and its loss, forward and backward through autograd.

The op waits for the count of its labels, so it is called eagerly and not replayed from a graph.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

import paddle
import torch

from benchmark import block
from benchmark.harness import Case, normal, to_paddle
from paddle_ext import functional
from paddle_ext._runtime.compat import Tensor
from paddle_ext.check.families.base import leaf
from paddle_ext.library import Kernel

SHAPES = [(4096, 4096, 128256), (3000, 3584, 152064)]


class Head:
    """With an [N, K] weight, as a tied head has."""

    def __init__(self, m: int, k: int, n: int, is_trained: bool, ignored: int = 0) -> None:
        self.x, self.weight, self.count = normal(m, k), normal(n, k) / k**0.5, 1 + is_trained
        self.labels = torch.randint(n, (m,), device="cuda")
        self.labels[torch.randperm(m, device="cuda")[:ignored]] = -100
        self.kept, self.dy = self.x[ignored:], normal(m - ignored, n) / n
        one = torch.ones((), device="cuda")
        *self.shared, self.shared_labels, one = map(
            to_paddle, (self.x, self.weight, self.labels, one[None])
        )
        self.one = one.reshape([])

    def ours(self) -> list[Tensor]:
        leaves = list(map(leaf, self.shared[: self.count]))
        x, weight = *leaves, *self.shared[self.count :]
        loss = functional.linear_cross_entropy(x, weight, self.shared_labels, transpose_weight=True)
        return paddle.grad(loss, leaves, self.one)

    def in_torch(self, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
        x, weight = leaves = [t.to(dtype).detach() for t in (self.x, self.weight)]
        leaves = [t.requires_grad_() for t in leaves[: self.count]]
        logits = (x @ weight.T).to(torch.promote_types(dtype, torch.float32))
        return torch.autograd.grad(torch.nn.functional.cross_entropy(logits, self.labels), leaves)

    def products(self) -> None:
        """Of the rows that have a label."""
        torch.mm(self.kept, self.weight.T)
        torch.mm(self.dy, self.weight)
        if self.count > 1:
            torch.mm(self.dy.T, self.kept)

    def case(self, shape: str) -> Case:
        separate = functools.partial(self.in_torch, torch.bfloat16)
        gradients = sum(t.nbytes for t in (self.x, self.weight)[: self.count])
        peaks = {"ours": block.paddle_peak(self.ours), "separate ops": block.torch_peak(separate)}
        return Case(
            shape,
            self.ours,
            functools.partial(self.in_torch, torch.float64),
            Kernel("several", 0),
            floor=self.products,
            peers={"separate ops": separate},
            slack=block.SLACK,
            peak_bytes={name: peak - gradients for name, peak in peaks.items()},
            is_eager=True,
        )


def cases() -> Iterator[Case]:
    for m, k, n in SHAPES:
        yield Head(m, k, n, False).case(f"{m} x {k} x {n}, frozen")
        yield Head(m, k, n, True).case(f"{m} x {k} x {n}, trained")
        yield Head(m, k, n, False, m // 2).case(f"{m} x {k} x {n}, frozen, half ignored")
