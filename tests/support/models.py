"""Small layers and helpers for the tests of the model tools."""

import json

import numpy as np
import paddle
from paddle.nn import LayerNorm, Linear
from safetensors.numpy import save_file

import paddle_ext
from paddle_ext import add_lora

INDEX = "model.safetensors.index.json"
# The product runs in bfloat16, which rounds x, the bias and the result to 8 bits each.
BFLOAT16_STEPS = 3 * 2.0**-7


class TheirRms(paddle.nn.Layer):
    def __init__(self, size):
        super().__init__()
        self.weight, self.variance_epsilon = self.create_parameter([size]), 1e-6

    def forward(self, x):
        return (
            x
            * paddle.rsqrt(x.square().mean(-1, keepdim=True) + self.variance_epsilon)
            * self.weight
        )


class Gemma(TheirRms):
    def forward(self, x):
        return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * (1 + self.weight)


def randomized(model, seed=0):
    rng = np.random.default_rng(seed)
    for parameter in model.parameters():
        parameter.set_value(rng.normal(0.02, 0.2, parameter.shape).astype("float32"))
    return model


class Tunable(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.up, self.down = Linear(64, 128), Linear(128, 64, bias_attr=False)
        self.norm, self.head = LayerNorm(64), Linear(64, 64)
        randomized(self)

    def forward(self, x):
        return self.head(self.norm(self.down(self.up(x).tanh())))


def mlp():
    nn = paddle.nn
    return nn.Sequential(nn.LayerNorm(40), nn.Linear(40, 24), nn.Tanh(), nn.Linear(24, 7))


def assert_near(result, expected, tolerance=1e-5):
    result, expected = np.asarray(result), np.asarray(expected)
    np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def quantize(model, *args, **options):
    return paddle_ext.quantize(model, *args, **options, progress=False)


def adapt(model, *args, **options):
    """add_lora, with adapters that already change something."""
    report = add_lora(model, *args, **options)
    for name, parameter in model.named_parameters():
        if name.endswith("lora_b"):
            parameter.set_value(
                np.random.default_rng(0).normal(0, 0.3, parameter.shape).astype("float32")
            )
    return report


def save_shards(state, folder):
    shards = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(state)}
    for shard in set(shards.values()):
        save_file({name: state[name] for name in state if shards[name] == shard}, folder / shard)
    (folder / INDEX).write_text(json.dumps({"weight_map": shards}))
