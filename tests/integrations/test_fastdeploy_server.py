"""The entry point, against a stand-in for FastDeploy; and checkpoints under FastDeploy's keys."""

import os
import re
import subprocess
import sys

import numpy as np
import paddle
import pytest
from safetensors.numpy import save_file
from support import ROOT

from paddle_ext import fastdeploy
from paddle_ext._runtime.arrays import to_array, to_tensor
from paddle_ext.checkpoint import Checkpoint
from paddle_ext.cli import main

# These bind and call the ops as FastDeploy 2's modules of the same names do.
STAND_IN = {
    "ops/gpu/__init__.py": """
def moe_expert_ffn_wint2(*args): return "theirs"
def winx_unzip(*args): return "theirs"
def static_op_winx_unzip(*args): return "theirs"
def moe_expert_dispatch(*args): return "theirs"
""",
    "layers/moe.py": """
import fastdeploy
from fastdeploy.model_executor.ops.gpu import moe_expert_dispatch, winx_unzip
def apply(*args): return fastdeploy.model_executor.ops.gpu.moe_expert_ffn_wint2(*args)
""",
    "layers/weight_only.py": """
import os
from paddle.nn.quant import weight_only_linear, weight_quantize
def apply(x, w):
    assert os.getenv("FD_USE_MACHETE", "1") != "1"
    weight, scale = weight_quantize(w, algo="weight_only_int4", arch=None)
    return weight_only_linear(
        x, weight=weight, bias=None, weight_scale=scale, weight_dtype="int4", arch=None
    )
""",
    "models/__init__.py": """
import os
from importlib.metadata import entry_points
from fastdeploy.model_executor.layers import moe, weight_only
points = entry_points(group="fastdeploy.model_register_plugins")
(plugin,) = {point.load() for point in points if point.name in os.environ["FD_PLUGINS"].split(",")}
plugin()
plugin()
""",
}
SERVE = """
import numpy as np, paddle, paddle_ext
from fastdeploy.model_executor.models import moe, weight_only
from paddle_ext._runtime.arrays import to_tensor
from paddle_ext.check import samples

stacks = [samples.int2_experts(rng, 2, k, n, "float16") for k, n in [(64, 128), (64, 64)]]
x = to_tensor(rng.normal(size=(5, 64)).astype("float16"), "cpu")
weights = [to_tensor(a, "cpu") for a in samples.expert_arguments(*stacks)]
arguments = x, paddle.to_tensor([2, 5]), *weights, False
packed = [to_tensor(a, "cpu") for a in stacks[0]]
assert moe.moe_expert_dispatch() == "theirs" == moe.apply(*arguments, "a newer argument")
if isinstance(out := moe.apply(*arguments), str):
    assert moe.winx_unzip() == "theirs" and not any(paddle_ext.kernel_calls().values())
    print("theirs")
else:
    ops = paddle_ext.ops
    np.testing.assert_array_equal(out, ops.moe_expert_ffn_wint2(*arguments))
    weight = moe.winx_unzip(*packed, "weight_only_int2")
    np.testing.assert_array_equal(weight, ops.winx_unzip(*packed, "weight_only_int2"))
    w = to_tensor(weight.numpy()[0], "cpu")
    codes, scale = paddle.nn.quant.weight_quantize(w, "weight_only_int4")
    exact = ops.weight_only_linear(x, codes, None, scale, "int4")
    np.testing.assert_array_equal(weight_only.apply(x, w), exact)
    print("ours", paddle_ext.kernel_calls()["weight_only_linear"])
"""


def run_with_stand_in(folder, switch, code=SERVE, changed=None):
    for name, text in (STAND_IN | (changed or {})).items():
        path = folder / "fastdeploy/model_executor" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    declared = re.search(
        r'\[project.entry-points."(.*)"\]\n(.*)', (ROOT / "pyproject.toml").read_text()
    )
    (info := folder / "stand_in-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: stand_in\n")
    (info / "entry_points.txt").write_text(f"[{declared[1]}]\n" + declared[2].replace('"', ""))
    environment = os.environ | {"PADDLE_EXT_FASTDEPLOY": switch, "CUDA_VISIBLE_DEVICES": ""}
    environment["FD_PLUGINS"] = "paddle_ext"
    environment.pop("FD_USE_MACHETE", None)
    environment["PYTHONPATH"] = os.pathsep.join([str(folder), *sys.path])
    command = [sys.executable, "-c", f"import numpy; rng = numpy.random.default_rng(0)\n{code}"]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_when_asked_the_servers_ops_are_ours(tmp_path):
    result = run_with_stand_in(tmp_path, "1")
    assert result.stdout == "ours 1\n", result.stderr
    assert sorted(re.findall(r"replaced fastdeploy.model_executor.(.*)", result.stderr)) == [
        "layers.moe.winx_unzip",
        "ops.gpu.moe_expert_ffn_wint2",
        "ops.gpu.static_op_winx_unzip",
        "ops.gpu.winx_unzip",
    ]
    assert "a call of moe_expert_ffn_wint2 stays with FastDeploy (too many" in result.stderr


def test_unasked_nothing_changes(tmp_path):
    result = run_with_stand_in(tmp_path, "")
    assert result.stdout == "theirs\n" and "paddle_ext:" not in result.stderr, result.stderr


def test_ops_that_the_server_lacks_are_not_added(tmp_path):
    code = "import fastdeploy.model_executor.models, fastdeploy.model_executor.ops.gpu as gpu\n"
    code += "print([name for name in vars(gpu) if name[0] != '_'])"
    result = run_with_stand_in(
        tmp_path, "1", code, {"ops/gpu/__init__.py": "", "layers/moe.py": ""}
    )
    assert result.stdout == "[]\n" and "has no winx_unzip, so it is left alone" in result.stderr


