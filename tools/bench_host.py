"""Time single calls, `patch`, `enable` and quantized layers beside Paddle's own, on the CPU."""

from __future__ import annotations

import copy
import sys
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import paddle
from numpy.random import default_rng

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import paddle_ext
from paddle_ext import functional, ops
from paddle_ext._runtime.arrays import to_tensor
from paddle_ext._runtime.loading import native
from paddle_ext.check import samples
from paddle_ext.formats import INT2, INT4, INT8, INT25, LayerSpec, QuantConfig
from paddle_ext.nn.quantized import from_packed

Call = Callable[[], object]
Pair = tuple[str, Call, Call]
SECONDS_A_PAIR, SECONDS_A_TURN = 3.0, 0.001
ROWS = [1, 2, 4, 8, 16, 32, 64, 256]


def least_times(*calls: Call, turns: int = 30) -> list[float]:
    """Microseconds. The calls take short turns, so that each meets the machine at its quietest."""
    once = max(min(timeit.repeat(call, number=1, repeat=3)) for call in calls)
    number = max(1, int(SECONDS_A_TURN / once))
    turns = max(turns, int(SECONDS_A_PAIR / (len(calls) * number * once)))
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


def model_calls(width: int, tokens: int, patched: bool = True) -> Iterator[Pair]:
    layer = paddle.nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0)
    theirs, x = paddle.nn.TransformerEncoder(layer, 2), paddle.randn([1, tokens, width])
    ours = copy.deepcopy(theirs) if patched else theirs
    if patched:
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


def recorded_calls() -> Iterator[Pair]:
    """Built-in ops, forward and backward."""
    x, weight, bias = (paddle.create_parameter(s, "float32") for s in ([2, 8], [8, 8], [8]))
    seed = paddle.randn([2, 8])
    calls = {"layer_norm": partial(paddle.nn.functional.layer_norm, x, 8, bias, bias)}
    if hasattr(paddle._C_ops, "linear_v2"):
        calls["linear_v2"] = partial(paddle._C_ops.linear_v2, x, weight, bias, False)

    def both_ways(forward: Callable[[], paddle.Tensor]) -> Call:
        return lambda: forward().backward(seed)

    for name, forward in calls.items():
        yield f"`{name}`, forward and backward", both_ways(forward), both_ways(forward)


def with_enable(pairs: Iterator[Pair]) -> Iterator[Pair]:
    """The first of each pair runs with `enable` on. The switch is set without making a report."""
    paddle_ext.enable()
    switch = native().enable_builtins

    def switched(on: bool, call: Call) -> Call:
        return lambda: (switch(on), call())

    for name, ours, theirs in pairs:
        yield f"`enable`: {name}", switched(True, ours), switched(False, theirs)
    paddle_ext.disable()


def print_quantized_layers(k: int = 4096, n: int = 11008) -> None:
    """Speed-ups over the fp32 layer, whose 172 MiB empty the cache between the others' turns."""
    layers: dict[str, paddle.nn.Layer] = {"fp32": paddle.nn.Linear(k, n, bias_attr=False)}
    for kind, group_size in [(INT4, 128), (INT8, -1), (INT2, -1), (INT25, -1)]:
        inputs = samples.packed_weight(kind, k, n, "bfloat16", group_size)
        packed = {
            name: to_tensor(a, None) for name, a in samples.sample(inputs, default_rng(0)).items()
        }
        spec = LayerSpec(QuantConfig(kind.algo, group_size), k, n)
        layers[kind.algo.removeprefix("weight_only_")] = from_packed(spec, packed)
    print("\n| Rows | fp32, ms |", *(f"{name} |" for name in list(layers)[1:]))
    for rows in ROWS:
        x = paddle.randn([rows, k])
        theirs, *ours = least_times(*(partial(layer, x) for layer in layers.values()), turns=5)
        print(f"| {rows} | {theirs / 1e3:.1f} |", *(f"{theirs / time:.2f} |" for time in ours))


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
    print_rows(with_enable(recorded_calls()))
    for width, tokens in [(64, 16), (256, 128)]:
        print_rows(with_enable(model_calls(width, tokens, patched=False)))
    with paddle.no_grad():
        print_quantized_layers()


if __name__ == "__main__":
    main()
