"""The results file, and the tables and chart that are made from it."""

from __future__ import annotations

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

FIELDS = ["suite", "shape", "kernel", "workspace_bytes", "contender", "microseconds", "setup"]
FIELDS += ["peak_bytes"]

# The chart's panels: a suite, its floor, and a pattern for the shapes that are drawn.
PANELS = [
    ("layer_norm_grad", "an elementwise add", r"\d{4} x \d+$"),
    ("linear_v2_grad", "the two bare GEMMs", r"\d$"),
    ("weight_only_linear_grad", "the dense bf16 GEMM", r"8192 x 8192, int4, M"),
    ("rank_attention_grad", "one SGEMM", r"^(4096|32768|8192) .*\d$"),
]


@dataclass
class Result:
    suite: str
    shape: str
    kernel: str
    workspace_bytes: int
    times: dict[str, float]
    setup: str
    peak_bytes: dict[str, int] = field(default_factory=dict)

    def ratio(self, contender: str = "ours") -> float:
        return self.times[contender] / self.times["floor"]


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


def _contenders(results: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(name for result in results for name in result.times))


def _table(results: Sequence[Result]) -> str:
    names = _contenders(results)
    peaks = [name for name in names if any(name in r.peak_bytes for r in results)]
    memory = [f"{name}, peak MiB" for name in peaks] or ["workspace, MiB"]
    rows = [
        ["Shape", "ours / floor", *names, *memory],
        ["---", *["--:"] * (1 + len(names) + len(memory))],
    ]
    for r in results:
        times = [f"{r.times[name]:.1f}" if name in r.times else "" for name in names]
        sizes = [r.peak_bytes[name] for name in peaks] or [r.workspace_bytes]
        rows.append([r.shape, f"**{r.ratio():.2f}**", *times, *(f"{s / 2**20:.1f}" for s in sizes)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _draw(results: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    colours = {
        "ours": "#d1492e",
        "PyTorch": "#3f6c9e",
        "torch.compile": "#8fb3d9",
        "Liger": "#9a9a9a",
    }
    colours |= {"upstream's steps": "#3f6c9e", "Paddle": "#4c9a6a"}
    figure = Figure(figsize=(12, 7), layout="constrained")
    figure.suptitle(
        f"Time over the floor; lower is better, and bars stop at 6. {results[0].setup}", fontsize=11
    )
    for axes, (suite, floor, pattern) in zip(figure.subplots(2, 2).flat, PANELS, strict=True):
        shown = [r for r in results if r.suite == suite and re.search(pattern, r.shape)]
        names = [name for name in _contenders(shown) if name in colours]
        for index, name in enumerate(names):
            places = [i + (index + 0.5) * 0.8 / len(names) - 0.4 for i in range(len(shown))]
            ratios = [r.ratio(name) if name in r.times else float("nan") for r in shown]
            bars = axes.bar(
                places,
                [min(r, 6) for r in ratios],
                0.8 / len(names),
                label=name,
                color=colours[name],
            )
            axes.bar_label(
                bars,
                [f"{r:.2f}" if name == "ours" or len(names) < 3 else f"{r:.1f}" for r in ratios],
                fontsize=6.5,
            )
        axes.axhline(1, color="black", linewidth=0.7, zorder=0)
        labels = [r.shape.split(", ")[-1].replace(" x ", "\nx ") for r in shown]
        axes.set_xticks(range(len(shown)), labels, fontsize=8)
        axes.set_title(f"{suite}, over {floor}", fontsize=10)
        axes.margins(y=0.2)
        axes.legend(fontsize=8, ncols=len(names), frameon=False, loc="upper left")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def write_docs(results: Sequence[Result], docs: Path) -> None:
    """Fills each `<!-- name -->` ... `<!-- end -->` of performance.md, and draws the chart."""
    page = docs / "performance.md"

    def fill(match: re.Match[str]) -> str:
        name = match[1]
        body = (
            results[0].setup + "."
            if name == "setup"
            else _table([r for r in results if r.suite == name])
        )
        return f"<!-- {name} -->\n{body}\n<!-- end -->"

    page.write_text(
        re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", fill, page.read_text(), flags=re.DOTALL)
    )
    _draw(results, docs / "performance.png")
