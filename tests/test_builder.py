import dataclasses
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from paddle_ext import SetupError
from paddle_ext.builder import Target, cache, ensure_built, toolchain
from paddle_ext.builder.target import requested_archs


@pytest.fixture
def root(tmp_path, monkeypatch):
    """An empty cache, in a path with spaces, that starts with the objects of the real one."""
    objects = ensure_built().folder.parent / "objects"
    if not objects.is_dir():
        pytest.skip("the library was built elsewhere")
    shutil.copytree(objects, tmp_path / "a cache/objects")
    monkeypatch.setenv("PADDLE_EXT_CACHE", str(tmp_path / "a cache"))
    return tmp_path / "a cache"


def test_builds_once_and_then_needs_no_compiler(root, monkeypatch, capsys):
    objects = sorted((root / "objects").iterdir())
    with ThreadPoolExecutor(4) as pool:
        builds = set(pool.map(ensure_built, [Target.here()] * 4))
    assert len(builds) == 1
    assert capsys.readouterr().err.count("paddle_ext: building") == 1
    assert sorted((root / "objects").iterdir()) == objects

    monkeypatch.setenv("CXX", "no-such-compiler")
    command = [sys.executable, "-m", "paddle_ext", "info"]
    assert str(root) in subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)


def test_damage_is_repaired(root):
    build = ensure_built()
    whole = build.ops_library.read_bytes()
    build.ops_library.write_bytes(whole[:1000])
    for damaged in (root / "objects").glob("common-parallel-*.o"):
        damaged.write_bytes(b"")
    assert ensure_built().ops_library.read_bytes() == whole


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
