"""Train a click-through model with RankAttention in paddle.static, on generated page views.

    python examples/click_through.py

An ad loses clicks to appealing ads above it on its page, which only a model that sees an ad's
peers can learn. The same model is trained with and without them.
"""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np
import paddle
from tqdm import tqdm

from paddle_ext import nn

FEATURES, HIDDEN, MAX_RANK = 8, 16, 3


def page_views(rng: np.random.Generator, pages: int) -> dict[str, Any]:
    """Each page shows one to three ads, and each ad is a row."""
    sizes = rng.integers(1, MAX_RANK + 1, pages)
    page_ids = np.repeat(np.arange(pages), sizes)
    ranks = np.concatenate([np.arange(1, size + 1) for size in sizes])
    x = rng.normal(size=(len(ranks), FEATURES)).astype("float32")
    appeal = x @ np.linspace(-1, 1, FEATURES)
    above = sum(np.roll(appeal, places) * (ranks > places) for places in range(1, MAX_RANK))
    clicks = appeal - above - 0.5 * ranks > rng.logistic(size=len(ranks))
    return {
        "x": x,
        "rank_offset": nn.build_rank_offset(page_ids, ranks, MAX_RANK),
        "click": clicks.astype("float32")[:, None],
    }


def build_loss(with_peers: bool) -> paddle.Tensor:
    x = paddle.static.data("x", [-1, FEATURES])
    rank_offset = paddle.static.data("rank_offset", [-1, 2 * MAX_RANK + 1], "int32")
    click = paddle.static.data("click", [-1, 1])
    hidden = nn.Linear(FEATURES, HIDDEN)(x)
    if with_peers:
        hidden = hidden + nn.RankAttention(HIDDEN, HIDDEN, MAX_RANK)(hidden, rank_offset)
    logit = nn.Linear(HIDDEN, 1)(paddle.nn.functional.relu(hidden))
    return paddle.nn.functional.binary_cross_entropy_with_logits(logit, click)


def train(with_peers: bool, steps: int) -> float:
    """Returns the log loss on page views that the model has not seen."""
    rng, program, startup = (
        np.random.default_rng(0),
        paddle.static.Program(),
        paddle.static.Program(),
    )
    held_out = page_views(rng, 4096)
    with paddle.static.program_guard(program, startup):
        loss = build_loss(with_peers)
        paddle.optimizer.Adam(0.01).minimize(loss)
    executor = paddle.static.Executor()
    executor.run(startup)
    for _ in tqdm(range(steps), "training"):
        executor.run(program, page_views(rng, 256), [loss])
    return float(executor.run(program, held_out, [loss])[0])  # The loss comes before the update.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    steps = parser.parse_args().steps
    paddle.enable_static()
    paddle.seed(0)
    for name, with_peers in [("each ad alone", False), ("with RankAttention", True)]:
        print(f"held-out log loss, {name}: {train(with_peers, steps):.4f}")


if __name__ == "__main__":
    main()
