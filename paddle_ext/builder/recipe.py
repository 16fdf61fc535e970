"""The compile and link commands. Paddle's own flags come from `paddle.utils.cpp_extension`.

There are two libraries. The ops library needs no Python, so that a C++ predictor can load it. The
Python module links against it.
"""

from __future__ import annotations

import json
import os
import re
import sysconfig
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from paddle_ext.builder.target import SOURCES, Target
from paddle_ext.builder.toolchain import PADDLE_LIBS, Compiler, Cuda, find_blas, find_cxx
from paddle_ext.errors import SetupError

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # Paddle warns here that ccache is missing.
    from paddle.utils import cpp_extension

OPS_LIBRARY = "libpaddle_ext.so"
MODULE_LIBRARY = "paddle_ext_native.so"
MODULE_SOURCE = SOURCES / "binding/module.cc"


def with_includes(path: Path, texts: dict[Path, str] | None = None) -> dict[Path, str]:
    """The text of all our headers that a source reaches, and its own, in the compiler's order."""
    texts = {} if texts is None else texts
    if path not in texts and path.is_file():
        text = texts[path] = path.read_text(encoding="utf-8")
        for name in re.findall(r'^#include "(.+)"', text, re.MULTILINE):
            with_includes(SOURCES / name, texts)
        texts[path] = texts.pop(path)
    return texts


def includes(source: Path, prefix: str) -> bool:
    """Whether the source reaches a header whose name starts with `prefix`."""
    pattern = re.compile(f'^#include ["<]{re.escape(prefix)}', re.MULTILINE)
    return any(map(pattern.search, with_includes(source).values()))


@dataclass(frozen=True)
class Unit:
    """One source file and how to compile it."""

    source: Path
    compiler: Compiler
    flags: tuple[str, ...]

    def command(self, *output: str) -> list[str]:
        return [*self.compiler.command, f"-I{SOURCES}", *self.flags, str(self.source), *output]


def _paddle_extension() -> Any:
    """Paddle's include folders and flags, as a `setuptools.Extension`.

    A CUDA build of Paddle 3 fails here when PADDLE_CUDA_ARCH_LIST is set, unless it is given nvcc's
    flags and understands the list. We choose our own architectures, so we hide the variable.
    """
    arch_list = os.environ.pop("PADDLE_CUDA_ARCH_LIST", None)
    try:
        return cpp_extension.CppExtension([str(MODULE_SOURCE)])
    finally:
        if arch_list is not None:
            os.environ["PADDLE_CUDA_ARCH_LIST"] = arch_list


class Recipe:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.cxx = find_cxx()
        self.cuda = Cuda.find(target.archs) if target.archs else None
        self.extension = _paddle_extension()
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            raise SetupError("Python.h was not found: install it (`apt-get install python3-dev`)")

    def units(self) -> list[Unit]:
        """The slowest to compile come first."""
        sources = sorted(SOURCES.glob("*/*.cu")) if self.cuda else []
        sources += sorted(SOURCES.glob("*/*.cc"))
        return [self.unit(source) for source in sources]

    def unit(self, source: Path) -> Unit:
        """The flags follow from what the source includes.

        One without Paddle's headers gets none of Paddle's flags, so its object serves any Paddle.
        """
        flags = ["-std=c++17", "-c"]
        if self.cuda and source.suffix == ".cu":
            flags += ["-O3", "-Xcompiler=-fPIC", "-Xfatbin=-compress-all"]
            flags += [f"-I{self.cuda.cublas_headers}"] if includes(source, "cublas") else []
            flags += [f"-ccbin={self.cxx.command[-1]}", "--expt-relaxed-constexpr"]
            for arch in self.target.archs:
                name = "90a" if arch == 90 else arch
                flags.append(f"-gencode=arch=compute_{name},code=sm_{name}")
            return Unit(source, self.cuda.nvcc, tuple(flags))

        flags += ["-fPIC", "-D_GLIBCXX_USE_CXX11_ABI=1"]
        if not includes(source, "op/"):
            # Exceptions from arithmetic are never read, and ignoring them lets selects vectorize.
            flags += ["-O3", "-Wall", "-fopenmp", "-fno-trapping-math", "-fno-math-errno"]
            flags += ["-mavx2", "-mfma"] if self.target.cpu.endswith("+avx2") else []
            return Unit(source, self.cxx, tuple(flags))

        flags += ["-O2", "-DPADDLE_EXT_CUDA"] if self.cuda else ["-O2"]
        if includes(source, "paddle/"):
            flags += [f"-I{folder}" for folder in self.extension.include_dirs]
            flags += self.extension.extra_compile_args
        if self.cuda and includes(source, "cuda_runtime_api.h"):
            flags += ["-DPADDLE_WITH_CUDA", *self.cuda.includes]
            flags += [f"-DPADDLE_EXT_ARCHS={','.join(map(str, self.target.archs))}"]
        if source == MODULE_SOURCE:
            flags += [f"-DPADDLE_EXT_BUILD={json.dumps(json.dumps(self._description()))}"]
        return Unit(source, self.cxx, tuple(flags))

    def _description(self) -> dict[str, object]:
        description = asdict(self.target)
        del description["sources"]  # Or every change would compile the module again.
        nvcc = self.cuda.nvcc.version.split(", V")[-1].split()[0] if self.cuda else None
        return {**description, "compiler": self.cxx.version.partition("\n")[0], "nvcc": nvcc}

    def link_ops(self, objects: list[Path], folder: Path) -> list[str]:
        libraries = [*PADDLE_LIBS.glob("libphi*.so"), PADDLE_LIBS / "libcommon.so", find_blas()]
        # One OpenMP runtime a process: Paddle's, where it ships one.
        intel_openmp = list(PADDLE_LIBS.glob("libiomp5.so"))
        flags = [] if intel_openmp else ["-fopenmp"]
        if self.cuda:
            libraries.append(self.cuda.cublas)
            # A private CUDA runtime, so that nvcc need not be of Paddle's CUDA version.
            flags += [f"-L{path}" for path in self.cuda.home.glob("lib*") if path.is_dir()]
            flags += ["-lcudart_static", "-Wl,--exclude-libs,ALL", "-ldl", "-lrt", "-pthread"]
        flags += [f"-Wl,-soname,{OPS_LIBRARY}", "-Wl,-Bsymbolic-functions"]
        return self._link(objects, libraries + intel_openmp, flags, folder / OPS_LIBRARY)

    def link_module(self, module_object: Path, folder: Path) -> list[str]:
        flags = [f"-L{folder}", f"-l:{OPS_LIBRARY}", "-Wl,-rpath,$ORIGIN"]
        for path in self.extension.library_dirs:
            flags += [f"-L{path}", "-Xlinker", f"-rpath={path}"]
        flags += self.extension.extra_link_args
        return self._link([module_object], [], flags, folder / MODULE_LIBRARY)

    def _link(
        self, objects: list[Path], libraries: list[Path], flags: list[str], output: Path
    ) -> list[str]:
        strip = [] if any(word.startswith("-g") for word in self.cxx.command) else ["-s"]
        command = [*self.cxx.command, "-shared", *strip, *map(str, objects), "-Wl,--no-as-needed"]
        for path in libraries:
            command += [f"-L{path.parent}", f"-l:{path.name}", "-Xlinker", f"-rpath={path.parent}"]
        return [*command, *flags, "-o", str(output)]
