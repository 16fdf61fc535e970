"""The tables and the chart of docs/step.md, from the results in docs/step.json."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from benchmark import markdown

from step.plan import RUNS, Run

Results = dict[str, Any]
COLOURS = {"ours": "#d1492e", "ours, fp8 gradient": "#e8a08f", "Unsloth": "#3f6c9e"}
COLOURS |= {"Liger": "#8fb3d9", "PEFT": "#9a9a9a"}
SHOWN = sorted(RUNS, key=lambda run: (run.batch * run.length, run.recomputes))


def label_of(run: Run) -> str:
    return f"{run.batch} x {run.length}" + (", recompute" if run.recomputes else "")


def _table(results: Results, column: int) -> str:
    """Of the times for column 0, and of the peaks for column 1."""
    measured = {name for model in results["models"].values() for name in model["runs"]}
    names = [name for name in ["floor"] * (1 - column) + list(COLOURS) if name in measured]
    rows = [["Model", "Tokens", *names]]
    for model_name, model in results["models"].items():
        for label in map(label_of, SHOWN):
            found = (model["runs"].get(name, {}).get(label) for name in names)
            cells = [
                "" if not pair else f"{pair[1] / 2**30:.2f}" if column else f"{pair[0]:.0f}"
                for pair in found
            ]
            rows.append([model_name, label, *cells])
    return markdown.table(rows, text_columns=2)


def _curves(results: Results) -> str:
    fused, separate = results["curves"]
    steps = [0, *range(9, len(fused), 10)]
    rows = [["Step", *(str(step + 1) for step in steps)]]
    for name, curve in [("Fused", fused), ("Separate layers", separate)]:
        rows.append([name, *(f"{curve[step]:.3f}" for step in steps)])
    gap = max(abs(a - b) for a, b in zip(fused, separate, strict=True))
    table = markdown.table(rows)
    return f"{table}\n\nAt no step do the two differ by more than {gap:.3f}."


def _experts(results: Results) -> str:
    rows = [["Contender", "Layers", "Trained values", "ms", "Peak GiB"]]
    for name, layers, values, ms, peak in results["experts"]:
        rows.append([name, str(layers), f"{values / 1e6:.1f}M", f"{ms:.0f}", f"{peak / 2**30:.2f}"])
    return markdown.table(rows)


def fill_page(results: Results, page: Path) -> None:
    hosts = (f"- {name}: {model['host']:.0f} ms" for name, model in results["models"].items())
    bodies = {
        "setup": f"{results['setup']}.",
        "time": _table(results, 0),
        "memory": _table(results, 1),
        "host": "\n".join(hosts),
        "experts": _experts(results),
        "curves": _curves(results),
    }
    markdown.fill_blocks(page, bodies.__getitem__)


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure, labels = Figure(figsize=(12, 6.5), layout="constrained"), list(map(label_of, SHOWN))
    figure.suptitle(f"A LoRA step on 4-bit weights. {results['setup'].split(',')[0]}", fontsize=11)
    grid = figure.subplots(2, len(results["models"]), squeeze=False)
    for (speeds, peaks), (title, model) in zip(grid.T, results["models"].items(), strict=True):
        names = [name for name in COLOURS if name in model["runs"]]
        for index, name in enumerate(names):
            pairs = [model["runs"][name][label] or (float("nan"),) * 2 for label in labels]
            places = [i + (index + 0.5) * 0.84 / len(names) - 0.42 for i in range(len(labels))]
            rates = [run.batch * run.length / ms for run, (ms, _) in zip(SHOWN, pairs, strict=True)]
            for axes, values in [(speeds, rates), (peaks, [peak / 2**30 for _, peak in pairs])]:
                bars = axes.bar(places, values, 0.84 / len(names), label=name, color=COLOURS[name])
                axes.bar_label(bars, fmt="%.1f", fontsize=7)
        speeds.set_title(f"{title}: thousands of tokens a second (higher is better)", fontsize=10)
        peaks.set_title(f"{title}: peak memory in GiB (lower is better)", fontsize=10)
        for axes in (speeds, peaks):
            axes.set_xticks(range(len(labels)), labels, fontsize=8)
            axes.spines[["top", "right"]].set_visible(False)
    grid[1, 0].legend(fontsize=8, frameon=False, loc="upper left")
    figure.savefig(path, dpi=110)
