"""Compile the code that a library for sm_80 and sm_90 on Paddle 2.6 leaves out.

That is the device code that differs on further architectures, and the binding's CUDA code against
the installed Paddle's headers. A CPU build of Paddle will do: PyPI has no GPU build of Paddle 3.
"""

from __future__ import annotations

import dataclasses
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from paddle_ext.builder import Target
from paddle_ext.builder.compile import job_count, run
from paddle_ext.builder.recipe import Recipe, Unit, includes, with_includes

FURTHER_ARCHS = (86, 89, 100, 120)


def thresholds(source: Path) -> set[int]:
    """The architectures at which the source's device code changes, apart from sm_90a's own."""
    text = "".join(with_includes(source).values())
    comparisons = re.findall(r"__CUDA_ARCH__ *([<>=!]+) *(\d+)0", text)
    if any(operator != ">=" for operator, _ in comparisons):
        raise ValueError(f"{source} must compare __CUDA_ARCH__ only by >=")
    return {int(arch) for _, arch in comparisons} | (
        {89} if includes(source, "cuda_fp8") else set()
    )


def variants(source: Path) -> list[list[int]]:
    """The further architectures whose code is not sm_80's. Those in one list have the same code."""
    groups, changes = defaultdict(list), thresholds(source)
    for arch in FURTHER_ARCHS:
        if passed := [each for each in changes if 80 < each <= arch]:
            groups[max(passed)].append(arch)
    return list(groups.values())


def commands(unit: Unit) -> Iterator[list[str]]:
    if "-DPADDLE_WITH_CUDA" in unit.flags:
        yield unit.command("-fsyntax-only")
    for archs in variants(unit.source) if unit.source.suffix == ".cu" else []:
        # The PTX is made once and assembled for each, and no host code is compiled. Nothing runs
        # the result, so it is not optimized, which more than halves the time.
        codes = ",".join(f"sm_{arch}" for arch in archs)
        flags = [flag for flag in unit.flags if flag != "-c" and not flag.startswith("-gencode")]
        flags += [
            "-fatbin",
            "--Ofast-compile=max",
            f"-gencode=arch=compute_{archs[0]},code=[{codes}]",
        ]
        yield dataclasses.replace(unit, flags=tuple(flags)).command()


def main() -> None:
    target = dataclasses.replace(Target.here(), archs=FURTHER_ARCHS)
    jobs = [(each, unit.source) for unit in Recipe(target).units() for each in commands(unit)]

    def check(job: tuple[list[str], Path]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            run([*job[0], "-o", f"{folder}/out"], f"compiling {job[1]}")

    with ThreadPoolExecutor(job_count()) as pool:
        list(pool.map(check, jobs))
    print(f"{len(jobs)} variants compile, for {FURTHER_ARCHS} and Paddle {target.paddle}")


if __name__ == "__main__":
    main()
