"""Exported models hold our ops' names and attributes, so these must never change."""

import subprocess
import sys

import numpy as np
import paddle
import pytest
from support import DATA, ROOT
from support.predictor import serve

from paddle_ext import functional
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
