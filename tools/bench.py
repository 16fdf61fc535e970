"""Time the ops on a GPU, beside their floors and peers, and write docs/performance.md.

Needs a GPU build of Paddle, and PyTorch for the inputs, the float64 checks and the peers.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from benchmark import report

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help="run these alone, and only print the results")
    parser.add_argument("--results", type=Path, default=ROOT / "docs/benchmark.csv")
    parser.add_argument("--report", action="store_true", help="rewrite the docs from the results")
    arguments = parser.parse_args()
    if not arguments.report:
        from benchmark.suites import SUITES, measure_suites

        if unknown := set(arguments.suites) - set(SUITES):
            parser.error(f"there is no suite {unknown.pop()!r}; choose from {', '.join(SUITES)}")
        results = measure_suites(arguments.suites or list(SUITES))
        if arguments.suites:
            return
        report.save(results, arguments.results)
    from benchmark import charts

    results = report.load(arguments.results)
    report.fill_page(results, ROOT / "docs/performance.md")
    charts.draw_gradients(results, ROOT / "docs/performance.png")
    charts.draw_sweeps(results, ROOT / "docs/sweeps.png")


if __name__ == "__main__":
    main()
