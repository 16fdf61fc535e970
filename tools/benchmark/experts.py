"""A LoRA step through one layer's experts, forward and backward, with its routing."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import paddle
import torch

from benchmark import block
from benchmark.harness import Case, draw, normal, to_paddle, to_torch
from paddle_ext._runtime.compat import Tensor
from paddle_ext.check import samples
from paddle_ext.check.families.base import Seed, leaf
from paddle_ext.formats import INT2, INT4, INT8, Format
from paddle_ext.library import Kernel
from paddle_ext.ops import layers as ops

MODELS = {"ERNIE-4.5-21B": (64, 2560, 1536, 6), "Qwen3-30B-A3B": (128, 2048, 768, 8)}
"""The experts, H, I and top_k."""
SCALING = 2.0
INT4_IN_GROUPS: Format = replace(INT4, group_size=128)


class Stack:
    """Random codes, the bf16 [E, K, N] that they stand for, and fp32 adapters."""

    def __init__(self, kind: Format, experts: int, k: int, n: int, rank: int) -> None:
        size = (0.6 if kind is INT2 else 2) * k**-0.5
        tensors = draw(
            samples.packed_weight(kind, k, n, "bfloat16", kind.group_size, [experts], size)
        )
        self.settings = kind.algo, kind.group_size, k, n, False
        self.packed = list(map(to_paddle, tensors.values()))
        self.dense = torch.empty(experts, k, n, dtype=torch.bfloat16, device="cuda")
        for e in range(experts):
            self.dense[e] = to_torch(
                kind.unpack(kind.tensors(*(to_paddle(t[e]) for t in tensors.values())))
            )
            torch.cuda.synchronize()  # Before Paddle reuses that memory.
        shapes = [(k, rank), (rank, n)]
        self.adapters = [normal(experts, *s, dtype=torch.float32) / s[0] ** 0.5 / 4 for s in shapes]


def _choices(tokens: int, experts: int, top_k: int, is_skewed: bool) -> torch.Tensor:
    """Skewed, expert 0 gets a quarter of the rows, for which some tokens choose it twice."""
    ids = torch.rand(tokens, experts - is_skewed, device="cuda").topk(top_k).indices + is_skewed
    return ids * (torch.rand(ids.shape, device="cuda") >= 0.25) if is_skewed else ids


class Step:
    def __init__(self, stacks: list[Stack], tokens: int, top_k: int, is_skewed: bool) -> None:
        experts, hidden, _ = stacks[0].dense.shape
        self.stacks, self.ids = stacks, _choices(tokens, experts, top_k, is_skewed)
        self.ends = self.ids.flatten().bincount(minlength=experts).cumsum(0).int()
        self.dy, weights = normal(tokens, hidden), torch.rand(tokens, top_k, device="cuda")
        self.trained = [normal(tokens, hidden), weights, *(a for s in stacks for a in s.adapters)]
        self.shared = list(map(to_paddle, [self.ids, self.dy, *self.trained]))
        self.rows = {n: normal(tokens * top_k, n) for s in stacks for n in s.dense.shape[1:]}
        self.scratch = torch.empty_like(stacks[0].dense).flatten()

    def ours(self) -> list[Tensor]:
        ids, dy, *trained = self.shared
        x, weights, *adapters = leaves = list(map(leaf, trained))
        up_gate, down = (
            ops.packed_operands(s.packed, None, None, s.settings, (a, b, None, SCALING, 0.0))
            for s, a, b in zip(self.stacks, adapters[::2], adapters[1::2], strict=True)
        )
        out = ops.grouped_experts(x, ids, weights, up_gate, down)
        end = Seed.apply(out, out_grads=[dy])
        return [out.detach(), *paddle.grad(end, leaves, end.detach())]

    def exact(self) -> list[torch.Tensor]:
        x, weights, *adapters = leaves = [t.double().requires_grad_() for t in self.trained]
        results, rows = [], []
        for e, (a1, b1, a2, b2) in enumerate(zip(*adapters, strict=True)):
            tokens, choices = torch.where(self.ids == e)
            first, second = (stack.dense[e].double() for stack in self.stacks)
            gate, up = (x[tokens] @ first + x[tokens] @ a1 @ b1 * SCALING).chunk(2, 1)
            act = torch.nn.functional.silu(gate) * up * weights[tokens, choices, None]
            results.append(act @ second + act @ a2 @ b2 * SCALING)
            rows.append(tokens)
        out = torch.zeros_like(x).index_add(0, torch.cat(rows), torch.cat(results))
        return [out.detach(), *torch.autograd.grad(out, leaves, self.dy.double())]

    def products(self, dequantizes: bool = False) -> None:
        """A fill of each bf16 stack is the least that dequantizing it can cost."""
        for weight in (w for stack in self.stacks for w in (stack.dense, stack.dense.mT)):
            if dequantizes:
                self.scratch[: weight.numel()].zero_()
            torch._grouped_mm(self.rows[weight.shape[1]], weight, self.ends)

    def case(self, shape: str) -> Case:
        peers = {"those and dequantizing": lambda: self.products(True)}
        return Case(
            shape,
            self.ours,
            self.exact,
            Kernel("several", 0),
            self.products,
            peers,
            slack=block.SLACK,
        )


def steps(
    model: tuple[int, int, int, int], kind: Format, rank: int, *runs: tuple[int, bool]
) -> Iterator[Step]:
    """`runs` are the tokens, and whether their routing is skewed."""
    experts, hidden, inner, top_k = model
    torch.cuda.empty_cache()
    stacks = [Stack(kind, experts, k, n, rank) for k, n in [(hidden, 2 * inner), (inner, hidden)]]
    return (Step(stacks, tokens, top_k, is_skewed) for tokens, is_skewed in runs)


def cases() -> Iterator[Case]:
    both = [(tokens, is_skewed) for tokens in (4096, 512) for is_skewed in (False, True)]
    ernie = next(iter(MODELS))
    listed = [(name, INT4_IN_GROUPS, 16, both) for name in MODELS]
    listed += [(ernie, INT4_IN_GROUPS, 16, [(1500, False), (16384, False)])]
    listed += [(ernie, *each, both[::2]) for each in [(INT4_IN_GROUPS, 64), (INT8, 16), (INT2, 16)]]
    for name, kind, rank, runs in listed:
        for (tokens, is_skewed), step in zip(
            runs, steps(MODELS[name], kind, rank, *runs), strict=True
        ):
            label = (
                f"{name}, {kind.algo.removeprefix('weight_only_')}, rank {rank}, {tokens} tokens"
            )
            yield step.case(label + (", skewed" if is_skewed else ""))
