"""Compile the GPU bindings against the installed Paddle's headers, even those of a CPU build.

PyPI has no GPU build of Paddle 3, so this is how CI checks the bindings for it.
"""

from __future__ import annotations

import dataclasses
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from paddle_ext.builder import Target
from paddle_ext.builder.compile import run
from paddle_ext.builder.recipe import Recipe, Unit


def main() -> None:
    target = dataclasses.replace(Target.here(), archs=(80, 90))
    units = [unit for unit in Recipe(target).units() if "-DPADDLE_EXT_CUDA" in unit.flags]

    def check(unit: Unit) -> None:
        run(unit.command("-fsyntax-only"), f"compiling {unit.source}")

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(check, units))
    print(f"{len(units)} binding sources compile for CUDA against Paddle {target.paddle}")


if __name__ == "__main__":
    main()
