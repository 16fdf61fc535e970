"""The weight-only linear layer at random sizes, which no kernel was tuned on."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator

import torch

from benchmark.harness import Case
from benchmark.weight_only import Layer

COUNT, MOST_ROWS = 60, 20000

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


def sizes(seed: int) -> Iterator[tuple[int, int, int]]:
    """M, N and K. M is uniform in its logarithm, and N and K are those of a model's layer."""
    rng = random.Random(seed)
    for _ in range(COUNT):
        hidden, inner, qkv = rng.choice(list(MODELS.values()))
        n, k = rng.choice([(qkv, hidden), (hidden, hidden), (inner, hidden), (hidden, inner)])
        yield round(math.exp(rng.uniform(0, math.log(MOST_ROWS)))), n, k


def cases(bits: int, backward: bool) -> Iterator[Case]:
    for m, n, k in dict.fromkeys(sizes(torch.initial_seed())):
        case = Layer(n, k, bits, 128 if bits == 4 else -1).case(m, backward)
        case.peers.clear()
        yield case
