"""setup_ops.py installs or packages the libraries, which then serve without a compiler."""

import dataclasses
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import ROOT, RUN_AN_OP

import paddle_ext
from paddle_ext import SetupError
from paddle_ext.builder import Target, ensure_built


def setup_ops(*arguments):
    command = [sys.executable, "setup_ops.py", *map(str, arguments)]
    before = set(ROOT.iterdir())
    output = subprocess.check_output(command, cwd=ROOT, text=True)
    assert not {path.name for path in set(ROOT.iterdir()) - before if path.name[0] not in "._"}
    return output


def assert_serves(site, cache):
    path = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": path, "PADDLE_EXT_CACHE": str(cache), "CXX": "none"}
    command = [sys.executable, "-c", RUN_AN_OP]
    result, library = subprocess.check_output(command, cwd=ROOT, env=environment, text=True).split()
    assert result == "5.0" and Path(library).is_relative_to(site) and not cache.exists()


def test_without_an_argument_it_builds_into_the_cache():
    assert setup_ops().strip() == paddle_ext.library_path()


def test_install(tmp_path, monkeypatch):
    site = tmp_path / "site"
    setup_ops("install", "--install-lib", site)
    assert list(site.glob("paddle_ext_ops-*-info"))
    assert_serves(site, tmp_path / "cache")

    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("CXX", "none")
    assert ensure_built().folder.is_relative_to(site)
    for change in [{"sources": "0"}, {"paddle": "9.9.9+0"}, {"archs": (120,)}]:
        with pytest.raises(SetupError, match="no C"):  # It tries to build.
            ensure_built(dataclasses.replace(Target.here(), **change))


def test_bdist_wheel(tmp_path):
    setup_ops("bdist_wheel", "--dist-dir", tmp_path)
    (wheel,) = tmp_path.glob("paddle_ext_ops-*-linux_*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    assert_serves(tmp_path / "site", tmp_path / "cache")
