"""Run tests under sanitizers. Arguments after the device go to pytest.

    python tools/sanitize.py gpu    compute-sanitizer's four tools at once, on every kernel variant
    python tools/sanitize.py cpu    a library built with ASan and UBSan, on the op tests

Run it with a Python that has Paddle, pytest and Hypothesis.
"""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
GPU_TESTS = ["tests/guarantees/test_variants.py", "-k", "Gpu or Sm80", "-vv"]
CPU_TESTS = [
    f"tests/{folder}/test_{name}.py"
    for folder, names in {
        "guarantees": ["variants", "hard_inputs", "random_inputs", "bad_inputs"],
        "enable": ["builtin_kernels"],
        "ops": [
            *("quant", "moe", "winx_unzip", "winx_zip", "zero_point"),
            *("linear_cross_entropy", "gptq_levels"),
        ],
        "models": ["fused_layers", "grouped_experts"],
    }.items()
    for name in names
]
PRINT_LIMIT = 500_000
# Each tensor gets an allocation of its own. In Paddle's pool an overrun would land in a neighbour.
UNPOOLED = {"FLAGS_use_system_allocator": "1"}
# cuBLAS's kernels are watched too. Left out, they crash under racecheck, and initcheck takes their
# results for unwritten memory.
GPU_TOOLS = {
    "memcheck": ["--padding", "256"],
    "racecheck": [],
    "initcheck": [
        *("--check-api-memory-access", "no", "--show-backtrace", "no"),
        *("--force-synchronization-limit", "1"),
    ],
    "synccheck": ["--num-cuda-barriers", "4096"],
}
# racecheck finds races inside cuBLAS's `nvjet` kernels. Those also write with TMA, which initcheck
# does not see. The tests mark their results as written, but cannot do so for their workspace.
FROM_CUBLAS = (
    r"Race reported between \w+ access at nvjet_"
    r"|Uninitialized __global__ memory read.*\n.* at .*splitKreduce_kernel"
)
# initcheck keeps 256 reports at a time, and counts this warning as one more. Each launch is waited
# for, so the reports that it drops are from the kernel whose others it printed.
OVERFLOW = "Warning: Error buffer overflow has been detected"


def _find_compute_sanitizer() -> str:
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    path = shutil.which("compute-sanitizer") or shutil.which(f"{home}/bin/compute-sanitizer")
    if path is None:
        sys.exit("compute-sanitizer was not found: put it on the PATH, or set CUDA_HOME")
    return path


def is_clean(output: str) -> bool:
    """Whether the tool's reports are all of the two kinds that cuBLAS causes on Hopper."""
    summary = re.search(r"SUMMARY: (\d+) ", output)
    explained = len(re.findall(FROM_CUBLAS, output))
    explained += output.count(OVERFLOW) if explained else 0
    return bool(summary and int(summary[1]) == explained < PRINT_LIMIT)


def digest(output: str, shown: int = 20) -> str:
    """The first reports that cuBLAS does not explain, a count for each kernel, and the summary."""
    reports = re.split(r"^=+ *\n", output, flags=re.MULTILINE)
    others = [report for report in reports if not re.search(f"{FROM_CUBLAS}|{OVERFLOW}", report)]
    places = (re.search(r" at (.*?)(?:\+0x\w+.*)?$", report, re.MULTILINE) for report in others)
    counts = Counter(place[1] for place in places if place)
    lines = [f"{count} reports at {kernel}" for kernel, count in counts.most_common()]
    return "\n".join([*others[:shown], *lines, *re.findall(r".*SUMMARY.*", output)])


def on_gpu(tests: list[str], tools: list[str]) -> bool:
    import paddle_ext
    from paddle_ext.library import local_gpu

    sanitizer = _find_compute_sanitizer()
    paddle_ext.load()  # Or the compilers would run under the sanitizer.
    if local_gpu() is None:
        sys.exit("no GPU is visible to Paddle")

    def run(tool: str) -> bool:
        command = [sanitizer, "--tool", tool, *GPU_TOOLS[tool]]
        command += ["--report-api-errors", "no", "--print-limit", str(PRINT_LIMIT)]
        log = Path(logs, tool)  # Apart from pytest's output, which would break its lines.
        command += ["--log-file", str(log)]
        command += [*PYTEST, "--no-poison", *(tests or GPU_TESTS)]  # Poison would blind initcheck.
        result = subprocess.run(
            command,
            cwd=ROOT,
            env=os.environ | UNPOOLED | {"PYTHONUNBUFFERED": "1"},
            capture_output=True,
            text=True,
        )
        reports = log.read_text() if log.exists() else ""
        clean = result.returncode == 0 and is_clean(reports)
        if clean:
            report = [text.splitlines()[-1] for text in (result.stdout, reports)]
        else:
            report = [result.stdout, result.stderr, digest(reports)]
        print("\n".join([f"== {tool}: {'clean' if clean else 'FAILED'}", *report]), flush=True)
        return clean

    with tempfile.TemporaryDirectory() as logs, ThreadPoolExecutor(len(tools)) as pool:
        return all(list(pool.map(run, tools)))


def on_cpu(tests: list[str]) -> bool:
    from paddle_ext.builder.cache import cache_root

    build = os.environ | {
        "CXX": "g++ -g1 -fsanitize=address,undefined,float-cast-overflow "
        "-fno-sanitize=vptr -fno-sanitize-recover=all",
        "PADDLE_EXT_CACHE": str(cache_root() / "sanitized"),
        **dict.fromkeys(["CUDA_VISIBLE_DEVICES", "PADDLE_EXT_ARCHS", "FD_BUILDING_ARCS"], ""),
    }
    if subprocess.run(
        [sys.executable, "-m", "paddle_ext", "build"], cwd=ROOT, env=build
    ).returncode:
        return False
    # ASan must load first, and must find the C++ runtime whose exceptions it intercepts.
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    # Python keeps memory at exit, and Paddle 3 then frees with `delete` what it got from `new[]`.
    options = "detect_leaks=0:alloc_dealloc_mismatch=0:new_delete_type_mismatch=0"
    run = {"LD_PRELOAD": ":".join(runtimes), "ASAN_OPTIONS": options, **UNPOOLED}
    command = [*PYTEST, "--capture=sys", *(tests or CPU_TESTS)]  # A report goes to the real stderr.
    return subprocess.run(command, cwd=ROOT, env=build | run).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tool", action="append", choices=GPU_TOOLS, help="default: all four")
    parser.add_argument("device", choices=["cpu", "gpu"])
    parser.add_argument("tests", nargs=argparse.REMAINDER, help="arguments for pytest")
    arguments = parser.parse_args()
    if arguments.device == "cpu":
        sys.exit(not on_cpu(arguments.tests))
    sys.exit(not on_gpu(arguments.tests, arguments.tool or list(GPU_TOOLS)))


if __name__ == "__main__":
    main()
