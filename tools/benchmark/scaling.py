"""Each op at some rows and at ten times as many, which should take about ten times as long."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from benchmark import linear, norms, rank_attention, weight_only, wintx
from benchmark.harness import Case

# The fewer rows already fill the GPU: below that, time is mostly the launch's.
OPS: dict[str, tuple[int, Callable[[int], Case]]] = {
    "layer_norm": (16384, lambda rows: norms.Norm(rows, 1024).forward()),
    "layer_norm_grad": (16384, lambda rows: norms.Norm(rows, 1024).backward()),
    "linear_v2_grad": (65536, lambda rows: linear.Linear(rows, 256, 256, False).backward()),
    "weight_only_linear_grad": (1024, lambda m: weight_only.Layer(4096, 4096, 4).case(m, True)),
    "rank_attention_grad": (32768, lambda b: rank_attention.Attention(b, 128, 128).param_grad()),
    "winx_unzip": (4096, lambda rows: wintx.unzipping(1, rows, 7168, wintx.METHODS[0])),
    "wintx_linear": (2048, lambda m: wintx.Layer(4096, 4096, wintx.METHODS[0]).product(m, False)),
}


def cases() -> Iterator[Case]:
    for name, (rows, make) in OPS.items():
        for case in map(make, (rows, 10 * rows)):
            yield replace(
                case, shape=f"{name}, {case.shape}", peers={}, paddle_peers={}, builtin=None
            )
