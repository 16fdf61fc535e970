"""GPTQ, AWQ and compressed-tensors checkpoints that their own code wrote (published_data.py)."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from safetensors.numpy import save_file
from support.models import BFLOAT16_STEPS, assert_near, save_shards
from support.release_data import Published

import paddle_ext
from paddle_ext._runtime.arrays import to_array, to_tensor
from paddle_ext.check.arrays import error_in_tolerances
from paddle_ext.checkpoint import Checkpoint
from paddle_ext.cli import main

DATA = Path(__file__).parents[1] / "data/published"
EXPECTED = dict(np.load(DATA / "expected.npz"))
CASES = sorted({key.partition(".")[0] for key in EXPECTED})
GPTQ, AWQ, COMPRESSED = "gptq_4bit_symmetric", "awq_4bit", "compressed_4bit"
ACT_ORDER = "gptq_4bit_act_order"


def loaded(case, path=None):
    paddle.set_device("cpu")
    with paddle.LazyGuard():
        model = Published(len(EXPECTED.get(f"{case}.up", range(64))))
    paddle_ext.load_quantized(model, path or DATA / case)
    return model


def tensors_of(folder):
    file = Checkpoint(folder)
    return {name: file.read(name) for name in file.specs}


def changed(case, folder, config=None, tensors=None):
    """A copy of a checkpoint. None removes a tensor."""
    stated = Checkpoint(DATA / case).config()
    stated["quantization_config"] |= config or {}
    (folder / "config.json").write_text(json.dumps(stated))
    state = tensors_of(DATA / case) | (tensors or {})
    save_file({k: a for k, a in state.items() if a is not None}, folder / "model.safetensors")
    return folder


def assert_same_state(model, other):
    state, expected = model.state_dict(), other.state_dict()
    assert list(state) == list(expected)
    for name, tensor in state.items():
        np.testing.assert_array_equal(tensor.numpy(), expected[name].numpy(), name, strict=True)


@pytest.mark.parametrize("case", CASES)
def test_the_weights_are_those_that_the_writer_decodes(case):
    model, state = loaded(case), tensors_of(DATA / case)
    for name in ("up", "down"):
        layer, weight = getattr(model, name), EXPECTED[f"{case}.{name}"]
        np.testing.assert_array_equal(layer.dequantized().numpy(), weight)
        bias = state.get(f"{name}.bias", np.zeros(1)).astype("float64")
        half = to_array(layer.weight_scale).dtype
        x = np.random.default_rng(0).normal(size=(20, len(weight))).astype(half)
        exact = x.astype("float64") @ weight + bias
        assert error_in_tolerances(to_array(layer(to_tensor(x, "cpu"))), exact) <= 1
        assert_near(layer(to_tensor(x.astype("float32"), "cpu")), exact, BFLOAT16_STEPS)
    np.testing.assert_array_equal(
        model.head.weight.numpy(), state["head.weight"].T.astype("float32")
    )
    assert ("zero_point" in model.up.packed()) == ("symmetric" not in case)
    assert ("permutation" in model.up.packed()) == ("act_order" in case)


@pytest.mark.parametrize("case", CASES)
def test_shards_the_command_and_a_saved_model_give_the_same(case, tmp_path, capsys):
    model, shards = loaded(case), tmp_path / "shards"
    shards.mkdir()
    shutil.copy(DATA / case / "config.json", shards)
    save_shards(tensors_of(DATA / case), shards)
    assert_same_state(loaded(case, shards), model)
    assert main(["quantize", str(shards), str(tmp_path / "repacked")]) == 0
    assert f"repacked as {model.up.algo}" in capsys.readouterr().out
    paddle_ext.save_quantized(model, tmp_path / "saved")
    for path in (tmp_path / "repacked", tmp_path / "saved"):
        assert_same_state(loaded(case, path), model)
        version = "3" if case.endswith("of_32") else "1" if case.endswith("symmetric") else "2"
        assert Checkpoint(path).metadata["format_version"] == version


TRAIN = """
import sys, numpy, paddle, paddle_ext, test_published as t
model = t.loaded(sys.argv[1], sys.argv[2])
paddle_ext.add_lora(model, 4, exclude="head")
x = paddle.to_tensor(numpy.random.default_rng(0).normal(size=(32, 192)), "float32")
optimizer, losses = paddle.optimizer.Adam(3e-2, parameters=model.parameters()), []
for _ in range(30):
    loss = model(x).square().mean()
    loss.backward(), optimizer.step(), optimizer.clear_grad(), losses.append(float(loss))