def test_a_switch_that_is_neither_on_nor_off(monkeypatch):
    from paddle_ext.fastdeploy import plugin

    monkeypatch.setenv(plugin.SWITCH, "int2")
    with pytest.raises(ValueError, match="PADDLE_EXT_FASTDEPLOY is 'int2'; it must be 1 or 0"):
        plugin.register()


@pytest.fixture
def weights():
    """[E, H, 2 * I] and [E, I, H]."""
    paddle.set_device("cpu")
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype("float16") for shape in [(3, 64, 256), (3, 128, 64)]]


def write_floats(path, weights, fused, layers=(0,)):
    """In Paddle's layout with `up_gate_proj`, or in Hugging Face's with two layers for it."""
    tensors = {"norm.weight": np.ones(64, "float16")}
    for layer in layers:
        for index, (first, down) in enumerate(zip(*weights, strict=True)):
            gate, up = np.hsplit(first, 2)
            parts = {"up_gate": first} if fused else {"gate": gate, "up": up}
            for name, weight in (parts | {"down": down}).items():
                key = f"layers.{layer}.mlp.experts.{index}.{name}_proj.weight"
                tensors[key] = np.ascontiguousarray(weight if fused else weight.T)
    save_file(tensors, path)
    return tensors


def convert(*arguments):
    return main(["quantize", "--fastdeploy", *map(str, arguments)])


def assert_same_experts(found, expected):
    assert (found.algo, found.shuffled) == (expected.algo, expected.shuffled)
    pairs = zip([*found.up_gate, *found.down], [*expected.up_gate, *expected.down], strict=True)
    for tensor, exact in pairs:
        np.testing.assert_array_equal(to_array(tensor), to_array(exact))


def encoded(weights, algo):
    return fastdeploy.encode_experts(*(to_tensor(w, "cpu") for w in weights), algo=algo)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("algo", ["weight_only_int8", "weight_only_int4", "weight_only_int2"])
def test_the_command_writes_what_load_experts_reads(weights, tmp_path, algo, fused):
    write_floats(tmp_path / "in", weights, fused)
    assert convert(tmp_path / "in", tmp_path / "out", "--algo", algo) == 0
    assert_same_experts(
        fastdeploy.load_experts(tmp_path / "out", "layers.0.mlp"), encoded(weights, algo)
    )
    keys = {
        key.removeprefix("layers.0.mlp.experts.2.") for key in Checkpoint(tmp_path / "out").specs
    }
    assert {"norm.weight", "up_gate_proj.quant_weight", "down_proj.weight_scale"} <= keys
    assert ("down_proj.super_scales" in keys) == algo.endswith("2")
    assert not any(key.endswith("proj.weight") for key in keys)


def test_two_runs_mix_the_formats(weights, tmp_path):
    first, second, third = (tmp_path / name for name in "abc")
    write_floats(first, weights, False, layers=(0, 1))
    assert convert(first, second, "--algo", "weight_only_int2", "--exclude", "layers.0.mlp") == 0
    assert convert(second, third, "--algo", "weight_only_int4") == 0
    for layer, algo in enumerate(["weight_only_int4", "weight_only_int2"]):
        assert_same_experts(
            fastdeploy.load_experts(third, f"layers.{layer}.mlp"), encoded(weights, algo)
        )
    with pytest.raises(ValueError, match=r"shuffled is False; .* says it must be True"):
        fastdeploy.load_experts(third, "layers.1.mlp", shuffled=False)


def test_what_the_command_refuses(weights, tmp_path, capsys):
    tensors, name = write_floats(tmp_path / "in", weights, False), "layers.0.mlp.experts.1.up_proj"
    for changed, options, message in [
        (tensors, ["--algo", "weight_only_int2.5"], "algo is 'weight_only_int2.5'"),
        (tensors, ["--group-size", "64"], "--group-size cannot go with --fastdeploy"),
        ({"w.weight": weights[0][0]}, [], "has no float tensor named *.experts."),
        ({k: v for k, v in tensors.items() if name not in k}, [], "has ['down', 'gate']; it must"),
        (tensors | {f"{name}.weight": np.ones((96, 64), "float16")}, [], "must make [H, 2 * I]"),
        (tensors | {f"{name}.bias": np.ones(128, "float16")}, [], "must have no bias"),
        (tensors | {f"{name}.weight": np.full((128, 64), np.nan, "float16")}, [], "holds NaN"),
    ]:
        save_file(changed, tmp_path / "in")
        assert convert(tmp_path / "in", tmp_path / "out", *options) == 2
        assert message in capsys.readouterr().err
        assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_a_checkpoint_that_is_split_already(weights, tmp_path):
    def part(rank):
        inner = np.arange(64) + 64 * rank
        return [weights[0][..., np.r_[inner, 128 + inner]], weights[1][:, inner]]

    for rank in range(2):
        (tmp_path / f"rank{rank}").mkdir()
        write_floats(tmp_path / "in", part(rank), True)
        assert (
            convert(tmp_path / "in", tmp_path / f"rank{rank}/model.safetensors", "--layout", "KN")
            == 0
        )
    for rank in range(2):
        found = fastdeploy.load_experts(tmp_path, "layers.0.mlp", rank=rank, world_size=2)
        assert_same_experts(found, encoded(part(rank), "weight_only_int8"))
    for rank, world_size in [(0, 1), (0, 4), (2, 2)]:
        with pytest.raises(
            ValueError, match="holds rank0, rank1; it must hold one folder for each"
        ):
            fastdeploy.load_experts(tmp_path, "layers.0.mlp", rank=rank, world_size=world_size)
