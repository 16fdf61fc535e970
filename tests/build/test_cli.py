import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import ROOT

import paddle_ext
from paddle_ext import ops
from paddle_ext.cli import main


def rows_of(output):
    return {line.split()[0]: line for line in output.splitlines()}


@pytest.fixture
def checkpoint(tmp_path):
    rng = np.random.default_rng(0)
    shapes = {
        "fc.weight": (80, 130),
        "fc.bias": 80,
        "ln.weight": 33,
        "ln.bias": 33,
        "mask": (1, 1, 4, 4),
    }
    tensors = {name: rng.normal(size=shape).astype("bfloat16") for name, shape in shapes.items()}
    save_file(tensors | {"steps": np.ones((2, 2), "int64")}, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_check_runs_every_op(capsys):
    assert main(["check"]) == 0
    rows = rows_of(capsys.readouterr().out)
    assert all(" ok " in rows[op] for op in ops.__all__)


def test_check_on_a_checkpoint(checkpoint, capsys):
    assert main(["check", "--weights", str(checkpoint)]) == 0
    rows = rows_of(capsys.readouterr().out)
    assert all(" ok " in rows[op] for op in ops.__all__)


def test_a_mismatch_fails(checkpoint, monkeypatch, capsys):
    right = ops.linear_v2
    monkeypatch.setattr(ops, "linear_v2", lambda x, weight, bias: right(x, weight))
    assert main(["check", "--weights", str(checkpoint)]) == 1
    table, _, report = capsys.readouterr().out.partition("For a bug report")
    assert "MISMATCH: linear_v2 on fc.weight" in table
    rows = rows_of(report)
    assert rows["Wrong:"] == "Wrong: linear_v2" and "layer_norm_grad" in rows["Right:"]
    assert f"paddle_ext {paddle_ext.__version__}, paddle " in rows["Versions:"]
    assert "/" not in report


def test_bad_checkpoints(checkpoint, capsys):
    def refusal(path):
        assert main(["check", "--weights", str(path)]) == 2
        return capsys.readouterr().err

    assert "not a file" in refusal(checkpoint.parent / "absent")
    checkpoint.write_bytes(checkpoint.read_bytes()[:-10])
    assert "is cut off" in refusal(checkpoint)
    save_file({"w": np.full((2, 2), np.nan, "float32")}, checkpoint)
    assert "w in" in refusal(checkpoint)
    save_file({"w": np.ones(2, "int32")}, checkpoint)
    assert "must hold a float matrix" in refusal(checkpoint)


def test_build_and_info(capsys):
    assert main(["build"]) == 0
    assert Path(capsys.readouterr().out.strip()).is_file()
    assert main(["info"]) == 0
    assert paddle_ext.library_path() in rows_of(capsys.readouterr().out)["path"]


def test_a_missing_paddle_gets_one_line():
    command = [sys.executable, "-S", "-E", "-m", "paddle_ext", "check"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr.count("\n") == 1
    assert "pip install paddlepaddle" in result.stderr
