"""What is measured, and how a contender's process is spoken to."""

from __future__ import annotations

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

RANK, ALPHA, GROUP_SIZE, HEAD_WIDTH, LEARNING_RATE = 16, 32, 128, 128, 1e-4
REPLY = "REPLY "  # The libraries print other lines.


class Model(NamedTuple):
    family: str
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    vocabulary: int
    experts: int = 0
    """With these, each layer but the first is a mixture, which also has two shared experts."""
    top_k: int = 0
    expert_inner: int = 0
    rank: int = RANK

    @property
    def has_qkv_bias(self) -> bool:
        return self.family == "qwen2"


MODELS = {
    "Llama-3-8B": Model("llama", 32, 4096, 14336, 32, 8, 128256),
    "Qwen2.5-7B": Model("qwen2", 28, 3584, 18944, 28, 4, 152064),
}
ERNIE = Model("ernie4_5_moe", 28, 2560, 12288, 20, 4, 103424, 64, 6, 1536, 8)
"""ERNIE-4.5-21B-A3B"""
CUT_LAYERS = 4


class Run(NamedTuple):
    batch: int
    length: int
    recomputes: bool


# By rising memory, because Paddle 2.6 cannot reset its peak.
RUNS = [Run(1, 512, False), Run(2, 2048, True), Run(2, 8192, True), Run(2, 2048, False)]
EXPERTS_RUN = Run(2, 2048, True)


def median_ms(
    step: Callable[[], object],
    synchronize: Callable[[], object],
    after: Callable[[], object] = lambda: None,
) -> float:
    """Of five steps, or of three that take over a second, after two that are not counted."""
    seconds: list[float] = []
    while len(seconds) < (5 if seconds and seconds[-1] > 1 else 7):
        synchronize()
        start = time.perf_counter()
        step(), synchronize()
        seconds.append(time.perf_counter() - start)
        after()
    return 1e3 * statistics.median(seconds[2:])


def serve(contender: object) -> None:
    """Each line of the input names a method and its arguments, and gets the result as a reply."""
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        result: Any = getattr(contender, method)(*arguments)
        print(f"\n{REPLY}{json.dumps(result)}", flush=True)
