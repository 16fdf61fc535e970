"""The experts of one ERNIE-4.5 layer: 64 of them, with 8 for each token."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from benchmark.harness import Case, normal, to_paddle, to_torch
from paddle_ext import kernel_for, ops
from paddle_ext._runtime.loading import native
from paddle_ext.check import reference

EXPERTS, TOP_K, HIDDEN, INNER = 64, 8, 8192, 3584
TOKENS = [1, 4, 16, 64, 128, 256, 1024, 4096]


class Stack:
    """Random codes, in the load-time layout, and the true bf16 weights that they stand for."""

    def __init__(self, k: int, n: int) -> None:
        def codes(rows: int) -> torch.Tensor:
            return torch.randint(0, 256, (EXPERTS, rows, n), dtype=torch.uint8, device="cuda")

        plain, uniform = codes(k // 4), torch.rand(2, EXPERTS, n, device="cuda")
        middle = [codes(k // 128), 80 + 48 * uniform[0], 2000 * uniform[1]]
        self.middle = [to_paddle(tensor) for tensor in middle]
        self.scale = to_paddle(normal(EXPERTS, n) / (160 * k**0.5))
        blocks = plain.view(EXPERTS, k // 64, 16, n // 8, 8).permute(0, 3, 1, 4, 2)
        self.weight = to_paddle(blocks.reshape(plain.shape))
        tensors: list[Any] = [to_paddle(plain), *self.middle, self.scale, "weight_only_int2"]
        order = torch.from_numpy(reference.unshuffle(np.arange(k)[:, None])[:, 0]).cuda()
        self.dense = to_torch(ops.winx_unzip(*tensors))[:, order]


def _swiglu(h: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.silu(h[:, :INNER]) * h[:, INNER:]


def _exact(
    rows: torch.Tensor, ends: torch.Tensor, up_gate: torch.Tensor, down: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The result, and how far it may move if any two activations of a row round otherwise."""
    results, slacks = [], []
    for e, x in enumerate(rows.double().tensor_split(ends[:-1].tolist())):
        a = _swiglu((x @ up_gate[e].double()).bfloat16().double()).bfloat16().double()
        results.append(a @ down[e].double())
        slacks.append(2**-5 * a.abs().amax(1, keepdim=True) * down[e].abs().amax(0))
    return torch.cat(results), torch.cat(slacks)


def _case(tokens: int, up_gate: Stack, down: Stack) -> Case:
    x, logits = (
        to_paddle(normal(tokens, HIDDEN)),
        to_paddle(normal(tokens, EXPERTS, dtype=torch.float32)),
    )
    by_expert, prefix_sum, *_ = ops.moe_dispatch(x, logits, TOP_K)
    weights: list[Any] = [up_gate.weight, down.weight, None, up_gate.scale, down.scale]
    weights += [*up_gate.middle, *down.middle]
    rows, ends = to_torch(by_expert), to_torch(prefix_sum).int()
    activations = normal(len(rows), INNER)

    exact, slack = _exact(rows, ends, up_gate.dense, down.dense)

    def grouped() -> None:
        torch._grouped_mm(rows, up_gate.dense, ends)
        torch._grouped_mm(activations, down.dense, ends)

    def with_routing() -> Any:
        by_expert, prefix_sum, *way_back = ops.moe_dispatch(x, logits, TOP_K)
        return ops.moe_combine(ops.moe_expert_ffn_wint2(by_expert, prefix_sum, *weights), *way_back)

    inputs = [by_expert, prefix_sum, *weights]
    names = [name.partition("@")[0] for name in native().find_op("moe_expert_ffn_wint2").inputs]
    given = {
        name: (t.shape, str(to_torch(t).dtype).removeprefix("torch."))
        for name, t in zip(names, inputs, strict=True)
        if t is not None
    }
    return Case(
        f"{tokens} tokens",
        lambda: [ops.moe_expert_ffn_wint2(*inputs)],
        lambda: [exact],
        kernel_for("moe_expert_ffn_wint2", gpu=None, **given),
        floor=grouped,
        paddle_peers={"ours, with routing": with_routing},
        slack=slack / exact.abs().max(),
    )


def cases() -> Iterator[Case]:
    stacks = Stack(HIDDEN, 2 * INNER), Stack(INNER, HIDDEN)
    return (_case(tokens, *stacks) for tokens in TOKENS)
