"""One layer's LoRA step, forward and backward through autograd."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import paddle
import torch

from benchmark import block, weight_only
from benchmark.harness import Case, normal, to_paddle
from paddle_ext import formats
from paddle_ext._runtime.compat import Tensor
from paddle_ext.check import reference
from paddle_ext.check.families.base import Seed, leaf
from paddle_ext.library import Kernel
from paddle_ext.ops import lora

SCALING, GROUP_SIZE = 2.0, 128
SHAPES = [(4096, 4096, 4096), (4096, 4096, 14336), (512, 4096, 4096), (8192, 1024, 1024)]


class Step:
    """On a frozen weight, in int4 or else in bf16, with fp32 adapters."""

    def __init__(
        self, m: int, k: int, n: int, is_packed: bool, rank: int = 16, dropout: float = 0.0
    ) -> None:
        self.is_packed, self.dropout = is_packed, dropout
        self.layer = weight_only.Layer(n, k, 4, GROUP_SIZE)
        sizes = [(k, rank), (rank, n)]
        self.adapters = [normal(*size, dtype=torch.float32) / size[0] ** 0.5 / 4 for size in sizes]
        self.x, self.dy, seed = normal(m, k), normal(m, n), torch.tensor([7], device="cuda")
        tensors = [self.x, *self.adapters, self.dy, self.layer.dense.T.contiguous(), seed]
        *self.trained, self.shared_dy, self.weight, self.seed = map(to_paddle, tensors)
        kept = reference.dropout_mask(seed.cpu().numpy(), (m, k), dropout) if dropout else None
        self.kept = None if kept is None else torch.from_numpy(kept).cuda()

    def ours(self) -> list[Tensor]:
        x, a, b = leaves = list(map(leaf, self.trained))
        adapter = (a, b, self.seed if self.dropout else None, SCALING, self.dropout)
        if self.is_packed:
            kind, layer = formats.QuantConfig("weight_only_int4", GROUP_SIZE).format, self.layer
            weight = kind.tensors(layer.packed, layer.scale)
            out = kind.linear(x, weight, None, (layer.k, layer.n), adapter=adapter)
        else:
            out = lora.ON_FLOAT.run((x, self.weight, None), (False,), adapter)
        end = Seed.apply(out, out_grads=[self.shared_dy])
        return [out.detach(), *paddle.grad(end, leaves, end.detach())]

    def in_torch(self, dtype: torch.dtype) -> list[torch.Tensor]:
        """Upstream's steps, with our dropout mask."""
        x, a, b = leaves = [t.detach().requires_grad_() for t in (self.x.to(dtype), *self.adapters)]
        if self.is_packed and dtype == torch.bfloat16:
            out = block.DequantizeAndMultiply.apply(x, self.layer)
        else:
            out = x @ self.layer.dense.T.to(dtype)
        dropped = x if self.kept is None else x * self.kept
        out = out + dropped @ a.to(dtype) @ (b * (SCALING / (1 - self.dropout))).to(dtype)
        return [out.detach(), *torch.autograd.grad(out, leaves, self.dy.to(dtype))]

    def products(self) -> None:
        torch.mm(self.x, self.layer.dense.T)
        torch.mm(self.dy, self.layer.dense)

    def case(self, shape: str) -> Case:
        return Case(
            shape,
            self.ours,
            functools.partial(self.in_torch, torch.float64),
            Kernel("several", 0),
            floor=self.products,
            peers={"upstream's steps": functools.partial(self.in_torch, torch.bfloat16)},
            slack=block.SLACK,
        )


def layers() -> Iterator[Case]:
    for name, is_packed in [("int4", True), ("bf16", False)]:
        for m, k, n in SHAPES:
            yield Step(m, k, n, is_packed).case(f"{m} x {k} x {n}, {name}")


def ranks() -> Iterator[Case]:
    for m, k, n in [SHAPES[0], (3000, 3584, 18944)]:
        for rank, dropout in [(16, 0.0), (32, 0.0), (64, 0.0), (128, 0.0), (16, 0.05), (64, 0.05)]:
            label = f"{m} x {k} x {n}, rank {rank}" + (f", dropout {dropout}" if dropout else "")
            yield Step(m, k, n, True, rank, dropout).case(label)