assert losses[-1] < losses[0] / 2, losses
x = (half := x.astype("float16")).astype("float32")
before = model.head(model.down(model.up(half)).astype("float32")).numpy()
paddle_ext.merge_lora(model)
numpy.testing.assert_allclose(model(x).numpy(), before, atol=2e-3)
"""


def test_an_act_order_model_is_fine_tuned_and_merged_in_a_new_process(tmp_path):
    case = ACT_ORDER
    paddle_ext.save_quantized(loaded(case), tmp_path / "model")
    script = f"import numpy.random, sys; sys.path[:0] = {sys.path}\n{TRAIN}"
    command = [sys.executable, "-c", script, case, tmp_path / "model"]
    subprocess.run(command, check=True, cwd=DATA.parents[2])


@pytest.mark.parametrize(
    ("case", "name", "config"),
    [
        (GPTQ, "quantize_config.json", {"bits": 4, "group_size": 128, "desc_act": False}),
        (AWQ, "quant_config.json", {"w_bit": 4, "q_group_size": 128, "version": "GEMM"}),
    ],
)
def test_an_older_config_and_a_bias_of_zeros(case, name, config, tmp_path):
    older = {"up.g_idx": None, "down.g_idx": None, "down.bias": np.zeros(32, "float16")}
    (changed(case, tmp_path, tensors=older) / "config.json").unlink()
    with pytest.raises(ValueError, match=r"qweight, and its quant_method is None; .* config\.json"):
        loaded(case, tmp_path)
    (tmp_path / name).write_text(json.dumps(config))
    assert_same_state(loaded(case, tmp_path), loaded(case))


def test_a_zero_of_0_is_read_as_its_writer_stored_it(tmp_path):
    """GPTQModel subtracts 0x11111111 from a whole word, so a zero of 0 borrows from the next."""
    zeros = np.tile([0, 5, 0, 0, 9, 15, 1, 0], (2, 4))
    words = (zeros.reshape(2, 4, 8) << np.arange(0, 32, 4)).sum(-1) - 0x11111111
    tensors = {"up.qzeros": words.astype("uint32").view("int32")}
    config = {"sym": False, "checkpoint_format": "gptq", "meta": {"quantizer": ["gptqmodel:2.2.0"]}}
    model = loaded(GPTQ, changed(GPTQ, tmp_path, config, tensors))
    np.testing.assert_array_equal(model.up.zero_point.numpy(), zeros - 8)
    for meta in (None, {"quantizer": ["gptqmodel:99.0"]}, {"quantizer": ["optimum:1.23"]}):
        with pytest.raises(ValueError, match="field of all ones, which writers mean in different"):
            loaded(GPTQ, changed(GPTQ, tmp_path, config | {"meta": meta}, tensors))


@pytest.mark.parametrize(
    ("case", "config"),
    [
        (GPTQ, {"quant_method": "GPTQ"}),
        (GPTQ, {"checkpoint_format": None, "format": None}),
        (GPTQ, {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}),
        ("gptq_v2_4bit_channel", {"quant_method": "auto-round", "packing_format": "auto_round"}),
        (AWQ, {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq"}),
    ],
)
@pytest.mark.parametrize("is_nested", [False, True])
def test_other_spellings_of_a_config(case, config, is_nested, tmp_path):
    path = changed(case, tmp_path, config) / "config.json"
    if is_nested:
        path.write_text(json.dumps({"text_config": json.loads(path.read_text())}))
    assert_same_state(loaded(case, tmp_path), loaded(case))


def test_scales_in_float32(tmp_path):
    scales = tensors_of(DATA / GPTQ)["up.scales"].astype("float32") * np.float32(1 + 1e-5)
    model = loaded(GPTQ, changed(GPTQ, tmp_path, tensors={"up.scales": scales}))
    assert_same_state(model, loaded(GPTQ))


def group(**changes):
    weights = {"num_bits": 4, "strategy": "group", "group_size": 64, "symmetric": False}
    return {"config_groups": {"all": {"weights": weights | changes.pop("weights", {}), **changes}}}


@pytest.mark.parametrize(
    ("case", "config", "tensors", "message"),
    [
        ("refused_gptq_3bit", {}, {}, "GPTQ checkpoint whose bits is 3; it must be 4 or 8"),
        ("refused_gptq_3bit", {"bits": 4}, {}, "number of bits in .* is 3"),
        (GPTQ, {}, {"up.g_idx": np.int32(np.arange(256) >= 16)}, "up in .* has groups of 16 rows"),
        (GPTQ, {"checkpoint_format": "marlin"}, {}, "checkpoint_format is 'marlin'"),
        (GPTQ, {"is_marlin_format": True}, {}, "checkpoint_format is 'marlin'"),
        (GPTQ, {"checkpoint_format": "gptq_v2"}, {}, "names the wrong version"),
        (GPTQ, {"format": "gptq_v2"}, {}, "format is 'gptq_v2'; it must be 'gptq'"),
        (GPTQ, {"pack_dtype": "int16"}, {}, "pack_dtype is 'int16'"),
        (GPTQ, {"quant_method": "hqq"}, {}, "quant_method is 'hqq'"),
        (GPTQ, {}, {"up.g_idx": np.full(256, 2, "int32")}, "must be from 0 to 1"),
        (GPTQ, {}, {"up.qzeros": None}, r"lacks the tensor up\.qzeros"),
        (GPTQ, {}, {"up.scales": np.full((2, 32), np.nan, "float16")}, "NaN or Inf"),
        (GPTQ, {"rotation": "hadamard"}, {}, "rotation is 'hadamard'"),
        (GPTQ, {"desc_act": True}, {"up.g_idx": None}, r"lacks the tensor up\.g_idx, which act"),
        (ACT_ORDER, {"checkpoint_format": None, "format": None}, {}, "must have a checkpoint_form"),
        (GPTQ, {"quant_method": "auto-round", "data_type": "mx_fp"}, {}, "data_type 'mx_fp'"),
        (AWQ, {"version": "gemv"}, {}, "version is 'gemv'"),
        (AWQ, {"quant_method": "gptq"}, {}, r"GPTQ's layout needs int32 \["),
        (COMPRESSED, group(weights={"num_bits": 3}), {}, "num_bits is 3"),
        (COMPRESSED, group(format="marlin-24"), {}, "format is 'marlin-24'"),
        (COMPRESSED, group(input_activations={"num_bits": 8}), {}, "input_activations is"),
        (COMPRESSED, {"transform_config": {"config_groups": 1}}, {}, "transform_config is"),
        (COMPRESSED, {}, {"up.weight_zero_point": None}, "lacks the tensor up.weight_zero_point"),
    ],
)
def test_refusals(case, config, tensors, message, tmp_path, capsys):
    folder = changed(case, tmp_path, config, tensors)
    model = Published(len(EXPECTED.get(f"{case}.up", range(256))) if case == ACT_ORDER else 256)
    with pytest.raises(ValueError, match=message):
        paddle_ext.load_quantized(model, folder)
    assert type(model.up) is type(model.down) is paddle.nn.Linear
    assert main(["quantize", str(folder), str(tmp_path / "out")]) == 2
    assert not (tmp_path / "out").exists()


def test_a_bias_that_the_model_lacks_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"down\.bias, which the model lacks"):
        loaded(GPTQ, changed(GPTQ, tmp_path, tensors={"down.bias": np.ones(32, "float16")}))


def test_the_command_does_not_quantize_again(tmp_path, capsys):
    assert main(["quantize", str(DATA / AWQ), str(tmp_path / "out"), "--group-size", "64"]) == 2
    assert "group_size is given; it must not be" in capsys.readouterr().err


def test_quantizing_with_zero_points_writes_version_2(tmp_path):
    model, options = (
        Published(256),
        {"algo": "weight_only_int4", "group_size": 64, "zero_point": True},
    )
    save_file({k: t.numpy() for k, t in model.state_dict().items()}, tmp_path / "float")
    paddle_ext.models.quantize_checkpoint(tmp_path / "float", tmp_path / "out", **options)
    report = paddle_ext.quantize(model, **options, progress=False)
    assert report.replaced["up"] == "weight_only_int4, groups of 64, zero points"
    assert Checkpoint(tmp_path / "out").metadata["format_version"] == "2"
    assert_same_state(loaded(GPTQ, tmp_path / "out"), model)
