"""Exported models in the default CPU predictor, where oneDNN's ops come before and after ours."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn
from support import PADDLE_3, ROOT, static_program
from support.models import randomized
from support.predictor import onednn_works, serve

import paddle_ext
from paddle_ext.formats import FORMATS

LAST = {"data_format": "NHWC"}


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


def models(widths):
    """By name: a model, and the shape of its input. A width of 6 equals the height."""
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
    yield "nhwc", nn.Sequential(nn.Conv2D(3, 6, 3, **LAST), nn.Linear(6, 4)), last
    yield "nlc", nn.Sequential(nn.Conv1D(3, 6, 3, data_format="NLC"), nn.Linear(6, 4)), (2, 8, 3)
    conv = nn.Conv3D(3, 2, 3, data_format="NDHWC")
    yield "ndhwc", nn.Sequential(conv, nn.Linear(2, 4)), (2, 4, 4, 4, 3)
    # Paddle would fuse the ReLU into a Linear of its own. After ours, oneDNN would run it.
    for features in widths:
        for name, after in [
            ("end", []),
            ("linear", [nn.Linear(features, 4)]),
            ("flatten", [nn.Flatten(), nn.Linear(36 * features, 2)]),
            ("softmax", [nn.Softmax()]),
            ("norm", [nn.GELU(), nn.LayerNorm(features)]),
            ("conv", [nn.Conv2D(features, 4, 3, **LAST)]),
        ]:
            before = nn.Conv2D(3, 16, 3, **LAST), nn.ReLU(), nn.Linear(16, features), nn.ReLU()
            yield f"relu_{features}_{name}", nn.Sequential(*before, *after), last
    head = nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 4), nn.Flatten(), nn.Linear(144, 2)
    yield "nhwc_head", nn.Sequential(nn.Conv2D(3, 16, 3, **LAST), *head), last
    yield "branches", Branches(), last


def with_adapters(model):
    paddle_ext.quantize(model, "weight_only_int4", 64, progress=False)
    paddle_ext.add_lora(model)
    for name, parameter in model.named_parameters():
        if name.endswith("lora_b"):
            parameter.set_value(paddle.randn(parameter.shape))


@pytest.mark.parametrize(
    ("tool", "tolerance", "widths"),
    [
        (paddle_ext.patch, 1e-5, (6, 8)),
        # oneDNN's convolution rounds otherwise, which can move a bfloat16 by one step.
        (lambda model: paddle_ext.quantize(model, progress=False), 2.0**-7, (6,)),
        (with_adapters, 2.0**-7, ()),
    ],
    ids=["patch", "quantize", "lora"],
)
def test_our_layers_after_a_convolution(tool, tolerance, widths, tmp_path):
    paddle.set_device("cpu")
    inputs, expected = {}, {}
    for name, model, shape in models(widths):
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


def exported(prefix, data_format, tool):
    """The two files of a convolution and a Linear."""
    paddle.set_device("cpu")
    model = nn.Sequential(nn.Conv2D(8, 6, 3, data_format=data_format), nn.Linear(6, 4))
    tool(model)
    paddle.jit.save(model, str(prefix), [paddle.static.InputSpec([-1, 8, 8, 8])])
    return f"{prefix}.{'json' if PADDLE_3 else 'pdmodel'}", f"{prefix}.pdiparams"


@pytest.mark.parametrize(
    ("data_format", "tool", "keeps_onednn"),
    [("NHWC", paddle_ext.patch, False), ("NCHW", paddle_ext.patch, True), ("NHWC", id, True)],
)
def test_only_a_channels_last_program_with_our_ops_loses_onednn(
    data_format, tool, keeps_onednn, tmp_path
):
    paddle_ext.load()
    files = exported(tmp_path / "model", data_format, tool)
    configs = [paddle.inference.Config(*files), *(paddle.inference.Config() for _ in range(2))]
    configs[0].enable_mkldnn()
    for config in configs[1:]:
        config.enable_mkldnn()
    configs[1].set_model(*files)
    program, parameters = (Path(name).read_bytes() for name in files)
    configs[2].set_model_buffer(program, len(program), parameters, len(parameters))
    assert [config.mkldnn_enabled() for config in configs] == [keeps_onednn] * 3


OUT_OF_REACH = """
import sys, numpy as np, paddle_ext
from paddle.inference import Config, create_predictor
config = Config(*sys.argv[1:])
config.enable_mkldnn()
paddle_ext.load()
predictor = create_predictor(config)
x = predictor.get_input_handle(predictor.get_input_names()[0])
x.copy_from_cpu(np.ones((2, 8, 8, 8), "float32"))
predictor.run()
"""


def test_our_op_raises_where_onednn_could_not_be_turned_off(tmp_path):
    if not PADDLE_3 or not onednn_works():
        pytest.skip("this Paddle gives a custom op no tensor in oneDNN's layout")
    files = exported(tmp_path / "model", "NHWC", paddle_ext.patch)
    command = [sys.executable, "-c", OUT_OF_REACH, *files]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and "comes from oneDNN in a channels-last program" in done.stderr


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
