"""A program without Python can load the library, as a C++ predictor does.

Paddle's wheels hold no predictor that C++ can use, so this stops at the table of ops that a
predictor would register.
"""

import subprocess
from pathlib import Path

import paddle

import paddle_ext
from paddle_ext._runtime.loading import native
from paddle_ext.builder.toolchain import PADDLE_LIBS, find_cxx

PROGRAM = r"""
#include <dlfcn.h>

#include <fstream>
#include <iostream>

#include "paddle/phi/api/ext/op_meta_info.h"

int main(int, char** argv) {
  void* library = dlopen(argv[1], RTLD_NOW);
  if (!library) return std::cerr << dlerror(), 1;
  using Table = paddle::OpMetaInfoMap& (*)();
  const auto table = reinterpret_cast<Table>(dlsym(library, "PD_GetOpMetaInfoMap"));
  for (const auto& [name, orders] : table().GetMap()) {
    if (paddle::OpMetaInfoHelper::GetKernelFn(orders[0])) std::cout << name << "\n";
  }
  std::ofstream(argv[2]) << std::ifstream("/proc/self/maps").rdbuf();
}
"""


def test_a_program_without_python_finds_every_op(tmp_path):
    (tmp_path / "main.cc").write_text(PROGRAM)
    command = [
        *find_cxx().command,
        "-std=c++17",
        "-w",
        "main.cc",
        f"-I{paddle.sysconfig.get_include()}",
    ]
    command += [*PADDLE_LIBS.glob("libphi*.so"), PADDLE_LIBS / "libcommon.so", "-ldl"]
    subprocess.run([*command, f"-Wl,-rpath,{PADDLE_LIBS}"], cwd=tmp_path, check=True)
    command = [tmp_path / "a.out", paddle_ext.library_path(), tmp_path / "maps"]
    names = subprocess.check_output(command, text=True).split()

    assert sorted(names) == sorted(native().OP_PREFIX + name for name in native().op_names())
    loaded = {Path(line.split()[-1]).name for line in (tmp_path / "maps").read_text().splitlines()}
    assert "libpaddle_ext.so" in loaded
    assert not [name for name in loaded if name.startswith(("libpython", "libpaddle.so"))]
