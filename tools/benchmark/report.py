"""The results file, and the tables that are made from it."""

from __future__ import annotations

import csv
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmark import markdown

FIELDS = ["suite", "shape", "kernel", "workspace_bytes", "contender", "microseconds", "setup"]
FIELDS += ["peak_bytes"]

# What each suite's floor is. docs/performance.md explains the word.
FLOORS = {
    "layer_norm_grad": "an add",
    "layer_norm": "a negation",
    "fused_norms": "an elementwise pass",
    "linear_v2_grad": "two bare GEMMs",
    "linear_v2": "cuBLASLt",
    "rank_attention": "one SGEMM",
    "weight_only": "dense bf16",
    "wintx": "dense bf16",
    "moe": "dense bf16",
    "grouped_experts": "four grouped GEMMs",
    "winx_unzip": "a fill",
    "winx_zip": "a negation",
    "decoding": "dense bf16",
    "linear_cross_entropy": "the bare GEMMs",
    "lora": "the dense GEMMs",
    "block": "the bare GEMMs",
}


def floor_of(suite: str) -> str:
    return next(floor for prefix, floor in FLOORS.items() if suite.startswith(prefix))


@dataclass
class Result:
    suite: str
    shape: str
    kernel: str
    workspace_bytes: int
    times: dict[str, float]
    setup: str
    peak_bytes: dict[str, int] = field(default_factory=dict)

    def speed_up(self, over: str = "floor") -> float:
        return self.times[over] / self.times["ours"]


def save(results: Sequence[Result], path: Path) -> None:
    partial = path.with_suffix(".partial")
    with partial.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(FIELDS)
        for r in results:
            for name, time in r.times.items():
                row = [r.suite, r.shape, r.kernel, r.workspace_bytes, name, f"{time:.2f}", r.setup]
                writer.writerow([*row, r.peak_bytes.get(name, "")])
    partial.replace(path)


def load(path: Path) -> list[Result]:
    results: dict[tuple[str, str], Result] = {}
    with path.open(newline="") as file:
        for suite, shape, kernel, workspace, name, time, setup, *peak in list(csv.reader(file))[1:]:
            blank = Result(suite, shape, kernel, int(workspace), {}, setup)
            result = results.setdefault((suite, shape), blank)
            result.times[name] = float(time)
            if any(peak):
                result.peak_bytes[name] = int(peak[0])
    return list(results.values())


def select(results: Sequence[Result], suite: str, pattern: str = "") -> list[Result]:
    return [r for r in results if r.suite == suite and re.search(pattern, r.shape)]


def rivals(results: Sequence[Result]) -> list[str]:
    names = dict.fromkeys(name for result in results for name in result.times)
    return [name for name in names if not name.startswith("ours")]


def _table(results: Sequence[Result]) -> str:
    """Our time, and our speed-up over each of the others."""
    names, floor = rivals(results), floor_of(results[0].suite)
    peaks = list(dict.fromkeys(name for r in results for name in r.peak_bytes))
    header = ["Shape", "Ours, us", *(f"vs {floor if name == 'floor' else name}" for name in names)]
    rows = [header + [f"Peak MiB, {name}" for name in peaks]]
    for r in results:
        speed_ups = [f"{r.speed_up(name):.2f}" if name in r.times else "" for name in names]
        sizes = [f"{r.peak_bytes[name] / 2**20:.0f}" for name in peaks]
        rows.append([r.shape, f"{r.times['ours']:.1f}", *speed_ups, *sizes])
    return markdown.table(rows)


def _runs(results: Sequence[Result]) -> list[str]:
    return sorted({r.setup for r in results})


def _setups(results: Sequence[Result]) -> str:
    return "\n".join(f"{i}. {setup}." for i, setup in enumerate(_runs(results), 1))


def _summary(results: Sequence[Result]) -> str:
    """Every suite in one line, with the shape on which we do worst."""
    rows = [["Suite", "Floor", "Worst shape", "Worst", "Median", "Best", "Shapes", "Setup"]]
    runs = _runs(results)
    for suite in dict.fromkeys(r.suite for r in results if r.suite not in ("scaling", "winx_zip")):
        ranked = sorted(select(results, suite), key=Result.speed_up)
        values = [r.speed_up() for r in ranked]
        spread = (f"{v:.2f}" for v in (values[0], statistics.median(values), values[-1]))
        counts = str(len(ranked)), str(runs.index(ranked[0].setup) + 1)
        rows.append([f"`{suite}`", floor_of(suite), ranked[0].shape, *spread, *counts])
    return markdown.table(rows, text_columns=3)


def _chains(results: Sequence[Result]) -> str:
    """Decoding, as our time over that of the weights' bytes, with a row for each model."""
    models: dict[str, dict[str, Result]] = {}
    for r in select(results, "decoding"):
        model, _, column = r.shape.partition(", ")
        models.setdefault(model, {})[column] = r
    columns = [f"{algo}, M = {m}" for algo in ("int4", "int8") for m in (1, 8, 16)]
    rows = [["Model", *columns, "int2 over int4, M = 1", "M = 8", "M = 16"]]
    for model, found in models.items():
        over = [1 / found[column].speed_up("its bytes") for column in columns]
        over += [
            found[f"int2, M = {m}"].times["ours"] / found[f"int4, M = {m}"].times["ours"]
            for m in (1, 8, 16)
        ]
        rows.append([model, *(f"{ratio:.2f}" for ratio in over)])
    return markdown.table(rows)


def fill_page(results: Sequence[Result], page: Path) -> None:
    """A block is named `setup`, `summary`, `chains`, or a suite and a pattern for its shapes."""

    def body_of(block: str) -> str:
        name, _, pattern = block.partition(" ")
        whole = {"setup": _setups, "summary": _summary, "chains": _chains}
        return whole[name](results) if name in whole else _table(select(results, name, pattern))

    markdown.fill_blocks(page, body_of)
