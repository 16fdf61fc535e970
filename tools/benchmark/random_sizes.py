"""The ops at seeded random sizes, which no kernel was tuned on."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping

import torch

from benchmark.harness import Case, random_rows
from benchmark.linear import Linear
from benchmark.norms import Norm
from benchmark.rank_attention import Attention
from benchmark.weight_only import Layer

COUNT, MOST_ROWS = 120, 20000

# The hidden size, the MLP's width, and the width of the fused query, key and value.
MODELS = {
    "Llama-3.2-1B": (2048, 8192, 3072),
    "Llama-3.2-3B": (3072, 8192, 5120),
    "Llama-2-7B": (4096, 11008, 12288),
    "Llama-3-8B": (4096, 14336, 6144),
    "Llama-2-13B": (5120, 13824, 15360),
    "Llama-3-70B": (8192, 28672, 10240),
    "Qwen2.5-1.5B": (1536, 8960, 2048),
    "Qwen2.5-7B": (3584, 18944, 4608),
    "Qwen2.5-32B": (5120, 27648, 7168),
    "Qwen3-4B": (2560, 9728, 6144),
    "ERNIE-4.5-0.3B": (1024, 3072, 2560),
    "ERNIE-4.5-21B": (2560, 12288, 3584),
}

# The same for encoders, whose linear layers have a bias and whose norms are layer norms.
ENCODERS = {
    "BERT-base": (768, 3072, 2304),
    "BERT-large": (1024, 4096, 3072),
    "ViT-H": (1280, 5120, 3840),
}


def sizes(
    models: Mapping[str, tuple[int, int, int]], least_rows: int
) -> Iterator[tuple[int, int, int]]:
    """M, N and K. M is uniform in its logarithm, and N and K are those of a model's layer."""
    rng = random.Random(torch.initial_seed())
    for _ in range(COUNT):
        hidden, inner, qkv = rng.choice(list(models.values()))
        n, k = rng.choice([(qkv, hidden), (hidden, hidden), (inner, hidden), (hidden, inner)])
        yield random_rows(rng, least_rows, MOST_ROWS), n, k


def _alone(case: Case) -> Case:
    case.peers.clear()
    return case


def weight_only(bits: int, backward: bool) -> Iterator[Case]:
    for m, n, k in dict.fromkeys(sizes(MODELS, 1)):
        yield Layer(n, k, bits, 128 if bits == 4 else -1).case(m, backward)


def linear() -> Iterator[Case]:
    narrower = {name: widths for name, widths in MODELS.items() if widths[0] <= 4096}
    for index, (m, n, k) in enumerate(dict.fromkeys(sizes(narrower | ENCODERS, 4096))):
        yield _alone(Linear(m, k, n, transposed=index % 4 == 3).backward())


def layer_norm() -> Iterator[Case]:
    """12 to 100 million elements."""
    rng = random.Random(torch.initial_seed())
    for _ in range(COUNT):
        width = rng.choice(list((MODELS | ENCODERS).values()))[0]
        yield _alone(Norm(random_rows(rng, 12 * 10**6, 10**8) // width, width).backward())


def _attentions() -> Iterator[Attention]:
    """B from 16,384 on, and any D and C from 128 to 384."""
    rng = random.Random(torch.initial_seed())
    for _ in range(COUNT):
        rows = random_rows(rng, 16384, 65536)
        yield Attention(rows, rng.randint(128, 384), rng.randint(128, 384))


def rank_attention(backward: bool) -> Iterator[Case]:
    for attention in _attentions():
        yield from [attention.param_grad()] if backward else attention.products()
