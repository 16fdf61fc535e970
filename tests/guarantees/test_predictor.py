"""Exported models in the default CPU predictor, where oneDNN's ops come before and after ours."""

import numpy as np
import paddle
import pytest
from paddle import nn
from support import PADDLE_3, static_program
from support.models import randomized
from support.predictor import serve

import paddle_ext
from paddle_ext.formats import FORMATS

# Paddle's own predictor adds the bias along the wrong axis in some channels-last programs.
LAST = {"data_format": "NHWC", "bias_attr": False}
# Paddle 2.6's does so after any NHWC convolution, also in a program that has none of our ops.
BIASED = {"data_format": "NHWC"} if PADDLE_3 else LAST


class Branches(nn.Layer):
    """One of oneDNN's results goes to our op and to oneDNN's, and the two meet again."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2D(3, 16, 3, **LAST)
        self.norm, self.linear = paddle_ext.nn.LayerNorm(16), nn.Linear(16, 16)
        self.after = nn.Conv2D(16, 8, 3, **LAST)

    def forward(self, x):
        y = nn.functional.relu(self.conv(x))
        return self.after(y + self.linear(self.norm(y)))


def models():
    """By name: a model, and the shape of its input."""
    first, last = (2, 3, 8, 8), (2, 8, 8, 3)
    yield "nchw", nn.Sequential(nn.Conv2D(3, 16, 3), nn.Linear(6, 4)), first
    yield "odd_channels", nn.Sequential(nn.Conv2D(3, 5, 3), nn.ReLU(), nn.Linear(6, 4)), first
    yield (
        "pool",
        nn.Sequential(nn.Conv2D(3, 16, 3), nn.MaxPool2D(2), nn.LayerNorm(3), nn.Linear(3, 2)),
        first,
    )
    yield "head", nn.Sequential(nn.Conv2D(3, 48, 5), nn.Flatten(), nn.Linear(768, 2)), first
    yield "conv1d", nn.Sequential(nn.Conv1D(3, 16, 3), nn.Linear(6, 4)), (2, 3, 8)
    yield "conv3d", nn.Sequential(nn.Conv3D(3, 16, 3), nn.Linear(2, 4)), (2, 3, 4, 4, 4)
    # With as many channels as columns, a wrong order of the axes still fits.
    yield "nhwc", nn.Sequential(nn.Conv2D(3, 6, 3, **BIASED), nn.Linear(6, 4)), last
    yield "nlc", nn.Sequential(nn.Conv1D(3, 6, 3, data_format="NLC"), nn.Linear(6, 4)), (2, 8, 3)
    # Paddle 2.6 permutes a 5-D result of any op that is not oneDNN's, such as its own `sin`.
    linear = [nn.Linear(2, 4)] if PADDLE_3 else [nn.Linear(2, 4), nn.Flatten()]
    yield (
        "ndhwc",
        nn.Sequential(nn.Conv3D(3, 2, 3, data_format="NDHWC", bias_attr=False), *linear),
        (2, 4, 4, 4, 3),
    )
    head = nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 4), nn.Flatten(), nn.Linear(144, 2)
    yield "nhwc_head", nn.Sequential(nn.Conv2D(3, 16, 3, **BIASED), *head), last
    yield "branches", Branches(), last


def with_adapters(model):
    paddle_ext.quantize(model, "weight_only_int4", 64, progress=False)
    paddle_ext.add_lora(model)
    for name, parameter in model.named_parameters():
        if name.endswith("lora_b"):
            parameter.set_value(paddle.randn(parameter.shape))


@pytest.mark.parametrize(
    ("tool", "tolerance"),
    [
        (paddle_ext.patch, 1e-5),
        # oneDNN's convolution rounds otherwise, which can move a bfloat16 by one step.
        (lambda model: paddle_ext.quantize(model, progress=False), 2.0**-7),
        (with_adapters, 2.0**-7),
    ],
    ids=["patch", "quantize", "lora"],
)
def test_our_layers_after_a_convolution(tool, tolerance, tmp_path):
    paddle.set_device("cpu")
    inputs, expected = {}, {}
    for name, model, shape in models():
        prefix, x = (
            str(tmp_path / name),
            np.random.default_rng(0).normal(size=shape).astype("float32"),
        )
        tool(randomized(model))
        inputs[prefix], expected[prefix] = [x], model(paddle.to_tensor(x)).numpy()
        paddle.jit.save(model, prefix, [paddle.static.InputSpec([-1, *shape[1:]])])
    for prefix, out in serve(inputs).items():
        allowed = tolerance * np.abs(expected[prefix]).max()
        np.testing.assert_allclose(out, expected[prefix], rtol=0, atol=allowed, err_msg=prefix)


@pytest.mark.parametrize("algo", FORMATS)
def test_a_padded_float32_layer_is_one_op(algo):
    paddle.set_device("cpu")
    layer = nn.Linear(100, 2)
    paddle_ext.quantize(layer, algo, progress=False)
    tensors = {"bias": layer.bias, **layer.packed()}
    specs = {name: paddle.static.InputSpec.from_tensor(t, name) for name, t in tensors.items()}
    options = {"algo": algo, "in_features": 100, "out_features": 2}
    with static_program() as program:
        twin = type(layer)(
            **{n: paddle.static.data(n, s.shape, s.dtype) for n, s in specs.items()}, **options
        )
        x = paddle.static.data("x", [-1, 100])
        before = len(program.global_block().ops)
        out = twin(x)
        assert len(program.global_block().ops) == before + 1
        assert (list(out.shape), out.dtype) == ([-1, 2], x.dtype)
