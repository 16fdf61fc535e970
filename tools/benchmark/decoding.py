"""Decoding: the four products of 16 layers of Llama-3-8B, each on its own weight, in one graph."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from benchmark.harness import Case, draw, normal, to_paddle, to_torch
from benchmark.weight_only import humming_layer
from paddle_ext._runtime.compat import Tensor
from paddle_ext.check import samples
from paddle_ext.check.families.base import rounds_weights
from paddle_ext.formats import INT2, INT4, INT8, INT25, Format
from paddle_ext.library import Kernel

SIZES = [(4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)] * 16
FORMATS = [(INT4, 128), (INT8, -1), (INT2, -1), (INT25, -1)]
ROWS = [1, 8, 16, 64]

Product = Callable[[torch.Tensor], torch.Tensor]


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


def _int4pack(weight: Weight) -> Product:
    """PyTorch's built-in int4 kernel, on its own layout of a weight of the same size."""
    codes = torch.randint(256, (weight.n, weight.k // 2), dtype=torch.uint8, device="cuda")
    packed = torch._convert_weight_to_int4pack(codes, 8)
    scales = normal(weight.k // weight.kind.group_size, weight.n, 2)
    return lambda x: torch._weight_int4pack_mm(x, packed, weight.kind.group_size, scales)


def _peers(weights: Sequence[Weight]) -> dict[str, list[Product]]:
    if weights[0].kind.algo != INT4.algo:
        return {}
    peers = {"PyTorch int4": [_int4pack(weight) for weight in weights]}
    if importlib.util.find_spec("humming"):
        peers["Humming"] = [
            humming_layer(weight.dense, weight.kind.group_size) for weight in weights
        ]
    return peers


def _case(weights: Sequence[Weight], peers: dict[str, list[Product]], m: int) -> Case:
    inputs = {k: normal(m, k) for k in {weight.k for weight in weights}}
    shared = {k: to_paddle(x) for k, x in inputs.items()}
    algo = weights[0].kind.algo
    # An add reads two tensors and writes one.
    a, b, c = torch.ones(
        3, sum(w.bytes for w in weights) // 48 * 8, dtype=torch.bfloat16, device="cuda"
    )

    def chain(products: Sequence[Product]) -> list[torch.Tensor]:
        return [product(inputs[w.k]) for product, w in zip(products, weights, strict=True)]

    return Case(
        f"{algo.removeprefix('weight_only_')}, M = {m}",
        lambda: [weight.ours(shared[weight.k]) for weight in weights],
        lambda: [inputs[weight.k].double() @ weight.dense.double().T for weight in weights],
        Kernel("several", 0),
        floor=lambda: [inputs[weight.k] @ weight.dense.T for weight in weights],
        peers={
            "its bytes": lambda: torch.add(a, b, out=c),
            **{name: functools.partial(chain, products) for name, products in peers.items()},
        },
        slack=0 if rounds_weights(algo, m, 16) else 2.0**-8,  # The dense weights are rounded.
    )


def cases() -> Iterator[Case]:
    for kind, group_size in FORMATS:
        torch.cuda.empty_cache()
        weights = [Weight(kind, group_size, k, n) for k, n in SIZES]
        peers = _peers(weights)
        yield from (_case(weights, peers, m) for m in ROWS)
