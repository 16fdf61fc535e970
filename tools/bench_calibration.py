"""Time calibration on a GPU, on a model of Llama-3-8B's sizes with random weights.

As in `from_pretrained`, each float weight is read only when it is needed.
"""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import paddle

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from step import plan
from step.in_paddle import Block, rotary_tables

import paddle_ext
from paddle_ext._runtime.arrays import to_array, to_tensor
from paddle_ext._runtime.compat import Tensor
from paddle_ext.formats import QuantConfig
from paddle_ext.models.layers.kinds import Kind
from paddle_ext.models.layers.walk import layers_of_kind
from paddle_ext.models.quantization.streaming import calibrate_unloaded


class Decoder(paddle.nn.Layer):
    def __init__(self, model: plan.Model, length: int) -> None:
        super().__init__()
        self.embedding = paddle.nn.Embedding(model.vocabulary, model.width)
        self.head = paddle.nn.Embedding(model.vocabulary, model.width)  # It only takes its memory.
        with paddle.LazyGuard():
            self.blocks = paddle.nn.LayerList(Block(model) for _ in range(model.layers))
        for parameter in self.blocks.parameters():
            if parameter.ndim == 1:
                parameter.initialize()
        self.angles = rotary_tables(length)

    def forward(self, ids: Tensor) -> Tensor:
        x = embedded = self.embedding(ids)  # noqa: F841  PaddleFormers' models hold on to it too.
        for block in self.blocks:
            x = block(x, *self.angles)
        return x


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--windows", type=int, default=128)
    parser.add_argument("--window-size", type=int, default=2048)
    arguments = parser.parse_args()
    sizes = plan.MODELS["Llama-3-8B"]._replace(layers=arguments.layers)
    paddle.set_default_dtype("bfloat16")
    paddle_ext.load()
    model, rng = Decoder(sizes, arguments.window_size), np.random.default_rng(0)
    layers: dict[str, Any] = layers_of_kind(model, Kind.LINEAR)
    shapes = {name: tuple(layer.weight.shape) for name, layer in layers.items()}
    on_host = {shape: to_array(paddle.randn(shape) / 50) for shape in set(shapes.values())}
    ids = rng.integers(0, sizes.vocabulary, (arguments.windows, 1, arguments.window_size))
    configs = dict.fromkeys(layers, QuantConfig("weight_only_int4", plan.GROUP_SIZE))
    start = time.perf_counter()
    report = calibrate_unloaded(
        model,
        configs,
        lambda name: to_tensor(on_host[shapes[name]], None),
        [to_tensor(each, None) for each in ids],
        True,
    )
    peak = paddle.device.cuda.max_memory_allocated() / 2**30
    print(f"{sizes.layers} layers: {time.perf_counter() - start:.0f} s, peak {peak:.2f} GiB")
    print(
        "Mean output error {:.2%}, and {:.2%} rounded".format(
            *np.mean([*report.errors.values()], 0)
        )
    )
    print(*set(report.notes.values()), sep="\n")


if __name__ == "__main__":
    main()
