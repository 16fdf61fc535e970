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


def write_docs(path: Path) -> None:
    from benchmark import charts

    results = report.load(path)
    report.fill_page(results, ROOT / "docs/performance.md")
    charts.draw_gradients(results, ROOT / "docs/performance.png")
    charts.draw_sweeps(results, ROOT / "docs/sweeps.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help="run these alone, and only print the results")
    parser.add_argument("--results", type=Path, default=ROOT / "docs/benchmark.csv")
    parser.add_argument("--save", action="store_true", help="replace the named suites' results")
    parser.add_argument("--report", action="store_true", help="rewrite the docs from the results")
    parser.add_argument("--seed", type=int, default=0, help="of the inputs and the random sizes")
    arguments = parser.parse_args()
    if arguments.report:
        return write_docs(arguments.results)
    from benchmark.suites import SUITES, measure_suites

    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()!r}; choose from {', '.join(SUITES)}")
    names = arguments.suites or list(SUITES)
    results, errors = measure_suites(names, arguments.seed)
    if arguments.save or not arguments.suites:
        if arguments.suites:
            results += [r for r in report.load(arguments.results) if r.suite not in names]
        report.save(sorted(results, key=lambda r: list(SUITES).index(r.suite)), arguments.results)
        write_docs(arguments.results)
    if errors:
        sys.exit("\n".join(errors))


if __name__ == "__main__":
    main()
