"""Decoding: the four products of a model's layers, each on its own weight, in one graph."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from benchmark import rivals
from benchmark.harness import Case, draw, normal, to_paddle, to_torch
from benchmark.random_sizes import MODELS
from benchmark.weight_only import Layer, beside_humming
from benchmark.wintx import unrounded
from paddle_ext._runtime.compat import Tensor
from paddle_ext.check import samples
from paddle_ext.check.families.base import rounds_weights
from paddle_ext.formats import INT2, INT4, INT8, INT25, Format
from paddle_ext.library import Kernel

SWEPT = ["Llama-3.2-1B", "Llama-3.2-3B", "Qwen3-4B", "Qwen2.5-7B", "Llama-3-8B", "Llama-2-13B"]
SWEPT += ["Llama-3-70B"]
IN_DETAIL = "Llama-3-8B"  # It also gets int2.5, more rows, and other libraries.
ONE_BY_ONE = ["Llama-3.2-3B", "Qwen2.5-7B", "Llama-3-70B"]
FORMATS = [(INT4, 128), (INT8, -1), (INT2, -1), (INT25, -1)]
ROWS = [1, 8, 16, 64]
MOST_LAYERS, MOST_WEIGHTS = 16, 3.5e9


def layer_sizes(model: str) -> list[tuple[int, int]]:
    """K and N of the joined q, k and v, of the output, of the joined gate and up, and of down."""
    hidden, inner, qkv = MODELS[model]
    return [(hidden, qkv), (hidden, hidden), (hidden, 2 * inner), (inner, hidden)]


class Weight:
    """Random codes, and the bf16 [N, K] that they stand for."""

    def __init__(self, kind: Format, group_size: int, k: int, n: int) -> None:
        tensors = draw(samples.packed_weight(kind, k, n, "bfloat16", group_size))
        self.kind, self.k, self.n = replace(kind, group_size=group_size), k, n
        self.bytes = sum(tensor.nbytes for tensor in tensors.values() if tensor is not None)
        self.packed = kind.weight({name: to_paddle(tensor) for name, tensor in tensors.items()})
        self.dense = to_torch(self.kind.unpack(self.packed)).T.contiguous()
        torch.cuda.synchronize()  # Before Paddle reuses that memory.

    def ours(self, x: Tensor) -> Tensor:
        return self.kind.linear(x, self.packed, None, (self.k, self.n))

    def exact(self, x: torch.Tensor) -> torch.Tensor:
        if rounds_weights(self.kind.algo, len(x), self.n):
            return x.double() @ self.dense.double().T
        return x.double() @ unrounded(self.kind, self.packed)


def _case(
    model: str, weights: Sequence[Weight], peers: dict[str, list[rivals.Product]], m: int
) -> Case:
    inputs = {k: normal(m, k) for k in {weight.k for weight in weights}}
    shared = {k: to_paddle(x) for k, x in inputs.items()}
    algo = weights[0].kind.algo
    # An add reads two tensors and writes one.
    a, b, c = torch.ones(
        3, sum(w.bytes for w in weights) // 48 * 8, dtype=torch.bfloat16, device="cuda"
    )

    def chain(products: Sequence[rivals.Product]) -> list[torch.Tensor]:
        return [product(inputs[w.k]) for product, w in zip(products, weights, strict=True)]

    return Case(
        f"{model}, {algo.removeprefix('weight_only_')}, M = {m}",
        lambda: [weight.ours(shared[weight.k]) for weight in weights],
        lambda: [weight.exact(inputs[weight.k]) for weight in weights],
        Kernel("several", 0),
        floor=lambda: [inputs[weight.k] @ weight.dense.T for weight in weights],
        peers={
            "its bytes": lambda: torch.add(a, b, out=c),
            **{name: functools.partial(chain, products) for name, products in peers.items()},
        },
    )


def _chains(model: str, kind: Format, group_size: int) -> Iterator[Case]:
    torch.cuda.empty_cache()
    sizes = layer_sizes(model)
    layers = min(MOST_LAYERS, int(MOST_WEIGHTS / sum(k * n for k, n in sizes)))
    weights = [Weight(kind, group_size, k, n) for k, n in sizes * layers]
    rivalled = weights if model == IN_DETAIL and kind is INT4 else []
    int4packs = [rivals.int4pack(weight.n, weight.k, group_size) for weight in rivalled]
    hummings = [rivals.Humming(w.dense, group_size) for w in rivalled if rivals.HAS_HUMMING]
    for m in ROWS if model == IN_DETAIL else ROWS[:-1]:
        peers = {"PyTorch int4": int4packs, "Humming": [each.product(m) for each in hummings]}
        yield _case(model, weights, {name: found for name, found in peers.items() if found}, m)


def cases() -> Iterator[Case]:
    for model in SWEPT:
        for kind, group_size in FORMATS if model == IN_DETAIL else FORMATS[:-1]:
            yield from _chains(model, kind, group_size)


def single_products() -> Iterator[Case]:
    for k, n in (size for model in ONE_BY_ONE for size in layer_sizes(model)):
        yield from beside_humming(Layer(n, k, 4, 128), [1, 16])
