"""Encode a small mixture of experts to int2, export it, and serve it with `paddle.inference`."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import numpy as np
import numpy.typing as npt
import paddle
from paddle import inference
from tqdm import tqdm

import paddle_ext
from paddle_ext import fastdeploy, nn

Array = npt.NDArray[np.float32]


def float_layer(x: Array, gate: Array, up_gate: Array, down: Array, top_k: int) -> Array:
    """The same layer on the float weights, to compare with."""
    scores = np.exp(x @ gate)
    scores[scores < np.sort(scores)[:, [-top_k]]] = 0
    gates, ups = np.split(x @ up_gate, 2, -1)
    results = (gates / (1 + np.exp(-gates)) * ups) @ down
    return np.einsum("te,eth->th", scores / scores.sum(1, keepdims=True), results)


def open_predictor(prefix: Path) -> inference.Predictor:
    """All that a server needs: the ops, and the two exported files."""
    paddle_ext.load()
    program = next(p for p in map(prefix.with_suffix, (".json", ".pdmodel")) if p.exists())
    config = inference.Config(str(program), str(prefix.with_suffix(".pdiparams")))
    if paddle.get_device() != "cpu":
        config.enable_use_gpu(64, 0)
    config.disable_glog_info()
    return inference.create_predictor(config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, default=8)
    parser.add_argument("--top-k", type=int, default=2)
    parser.add_argument("--hidden", type=int, default=256, help="a multiple of 64")
    parser.add_argument("--inner", type=int, default=192, help="a multiple of 64")
    parser.add_argument("--out", type=Path, help="a folder to keep the exported model in")
    options = parser.parse_args()

    rng, count, hidden = np.random.default_rng(0), options.experts, options.hidden
    shapes = [(hidden, count), (count, hidden, 2 * options.inner), (count, options.inner, hidden)]
    gate, up_gate, down = (rng.normal(0, s[-2] ** -0.5, s).astype(np.float32) for s in shapes)
    stacks = [paddle.to_tensor(weight.astype(np.float16)) for weight in (up_gate, down)]
    experts = fastdeploy.encode_experts(stacks[0], stacks[1])
    layer = nn.WintxMoE(paddle.to_tensor(gate), experts, options.top_k)

    with tempfile.TemporaryDirectory() as scratch:
        prefix = Path(options.out or scratch, "moe")
        paddle.jit.save(layer, str(prefix), [paddle.static.InputSpec([-1, hidden], "float32")])
        size, before = (
            prefix.with_suffix(".pdiparams").stat().st_size,
            2 * (up_gate.size + down.size),
        )
        print(f"exported {size >> 10} KiB, from {before >> 10} in float16")
        predictor = open_predictor(prefix)

    for tokens in tqdm([1, 16, 200], "serving", leave=False):
        x = rng.normal(size=(tokens, hidden)).astype(np.float32)
        predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(x)
        predictor.run()
        served = predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()
        same = np.array_equal(served, layer(paddle.to_tensor(x)).numpy())
        exact = float_layer(x, gate, up_gate, down, options.top_k)
        r = np.corrcoef(served.ravel(), exact.ravel())[0, 1]
        tqdm.write(f"{tokens:3} tokens: same as the layer: {same}; correlation with float: {r:.2f}")


if __name__ == "__main__":
    main()
