"""Time what a call costs the host, and a patched model, beside Paddle's own. Needs only a CPU."""

from __future__ import annotations

import copy
import sys
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import paddle

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import paddle_ext
from paddle_ext import functional, ops

Call = Callable[[], object]
Pair = tuple[str, Call, Call]
SECONDS_A_PAIR, SECONDS_A_TURN = 3.0, 0.001


def least_times(*calls: Call) -> list[float]:
    """Microseconds. The calls take short turns, so that each meets the machine at its quietest."""
    once = max(min(timeit.repeat(call, number=1, repeat=3)) for call in calls)
    number = max(1, int(SECONDS_A_TURN / once))
    turns = max(30, int(SECONDS_A_PAIR / (len(calls) * number * once)))
    times = [[timeit.timeit(call, number=number) for call in calls] for _ in range(turns)]
    return [1e6 * min(column) / number for column in zip(*times, strict=True)]


def tiny_calls() -> Iterator[Pair]:
    x = paddle.randn([2, 8])
    weight, scale, bias = (paddle.create_parameter(s, "float32") for s in ([8, 8], [8], [8]))
    linear, norm = paddle.nn.functional.linear, paddle.nn.functional.layer_norm
    linears: dict[str, Callable[..., object]] = {
        "functional.linear": functional.linear,
        "ops.linear_v2": ops.linear_v2,
    }
    for label, ours in linears.items():
        for name, b in [("", bias), (", no bias", None)]:
            yield f"`{label}`{name}", partial(ours, x, weight, b), partial(linear, x, weight, b)
    builtin = partial(norm, x, 8, scale, bias)
    yield "`functional.layer_norm`", partial(functional.layer_norm, x, 8, scale, bias), builtin
    yield "`ops.layer_norm`", partial(ops.layer_norm, x, scale, bias), builtin


def model_calls(width: int, tokens: int) -> Iterator[Pair]:
    layer = paddle.nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0)
    theirs, x = paddle.nn.TransformerEncoder(layer, 2), paddle.randn([1, tokens, width])
    ours = copy.deepcopy(theirs)
    paddle_ext.patch(ours)

    def forward(model: paddle.nn.Layer) -> Call:
        return partial(paddle.no_grad()(model.forward), x)

    def training(model: paddle.nn.Layer) -> Call:
        optimizer = paddle.optimizer.SGD(1e-4, model.parameters())

        def step() -> None:
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.clear_grad()

        return step

    for name, call in [("forward", forward), ("training step", training)]:
        yield f"Encoder of width {width}, {tokens} tokens, {name}", call(ours), call(theirs)


def print_rows(pairs: Iterator[Pair]) -> None:
    for name, *calls in pairs:
        ours, theirs = least_times(*calls)
        print(f"| {name} | {theirs / ours:.2f} | {ours:.1f} | {theirs:.1f} |", flush=True)


def main() -> None:
    paddle.set_device("cpu")
    print(
        f"Paddle {paddle.__version__}, {paddle_ext.build_info()['threads']} threads for our ops\n"
    )
    print("| Call | Speed-up | ours, us | Paddle, us |\n| --- | --: | --: | --: |")
    with paddle.no_grad():
        print_rows(tiny_calls())
    for width, tokens in [(64, 16), (256, 128)]:
        print_rows(model_calls(width, tokens))


if __name__ == "__main__":
    main()
