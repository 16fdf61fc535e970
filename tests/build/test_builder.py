import contextlib
import dataclasses
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import RUN_AN_OP

import paddle_ext
from paddle_ext import SetupError
from paddle_ext._runtime.loading import native
from paddle_ext.builder import Target, cache, ensure_built, toolchain
from paddle_ext.builder.compile import _compile
from paddle_ext.builder.recipe import MODULE_LIBRARY, OPS_LIBRARY, Unit
from paddle_ext.builder.target import SOURCES, requested_archs

BUILD_EIGHT_TIMES = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from paddle_ext.builder import Target, ensure_built
target, fork = Target.here(), multiprocessing.get_context("fork")
start = fork.Barrier(8)
def build(_):
    start.wait()
    return str(ensure_built(target).folder)
with ProcessPoolExecutor(8, fork) as pool:
    print(*pool.map(build, range(8)), sep="\\n")
"""


def copy_objects(root):
    """Starts a cache with the objects of the real one, so that only changed sources compile."""
    objects = ensure_built().folder.parent / "objects"
    if not objects.is_dir():
        pytest.skip("the library was built elsewhere")
    shutil.copytree(objects, root / "objects")


def test_a_killed_build_then_eight_at_once_then_no_compiler(tmp_path):
    """In paths with spaces, and with a home whose cache folder not even root can make."""
    checkout, root = tmp_path / "a checkout", tmp_path / f"some files/paddle_ext-{os.getuid()}"
    shutil.copytree(SOURCES, checkout / "custom_ops")
    shutil.copytree(Path(paddle_ext.__file__).parent, checkout / "paddle_ext")
    with (checkout / "custom_ops/common/parallel.cc").open("a") as source:
        source.write("// Changed.\n")
    copy_objects(root)
    root.chmod(0o700)
    objects = set((root / "objects").iterdir())
    (tmp_path / ".cache").mkdir()
    (tmp_path / ".cache/paddle_ext").touch()
    unset = dict.fromkeys(["PADDLE_EXT_CACHE", "XDG_CACHE_HOME"], "")
    env = os.environ | unset | {"HOME": str(tmp_path), "TMPDIR": str(root.parent)}
    options = {"cwd": checkout, "env": env, "text": True}

    command = [sys.executable, "-c", BUILD_EIGHT_TIMES]
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        while process.poll() is None and not list(root.glob("*.partial-*")):
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGKILL)
    assert list(root.glob("*.partial-*"))

    result = subprocess.run(command, capture_output=True, check=True, **options)
    (folder,) = (path for path in root.glob("paddle-*") if path.is_dir())
    assert result.stdout.splitlines() == [str(folder)] * 8
    assert result.stderr.count("paddle_ext: building") == 1
    (compiled,) = set((root / "objects").iterdir()) - objects
    assert compiled.name.startswith("common-parallel-")

    env["CXX"] = "no-such-compiler"
    printed = subprocess.check_output([sys.executable, "-c", RUN_AN_OP], **options)
    assert printed == f"5.0 {folder / OPS_LIBRARY}\n"


@pytest.fixture
def built(tmp_path, monkeypatch):
    """The targets that get built in an empty cache. Nothing compiles: a library is its target."""
    targets = []

    def write_libraries(recipe, objects, folder):
        targets.append(recipe.target)
        for name in (OPS_LIBRARY, MODULE_LIBRARY):
            (folder / name).write_text(repr(recipe.target))

    monkeypatch.setattr(cache, "Recipe", lambda target: SimpleNamespace(target=target, cuda=None))
    monkeypatch.setattr(cache, "compile_and_link", write_libraries)
    monkeypatch.setenv("PADDLE_EXT_CACHE", str(tmp_path))
    for name in ("PADDLE_EXT_ARCHS", "FD_BUILDING_ARCS"):
        monkeypatch.delenv(name, raising=False)
    return targets


def replace_with_a_file(folder):
    shutil.rmtree(folder)
    folder.touch()


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / OPS_LIBRARY).write_text("cut o"),
        lambda folder: (folder / MODULE_LIBRARY).unlink(),
        lambda folder: (folder / "manifest.json").write_bytes(b"\xff{"),
        lambda folder: (folder / "manifest.json").write_text("[]"),
        replace_with_a_file,
    ],
)
def test_a_damaged_build_is_made_again(built, damage):
    damage(ensure_built().folder)
    assert ensure_built().ops_library.read_text() == repr(Target.here())
    assert ensure_built() and len(built) == 2


def test_an_object_is_kept_unless_damaged_or_for_another_paddle(tmp_path):
    source = tmp_path / "unit.cc"
    source.write_text('#if 0\n#include "paddle/extension.h"\n#endif\nint one() { return 1; }\n')
    unit = Unit(source, toolchain.find_cxx(), ("-c",))
    first = _compile(unit, "3.3.1", tmp_path, tmp_path)
    whole, made = first.read_bytes(), first.stat().st_mtime_ns
    assert _compile(unit, "3.3.1", tmp_path, tmp_path).stat().st_mtime_ns == made
    assert _compile(unit, "9.9.9", tmp_path, tmp_path) != first
    first.write_bytes(b"")
    assert _compile(unit, "3.3.1", tmp_path, tmp_path).read_bytes() == whole


@pytest.mark.parametrize(
    ("ahead", "local", "serves"),
    [
        ((80, 90), (90,), True),
        ((80, 90), (), True),
        ((80,), (86, 89), True),
        ((80,), (90,), False),
        ((86,), (80,), False),
        ((90,), (100,), False),
        ((), (80,), False),
    ],
)
def test_a_build_made_ahead_serves_the_gpus_that_it_runs_on(built, ahead, local, serves):
    first, second = (dataclasses.replace(Target.here(), archs=archs) for archs in (ahead, local))
    ensure_built(first)
    assert ensure_built(second).ops_library.read_text() == repr(first if serves else second)


def test_a_list_of_architectures_is_built_as_it_stands(built, monkeypatch):
    targets = [dataclasses.replace(Target.here(), archs=archs) for archs in [(80, 90), (90,)]]
    ensure_built(targets[0])
    monkeypatch.setenv("PADDLE_EXT_ARCHS", "90")
    ensure_built(targets[1])
    assert built == targets


@pytest.mark.parametrize("arch", [75, 80, 86, 90, 100, 120])
def test_the_library_refuses_a_gpu_that_it_has_no_code_for(arch):
    archs = tuple(paddle_ext.build_info()["archs"])
    refusal = pytest.raises(ValueError, match=rf"the GPU is sm_{arch}|built for the CPU alone")
    runs = dataclasses.replace(Target.here(), archs=archs).runs_on(arch)
    with contextlib.nullcontext() if runs else refusal:
        assert native().check_built_for(arch) is None


@pytest.mark.parametrize(
    "change",
    [{"paddle": "9.9.9+0"}, {"python": "cpython-399"}, {"archs": (120,)}, {"sources": "0"}],
)
def test_another_target_never_gets_this_library(change, monkeypatch):
    ensure_built()
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(
        SetupError, match=r"^no C\+\+ compiler \(no-such-compiler\).*install g\+\+[^\n]*$"
    ):
        ensure_built(dataclasses.replace(Target.here(), **change))


def test_a_failed_build_leaves_no_library(tmp_path, monkeypatch):
    monkeypatch.setenv("PADDLE_EXT_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(SetupError, match=r"compiling .* failed"):
        ensure_built()
    assert not list(tmp_path.rglob("*.so"))


def test_a_home_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.delenv("PADDLE_EXT_CACHE", raising=False)
    assert cache._writable_root(tmp_path / "file/cache").parent == tmp_path
    monkeypatch.setenv("PADDLE_EXT_CACHE", str(tmp_path / "file/cache"))
    with pytest.raises(SetupError, match="cannot be written"):
        ensure_built()


def test_a_user_without_a_home(built, tmp_path, monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "PADDLE_EXT_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert ensure_built().folder.parents[1] == tmp_path


def test_a_missing_nvcc_gets_one_line(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.delenv("CUDA_PATH", raising=False)
    with pytest.raises(SetupError, match=r"^nvcc was not found: install the CUDA toolkit[^\n]*$"):
        toolchain.Cuda.find()


def test_architecture_lists(monkeypatch):
    monkeypatch.setenv("FD_BUILDING_ARCS", "[90, 80]")
    for setting, archs in [("", (80, 90)), ("8.6;9.0a", (86, 90)), ("sm_120 100", (100, 120))]:
        monkeypatch.setenv("PADDLE_EXT_ARCHS", setting)
        assert requested_archs() == archs
    for setting in ("75", "hopper"):
        monkeypatch.setenv("PADDLE_EXT_ARCHS", setting)
        with pytest.raises(SetupError, match=f"PADDLE_EXT_ARCHS is '{setting}'"):
            requested_archs()
