"""Finds the compilers and libraries, and says what to install when one is missing."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import paddle

from paddle_ext.errors import SetupError

PADDLE_LIBS = Path(paddle.__file__).parent / "libs"

OLDEST_CUDA = (12, 0)
# The architectures that need a newer toolkit. The fp8 gradient uses `cvt.e4m3x2` on sm_89, and
# layer norm uses `st.async` from sm_90 on.
_FIRST_CUDA_FOR = {89: (12, 1), 90: (12, 1), 100: (12, 8), 101: (12, 8), 120: (12, 8)}
_FIRST_CUDA_FOR |= {103: (12, 9), 121: (12, 9), 110: (13, 0)}


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str

    @classmethod
    def at(cls, *command: str) -> Compiler:
        result = subprocess.run([*command, "--version"], capture_output=True, text=True)
        return cls(command, result.stdout)


def find_cxx() -> Compiler:
    command = shlex.split(os.environ.get("CXX") or "g++")
    if shutil.which(command[0]) is None:
        raise SetupError(
            f"no C++ compiler ({command[0]}) was found: install g++ 9 or newer "
            "(`apt-get install g++`), or name one in CXX"
        )
    return Compiler.at(*command)


def find_blas() -> Path:
    """The BLAS that Paddle ships: MKL on x86, OpenBLAS elsewhere."""
    for pattern in ("libmklml_intel.so", "libopenblas.so*"):
        for library in PADDLE_LIBS.glob(pattern):
            return library
    raise SetupError(f"{PADDLE_LIBS} holds no BLAS library: install an official Paddle wheel")


def nvidia_wheel_folders(major: int) -> list[Path]:
    """Where pip puts cuBLAS for this CUDA version."""
    name = "cublas" if major < 13 else f"cu{major}"
    return [folder for entry in sys.path if (folder := Path(entry, "nvidia", name)).is_dir()]


@dataclass(frozen=True)
class Cuda:
    nvcc: Compiler
    major: int
    home: Path
    cublas_headers: Path
    cublas: Path

    @classmethod
    def find(cls, archs: Sequence[int] = ()) -> Cuda:
        """The toolkit, which must be able to compile for `archs`."""
        nvcc = _find_nvcc()
        release = re.search(r"release (\d+)\.(\d+)", nvcc.version)
        major, minor = map(int, release.groups()) if release else (0, 0)
        _check_compiles_for(nvcc, (major, minor), archs)
        home = _home_of(nvcc)
        for root in [home, *nvidia_wheel_folders(major)]:
            libraries = [
                *root.glob(f"lib*/libcublasLt.so.{major}"),
                *root.glob(f"lib/*-linux-gnu/libcublasLt.so.{major}"),
            ]
            if libraries and (root / "include/cublasLt.h").exists():
                return cls(nvcc, major, home, root / "include", libraries[0])
        wheel = "nvidia-cublas-cu12" if major == 12 else f"'nvidia-cublas=={major}.*'"
        raise SetupError(f"cuBLAS for CUDA {major} was not found: run `pip install {wheel}`")

    @property
    def includes(self) -> list[str]:
        folders = [self.home / "include", self.home / "include/cccl"]
        return [f"-I{folder}" for folder in folders if folder.is_dir()]


def _check_compiles_for(nvcc: Compiler, version: tuple[int, int], archs: Sequence[int]) -> None:
    found = f"{nvcc.command[0]} is from CUDA {version[0] or '?'}.{version[1]}"
    needs = [(_FIRST_CUDA_FOR.get(arch, OLDEST_CUDA), f"sm_{arch}") for arch in archs]
    needed, who = max(needs, default=(OLDEST_CUDA, "paddle_ext"))
    if version < needed:
        raise SetupError(
            f"{found}, and {who} needs {needed[0]}.{needed[1]} or newer: "
            "install such a CUDA toolkit, and name its folder in CUDA_HOME"
        )
    listed = subprocess.run([*nvcc.command, "--list-gpu-code"], capture_output=True, text=True)
    known = re.findall(r"sm_\d+", listed.stdout)
    if known and (unknown := [name for _, name in needs if name not in known]):
        raise SetupError(
            f"{found}, which has no {unknown[0]}: install a CUDA toolkit that has, "
            f"or name only its architectures in PADDLE_EXT_ARCHS ({', '.join(known)})"
        )


def _find_nvcc() -> Compiler:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    candidates = [f"{home}/bin/nvcc" for home in homes if home]
    for candidate in candidates or ["nvcc", "/usr/local/cuda/bin/nvcc"]:
        if path := shutil.which(candidate):
            return Compiler.at(path)
    raise SetupError(
        "nvcc was not found: install the CUDA toolkit, 12 or newer, "
        "and name its folder in CUDA_HOME"
    )


def _home_of(nvcc: Compiler) -> Path:
    """Asks nvcc, since the one on the PATH may be a wrapper script."""
    command = [*nvcc.command, "--dryrun", "-x", "cu", "-E", os.devnull]
    settings = subprocess.run(command, capture_output=True, text=True).stderr
    if include := re.search(r'INCLUDES="-I([^"]+)"', settings):
        return Path(include[1]).resolve().parent
    return Path(nvcc.command[0]).resolve().parents[1]
