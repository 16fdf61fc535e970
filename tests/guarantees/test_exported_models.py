"""Exported models hold our ops' names and attributes, so these must never change."""

import subprocess
import sys

import numpy as np
import paddle
import pytest
from support import DATA, ROOT
from support.predictor import serve

import paddle_ext
from paddle_ext import functional, nn
from paddle_ext._runtime.loading import native


def signatures():
    for name in native().op_names():
        op = native().find_op(name)
        parts = [", ".join(names) for names in (op.inputs, op.attrs, op.outputs)]
        yield "{}({}; {}) -> {}".format(name, *parts)


def test_registered_ops_keep_their_signatures():
    assert native().OP_PREFIX == "static_op_paddle_ext_"
    assert sorted(signatures()) == (DATA / "registered_ops.txt").read_text().splitlines()


class Model(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([8, 4])
        self.scale = self.create_parameter([8])

    def forward(self, x):
        return functional.linear(
            functional.layer_norm(x, 8, self.scale, epsilon=1e-4 / 3), self.weight
        )


def test_a_saved_model_runs_in_a_new_process(tmp_path):
    paddle.set_device("cpu")
    model, x = Model(), np.random.default_rng(0).normal(0, 0.01, (5, 8)).astype("float32")
    expected = model(paddle.to_tensor(x)).numpy()
    paddle.jit.save(model, str(tmp_path / "model"), [paddle.static.InputSpec([-1, 8])])
    (out,) = serve({str(tmp_path / "model"): [x]}, loader="jit.load").values()
    np.testing.assert_array_equal(out, expected)


class Decoder(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.RMSNorm(64), nn.Linear(64, 50)
        self.qk = paddle.nn.LayerList([nn.Linear(64, 64), nn.Linear(64, 64)])
        self.mlp = nn.GatedMLP(nn.Linear(64, 256), None, nn.Linear(128, 64))

    def forward(self, x, labels):
        q, k = nn.project(self.norm(x), self.qk)
        return nn.linear_cross_entropy(self.mlp(q * k), self.head, labels, reduction="none")


def test_fused_layers_run_in_a_new_process(tmp_path):
    paddle.set_device("cpu")
    paddle.seed(0)
    rng, feeds, expected = np.random.default_rng(0), {}, []
    feed = [rng.normal(size=(5, 64)).astype("float32"), np.array([3, -100, 49, 0, 7])]
    specs = [paddle.static.InputSpec([-1, 64]), paddle.static.InputSpec([-1], "int64")]
    for name in ("float", "adapted"):
        model = Decoder()
        if name == "adapted":
            paddle_ext.quantize(model, "weight_only_int4", progress=False)
            paddle_ext.add_lora(model, 4)
            model.mlp.down_proj.lora_b.set_value(0.1 * paddle.randn([4, 64]))
        model.eval()
        expected.append(model(*map(paddle.to_tensor, feed)).numpy())
        paddle.jit.save(model, str(tmp_path / name), specs)
        feeds[str(tmp_path / name)] = feed
    for loader in ("jit.load", "predictor"):
        for found, losses in zip(serve(feeds, loader=loader).values(), expected, strict=True):
            np.testing.assert_array_equal(found, losses)


OTHER_LOADERS = """
import sys, paddle, paddle_ext
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op as load
paddle.set_device("cpu")
if sys.argv[1] == "first":
    assert len(load(paddle_ext.library_path())) > 50
x = paddle.to_tensor([[1.0, 3.0]], stop_gradient=False)
paddle_ext.functional.layer_norm(x, 2).backward()
assert not any("linear" in name for name in load(paddle_ext.library_path()))
x.clear_grad()
paddle_ext.functional.linear(x, paddle.ones([2, 5])).backward()
assert x.grad.tolist() == [[5, 5]]
"""


@pytest.mark.parametrize("when", ["first", "between"])
def test_other_loaders_neither_get_nor_spoil_the_ops_not_yet_used(when):
    subprocess.run([sys.executable, "-c", OTHER_LOADERS, when], cwd=ROOT, check=True)
