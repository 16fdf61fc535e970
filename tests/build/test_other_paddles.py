"""Branches that only another Paddle or another toolkit takes, run on a faked one."""

import contextlib
import dataclasses
import importlib.util
import os
import subprocess
import sys

import paddle
import pytest
from paddle.base import core
from support import ROOT, forced_amp, static_program

from paddle_ext import SetupError
from paddle_ext._runtime import compat
from paddle_ext.builder import Target, toolchain
from paddle_ext.builder.recipe import MODULE_SOURCE, Recipe


def fresh(module):
    """The module as it would be if it were imported now."""
    spec = importlib.util.spec_from_file_location("fresh", module.__file__)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def cuda_build(monkeypatch):
    for home in (paddle, core):
        monkeypatch.setattr(home, "is_compiled_with_cuda", lambda: True)


def test_tf32_follows_the_switch_where_paddle_has_no_flag(cuda_build, monkeypatch):
    switch = iter([True, False])
    monkeypatch.setattr(core, "get_cublas_switch", lambda: next(switch), raising=False)
    monkeypatch.setattr(core, "globals", dict)
    allows = fresh(compat.devices).cublas_allows_tf32
    assert [allows(), allows()] == [True, False]


def test_tf32_follows_the_flag_where_paddle_has_both(cuda_build, monkeypatch):
    flags = {"FLAGS_cublas_allow_tf32": False}
    monkeypatch.setattr(core, "get_cublas_switch", lambda: True, raising=False)
    monkeypatch.setattr(core, "globals", lambda: flags)
    allows = fresh(compat.devices).cublas_allows_tf32
    assert not allows()
    flags["FLAGS_cublas_allow_tf32"] = True
    assert allows()


def add_by_numpy(x, y):
    x.get_tensor().set(x.numpy() + y.numpy(), paddle.CPUPlace())


@pytest.mark.parametrize(
    "mode", [contextlib.nullcontext, static_program, lambda: forced_amp("O2", "bfloat16")]
)
def test_built_ins_work_only_where_an_op_gives_its_result(mode, monkeypatch):
    """Paddle's own kernel is absent on the CPU, so a fallback to the CPU cannot pass."""
    paddle.set_device("cpu")
    found = []
    with mode():
        before = paddle.in_dynamic_mode(), compat.amp_settings()
        for kernel in (paddle._C_ops.add_, lambda x, y: x, add_by_numpy):
            monkeypatch.setattr(paddle._C_ops, "add_", kernel)
            found.append(compat.builtins_work_on(paddle.CPUPlace()))
        assert (paddle.in_dynamic_mode(), compat.amp_settings()) == before
    assert found == [False, False, True]


def test_a_paddle_without_jit_marker(monkeypatch):
    monkeypatch.delattr(paddle.jit, "marker", raising=False)
    monkeypatch.setattr(paddle.jit, "not_to_static", lambda function: ("marked", function))
    assert fresh(compat.tracing).traceable(len) == ("marked", len)


@pytest.mark.parametrize("setting", ["8.0;9.0", "9.0a", "8.6+PTX", "Hopper"])
def test_paddles_own_list_of_architectures_changes_nothing(setting, monkeypatch, request):
    target = dataclasses.replace(Target.here(), archs=())

    def module_flags():
        return next(unit.flags for unit in Recipe(target).units() if unit.source == MODULE_SOURCE)

    expected = module_flags()
    request.getfixturevalue("cuda_build")
    monkeypatch.setenv("PADDLE_CUDA_ARCH_LIST", setting)
    assert module_flags() == expected
    assert os.environ["PADDLE_CUDA_ARCH_LIST"] == setting


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """Makes an nvcc of some release the one that is found."""

    def make(release, codes="sm_80 sm_86 sm_90"):
        (tmp_path / "bin").mkdir(exist_ok=True)
        script = f'[ "$1" = --version ] && echo "release {release}, V{release}.1" || echo {codes}'
        (tmp_path / "bin/nvcc").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin/nvcc").chmod(0o755)
        for name in ("include/cublasLt.h", f"lib64/libcublasLt.so.{release.split('.')[0]}"):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).touch()

    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    return make


@pytest.mark.parametrize(
    ("release", "archs", "message"),
    [
        ("11.8", (80,), "is from CUDA 11.8, and sm_80 needs 12.0 or newer"),
        ("12.0", (80, 89), "is from CUDA 12.0, and sm_89 needs 12.1 or newer"),
        ("12.0", (80, 90), "is from CUDA 12.0, and sm_90 needs 12.1 or newer"),
        ("12.6", (90, 100), "is from CUDA 12.6, and sm_100 needs 12.8 or newer"),
        ("12.6", (120,), "sm_120 needs 12.8 or newer"),
        ("12.8", (103,), "sm_103 needs 12.9 or newer"),
        ("13.0", (90, 130), "is from CUDA 13.0, which has no sm_130"),
    ],
)
def test_a_toolkit_that_is_too_old_is_named_before_compiling(toolkit, release, archs, message):
    toolkit(release)
    with pytest.raises(SetupError, match=message):
        Recipe(dataclasses.replace(Target.here(), archs=archs))


def test_cuda_12_0_serves_ampere(toolkit):
    toolkit("12.0")
    assert toolchain.Cuda.find((80, 86)).major == 12


def test_every_module_is_there_after_a_plain_import():
    names = "models.quantize_checkpoint checkpoint.Checkpoint library.H100 formats.INT4 nn.Linear"
    code = "import paddle_ext\n" + "".join(f"paddle_ext.{name}\n" for name in names.split())
    code += "assert not hasattr(paddle_ext, 'nothing')"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
