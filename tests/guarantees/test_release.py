"""What each release saved still loads, and gives the same results. See release_data.py."""

from pathlib import Path

import numpy as np
import paddle
import pytest
from support import PADDLE_3
from support.predictor import serve
from support.release_data import ALGOS, PROGRAMS, VERSION_2, X, float_model, mlp, program_input

import paddle_ext
from paddle_ext.checkpoint import Checkpoint

DATA = Path(__file__).parents[1] / "data/cbea429"
SECOND = DATA.with_name("e937768")
BFLOAT16_STEP = 2.0**-7  # Another CPU may sum in another order, and so round a result otherwise.


def assert_gives(out, expected, tolerance=BFLOAT16_STEP):
    np.testing.assert_allclose(out, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def assert_is(model, name):
    assert_gives(model(paddle.to_tensor(X)).numpy(), np.load(DATA / "results.npz")[name])


@pytest.fixture
def model():
    paddle.set_device("cpu")
    return mlp()


@pytest.mark.parametrize("name", [*ALGOS, "command"])
def test_a_quantized_file(model, name):
    paddle_ext.load_quantized(model, DATA / f"{name}.safetensors")
    assert_is(model, name)


def test_adapters(model):
    paddle_ext.load_quantized(model, DATA / "int2.5.safetensors")
    paddle_ext.add_lora(model, rank=2)
    paddle_ext.load_lora(model, DATA / "lora.safetensors")
    assert_is(model, "lora")


def test_a_quantized_file_with_adapters_warns_that_it_lacks_alpha(model):
    paddle_ext.add_lora(model, rank=2, alpha=6)
    with pytest.warns(UserWarning, match="does not hold the adapters' alpha"):
        paddle_ext.load_quantized(model, DATA / "adapted.safetensors")
    assert_is(model, "lora")


@pytest.mark.parametrize("loader", ["predictor", "predictor without oneDNN", "jit.load"])
def test_exported_programs(loader):
    folder = DATA / ("paddle3" if PADDLE_3 else "paddle2")
    names = list(PROGRAMS)
    if loader == "predictor" and not PADDLE_3:  # Its oneDNN fails on any NHWC convolution's bias.
        names.remove("nhwc")
    results = serve({str(folder / name): [program_input(name)] for name in names}, loader=loader)
    for name, out in zip(names, results.values(), strict=True):
        tolerance = 1e-5 if name in ("nchw", "nhwc") else BFLOAT16_STEP
        assert_gives(out, np.load(folder / "results.npz")[name], tolerance)


@pytest.mark.parametrize("name", VERSION_2)
def test_a_file_of_version_2(name, tmp_path):
    paddle.set_device("cpu")
    model, x = float_model(name)
    if name == "adapted":
        paddle_ext.add_lora(model, 2, also_train="0")
    paddle_ext.load_quantized(model, path := SECOND / f"{name}.safetensors")
    assert_gives(model(paddle.to_tensor(x)).numpy(), np.load(SECOND / "results.npz")[name])
    paddle_ext.save_quantized(model, tmp_path / "again")
    old, new = Checkpoint(path), Checkpoint(tmp_path / "again")
    assert new.specs == old.specs
    assert all(np.array_equal(new.read(key), old.read(key)) for key in old.specs)


@pytest.mark.parametrize("name", ["lora.safetensors", "peft", "adapted.pdparams"])
def test_the_adapters_of_version_2(model, name):
    paddle_ext.load_quantized(model, SECOND / "zero_point.safetensors")
    if name.endswith(".pdparams"):
        paddle_ext.add_lora(model, 2, 6)
        assert model.set_state_dict(paddle.load(str(SECOND / name))) == ([], [])
    else:
        paddle_ext.load_lora(model, SECOND / name)
    assert_gives(model(paddle.to_tensor(X)).numpy(), np.load(SECOND / "results.npz")["adapted"])


@pytest.mark.parametrize("loader", ["predictor", "jit.load"])
def test_exported_programs_with_zero_points_act_order_and_fp8(loader):
    paddle.set_device("cpu")
    folder = SECOND / ("paddle3" if PADDLE_3 else "paddle2")
    results = serve({str(folder / n): [float_model(n)[1]] for n in VERSION_2}, loader=loader)
    for name, out in zip(VERSION_2, results.values(), strict=True):
        assert_gives(out, np.load(folder / "results.npz")[name])
