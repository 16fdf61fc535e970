"""The experts of one ERNIE-4.5 layer: 64 of them, with 8 for each token."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from benchmark.harness import Case, Sample, draw, normal, to_paddle, to_torch
from benchmark.wintx import unrounded
from paddle_ext import ops
from paddle_ext.check import families, reference, samples
from paddle_ext.check.families.base import rounds_int2_experts
from paddle_ext.formats import INT2, INT4, INT8, Format
from paddle_ext.formats.experts import LAYERS, argument_names, ffn

EXPERTS, TOP_K, HIDDEN, INNER = 64, 8, 8192, 3584
TOKENS = [1, 4, 16, 64, 128, 256, 1024, 4096]


class Stack:
    """Random codes as the experts' op takes them, and the bf16 weights that they stand for."""

    def __init__(self, kind: Format, layer: str, k: int, n: int) -> None:
        codes, *scales = draw(samples.expert_stack(kind, EXPERTS, k, n, "bfloat16")).values()
        self.dense = torch.empty(EXPERTS, k, n, dtype=torch.bfloat16, device="cuda")
        self.matrices = [
            kind.tensors(*(to_paddle(tensor[e]) for tensor in (codes, *scales)))
            for e in range(EXPERTS)
        ]
        for e, matrix in enumerate(self.matrices):
            self.dense[e] = to_torch(kind.unpack(matrix))
            torch.cuda.synchronize()  # Before Paddle reuses that memory.
        if kind is INT2:  # These were the plain layout, and shuffled rows.
            self.order = torch.from_numpy(reference.unshuffle(np.arange(k)[:, None])[:, 0]).cuda()
            blocks = codes.view(EXPERTS, k // 64, 16, n // 8, 8).permute(0, 3, 1, 4, 2)
            self.dense, codes = self.dense[:, self.order], blocks.reshape(codes.shape)
        self.tensors = dict(zip(argument_names(kind, layer), (codes, *scales), strict=True))

    def exact(self, e: int, rounded: bool) -> torch.Tensor:
        return self.dense[e].double() if rounded else unrounded(INT2, self.matrices[e])[self.order]


def _swiglu(h: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.silu(h[:, :INNER]) * h[:, INNER:]


def _exact(
    rows: torch.Tensor, ends: torch.Tensor, up_gate: Stack, down: Stack, rounded: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The result, and how far it may move if any two activations of a row round otherwise."""
    results, slacks = [], []
    for e, x in enumerate(rows.double().tensor_split(ends[:-1].tolist())):
        a = _swiglu((x @ up_gate.exact(e, rounded)).bfloat16().double()).bfloat16().double()
        results.append(a @ down.exact(e, rounded))
        slacks.append(2**-5 * a.abs().amax(1, keepdim=True) * down.dense[e].abs().amax(0))
    return torch.cat(results), torch.cat(slacks)


def _case(kind: Format, tokens: int, up_gate: Stack, down: Stack) -> Case:
    x = to_paddle(normal(tokens, HIDDEN))
    logits = to_paddle(normal(tokens, EXPERTS, dtype=torch.float32))
    rows, counts = map(to_torch, ops.moe_dispatch(x, logits, TOP_K)[:2])
    sizes: dict[str, Any] = {
        "rows": len(rows),
        "hidden": HIDDEN,
        "inner": INNER,
        "experts": EXPERTS,
    }
    sizes |= {"dtype": "bfloat16", "has_bias": False}
    family = (
        families.Experts(**sizes)
        if kind is INT2
        else families.WeightOnlyExperts(**sizes, algo=kind.algo)
    )
    sample = Sample(family, x=rows, counts=counts, **up_gate.tensors, **down.tensors)
    weights = {name: t for name, t in sample.paddle.items() if name.startswith(LAYERS)}
    ends, activations = counts.int(), normal(len(rows), INNER)
    rounded = kind is not INT2 or rounds_int2_experts(len(rows), EXPERTS)
    exact, slack = _exact(rows, ends, up_gate, down, rounded)

    def grouped() -> None:
        torch._grouped_mm(rows, up_gate.dense, ends)
        torch._grouped_mm(activations, down.dense, ends)

    def with_routing() -> Any:
        by_expert, prefix_sum, *way_back = ops.moe_dispatch(x, logits, TOP_K)
        return ops.moe_combine(ffn(kind.algo, by_expert, prefix_sum, **weights), *way_back)

    (op,) = sample.calls
    return sample.case(
        op,
        f"{kind.algo.removeprefix('weight_only_')}, {tokens} tokens",
        lambda: [exact],
        floor=grouped,
        paddle_peers={"ours, with routing": with_routing},
        slack=slack / exact.abs().max(),
    )


def _cases(kind: Format) -> Iterator[Case]:
    torch.cuda.empty_cache()
    stacks = Stack(kind, LAYERS[0], HIDDEN, 2 * INNER), Stack(kind, LAYERS[1], INNER, HIDDEN)
    return (_case(kind, tokens, *stacks) for tokens in TOKENS)


def weight_only() -> Iterator[Case]:
    return (case for kind in (INT4, INT8) for case in _cases(kind))


def int2() -> Iterator[Case]:
    return _cases(INT2)
