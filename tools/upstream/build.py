"""Compile the CUDA kernels that Paddle's wheel ships as headers, for this machine's GPUs.

Needs nvcc, a GPU build of Paddle, and `nvidia-cutlass`. The headers must be those of Paddle 3.3. If
another Paddle is installed, name a folder that has that one:

    pip install --no-deps --target /tmp/headers paddlepaddle==3.3.1
    python tools/upstream/build.py --site /tmp/headers
"""

from __future__ import annotations

import argparse
import re
import sys
import tempfile
from pathlib import Path

sys.path[:0] = map(str, Path(__file__).resolve().parents[1:3])

CUTLASS = "cutlass_library/source/include"
ALSO_NEEDED = ["paddle/phi/kernels/funcs/aligned_vector.h"]


def _includes(path: Path) -> list[str]:
    return re.findall(r'^#include "((?:paddle|glog)/.+)"', path.read_text(), re.MULTILINE)


def _find(sites: list[str], folder: str, remedy: str) -> Path:
    for site in sites:
        if Path(site, folder).is_dir():
            return Path(site, folder)
    sys.exit(f"{folder} was not found: {remedy}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--site", help="where Paddle 3.3 is installed; default: the path")
    site = parser.parse_args().site

    import upstream
    from paddle_ext.builder.compile import run
    from paddle_ext.builder.target import Target
    from paddle_ext.builder.toolchain import Cuda

    if not (archs := Target.here().archs):
        sys.exit("there is no GPU to build for: use a GPU build of Paddle, or PADDLE_EXT_ARCHS")
    cuda, source = Cuda.find(archs), upstream.FOLDER / "launchers.cu"
    paddle = _find([site] if site else sys.path, "paddle/include", "see --help")
    cutlass = _find(sys.path, CUTLASS, "run `pip install nvidia-cutlass`")
    wanted = _includes(source) + ALSO_NEEDED
    if missing := [name for name in wanted if not (paddle / name).exists()]:
        sys.exit(f"{paddle} lacks {missing[0]}, so it is not Paddle 3.3's: see --help")

    library = upstream.library_path()
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        # Empty headers hide the rest of Paddle, for which framework.h stands in.
        for name in {name for each in wanted for name in _includes(paddle / each)} - set(wanted):
            Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, name).touch()
        command = [*cuda.nvcc.command, "-std=c++17", "-O3", "-w", "--expt-relaxed-constexpr"]
        command += [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in archs]
        folders = (cuda.cublas_headers, scratch, paddle, cutlass)
        command += [*cuda.includes, *(f"-I{folder}" for folder in folders)]
        command += ["-shared", "-Xcompiler=-fPIC", str(source), "-o", f"{scratch}/library"]
        command += [f"-L{cuda.cublas.parent}", f"-l:libcublas.so.{cuda.major}"]
        run([*command, f"-Xlinker=-rpath={cuda.cublas.parent}"], "compiling Paddle's kernels")
        Path(scratch, "library").replace(library)
    print(library)


if __name__ == "__main__":
    main()
