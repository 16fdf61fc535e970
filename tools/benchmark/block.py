"""One transformer block's norms and linear layers, forward and backward through autograd.

Attention, the activation and the residual sums are left out, so the block is two chains:

    x -> norm -> qkv          attended -> out -> norm -> up -> down
"""

from __future__ import annotations

import functools
import gc
from collections.abc import Iterator, Sequence
from typing import Any

import paddle
import torch

from benchmark import weight_only
from benchmark.harness import Call, Case, normal, to_paddle
from paddle_ext import functional
from paddle_ext._runtime.compat import Tensor
from paddle_ext.check.families.base import Seed, leaf
from paddle_ext.library import Kernel

SHAPES = [(8192, 1024), (128, 4096), (4096, 4096)]  # Tokens and width.
SLACK = 2.0**-6  # A gradient has been through up to eight roundings to bfloat16.


class Norm:
    def __init__(self, width: int) -> None:
        self.parameters = [normal(width, mean=1), normal(width)]

    def ours(self, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[-1], scale, bias)

    def upstream(self, x: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.layer_norm(x, x.shape[-1:], *parameters)

    exact = upstream


class Dense:
    def __init__(self, k: int, n: int) -> None:
        self.weight = normal(k, n) / k**0.5
        self.parameters = [self.weight, normal(n)]

    def ours(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.linear(x, weight, bias)

    def upstream(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return torch.addmm(bias, x, weight)

    exact = upstream


class DequantizeAndMultiply(torch.autograd.Function):
    """Upstream saves x, and builds the whole float weight again for the gradient."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, layer: weight_only.Layer) -> torch.Tensor:
        context.layer = layer
        context.save_for_backward(x)
        return x @ layer._dequantized().T

    @staticmethod
    def backward(context: Any, out_grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return out_grad @ context.layer._dequantized(), None


class Int4:
    """Frozen and without a bias, since upstream has no gradient for one."""

    def __init__(self, k: int, n: int) -> None:
        self.layer = weight_only.Layer(n, k, bits=4)
        self.weight = self.layer.dense.T
        self.parameters: list[torch.Tensor] = []

    def ours(self, x: Tensor) -> Tensor:
        return functional.weight_only_linear(x, self.layer.packed, None, self.layer.scale, "int4")

    def upstream(self, x: torch.Tensor) -> torch.Tensor:
        return DequantizeAndMultiply.apply(x, self.layer)

    def exact(self, x: torch.Tensor) -> torch.Tensor:
        return x @ self.weight.double()


class Block:
    def __init__(self, tokens: int, width: int, linear: type[Dense | Int4]) -> None:
        sizes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
        qkv, out, up, down = self.linears = [linear(k, n) for k, n in sizes]
        self.chains: list[list[Any]] = [[Norm(width), qkv], [out, Norm(width), up, down]]
        self.out_grads = [normal(tokens, 3 * width), normal(tokens, width)]
        self.leaves = []  # In the order that `forward` takes them.
        for chain in self.chains:
            self.leaves += [normal(tokens, width), *(p for part in chain for p in part.parameters)]
        self.shared_leaves = [to_paddle(tensor) for tensor in self.leaves]
        self.shared_grads = [to_paddle(tensor) for tensor in self.out_grads]
        self.operands = [(normal(tokens, k), normal(tokens, n)) for k, n in sizes]

    def forward(self, side: str, leaves: Sequence[Any]) -> list[Any]:
        remaining, outputs = iter(leaves), []
        for chain in self.chains:
            x = next(remaining)
            for part in chain:
                x = getattr(part, side)(x, *[next(remaining) for _ in part.parameters])
            outputs.append(x)
        return outputs

    def ours(self) -> list[Tensor]:
        """The outputs and all gradients. The leaves are new, so that no gradient is added to."""
        leaves = list(map(leaf, self.shared_leaves))
        outputs = self.forward("ours", leaves)
        end = Seed.apply(*outputs, out_grads=self.shared_grads)
        end.backward(end.detach())
        return [*(out.detach() for out in outputs), *(each.grad.detach() for each in leaves)]

    def in_torch(self, side: str, dtype: torch.dtype) -> list[torch.Tensor]:
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in self.leaves]
        outputs = self.forward(side, leaves)
        grads = torch.autograd.grad(outputs, leaves, [grad.to(dtype) for grad in self.out_grads])
        return [*(out.detach() for out in outputs), *grads]

    def products(self) -> None:
        """The dense GEMMs alone: three for a trained layer, and two for a frozen one."""
        for linear, (x, out_grad) in zip(self.linears, self.operands, strict=True):
            torch.mm(x, linear.weight)
            torch.mm(out_grad, linear.weight.T)
            if linear.parameters:
                torch.mm(x.T, out_grad)


def _warm_up(call: Call) -> None:
    call()
    gc.collect()  # Garbage that is freed during the measured call would hide part of its peak.


def paddle_peak(call: Call) -> int:
    """Paddle 2.6 cannot reset its high-water mark, so ballast first raises the level to it."""
    cuda = paddle.device.cuda
    _warm_up(call)
    torch.cuda.empty_cache()
    ballast = paddle.empty(
        [(cuda.max_memory_allocated() - cuda.memory_allocated()) // 4 + 1], "float32"
    )
    before = cuda.memory_allocated()
    call()
    paddle.device.synchronize()
    del ballast
    cuda.empty_cache()
    return cuda.max_memory_allocated() - before


def torch_peak(call: Call) -> int:
    _warm_up(call)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def cases() -> Iterator[Case]:
    linears: dict[str, type[Dense | Int4]] = {"bf16": Dense, "int4": Int4}
    for name, linear in linears.items():
        for tokens, width in SHAPES:
            block = Block(tokens, width, linear)
            upstream = functools.partial(block.in_torch, "upstream", torch.bfloat16)
            yield Case(
                f"{tokens} x {width}, {name}",
                block.ours,
                functools.partial(block.in_torch, "exact", torch.float64),
                Kernel("several", 0),
                floor=block.products,
                peers={"upstream's steps": upstream},
                slack=SLACK,
                peak_bytes={
                    "ours": paddle_peak(block.ours),
                    "upstream's steps": torch_peak(upstream),
                },
            )
