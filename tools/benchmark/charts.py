"""The two charts of docs/performance.md. In both, higher is better."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmark.report import Result, floor_of, rivals, select

OURS = "#d1492e"
COLOURS = {"PyTorch": "#3f6c9e", "torch.compile": "#8fb3d9", "Liger": "#9a9a9a"}
COLOURS |= {"upstream's steps": "#3f6c9e", "Paddle": "#4c9a6a", "cuDNN": "#d9b44a"}

# A suite, and a pattern for the shapes that are drawn.
GRADIENTS = [
    ("layer_norm_grad", r"\d{4} x \d+$"),
    ("linear_v2_grad", r"\d$"),
    ("weight_only_linear_grad", r"8192 x 8192, int4, M"),
    ("rank_attention_grad", r"^(4096|32768|8192) .*\d$"),
]

# A title, the x axis, and for each line its label, its suite and a pattern that captures x.
SWEEPS = [
    (
        "Layer norm",
        "width",
        [
            ("backward, over an add", "layer_norm_grad_sweep", r"\d{4} x (\d+)$"),
            ("forward, over a negation", "layer_norm_sweep", r"\d{4} x (\d+)$"),
        ],
    ),
    (
        "Quantized linear forward, over dense bf16",
        "rows",
        [
            *(
                (f, "weight_only_linear", rf"11008 x 4096, {f}, M = (\d+)")
                for f in ("int4", "int8")
            ),
            *((f, "wintx_linear", rf"8192 x 7168, {f}, M = (\d+)") for f in ("int2", "int2.5")),
        ],
    ),
    (
        "Experts of ERNIE-4.5, over dense bf16",
        "tokens",
        [
            *((f, "moe_expert_ffn", rf"{f}, (\d+)") for f in ("int4", "int8")),
            ("int2", "moe_expert_ffn_wint2", r"(\d+) tokens"),
        ],
    ),
]


def _finish(axes: Any, title: str, **legend: Any) -> None:
    axes.axhline(1, color="black", linewidth=0.7, zorder=0)
    axes.set_title(title, fontsize=10)
    axes.set_ylim(bottom=0)
    axes.legend(fontsize=8, frameon=False, **legend)
    axes.spines[["top", "right"]].set_visible(False)


def draw_gradients(results: Sequence[Result], path: Path) -> None:
    figure = Figure(figsize=(12, 7), layout="constrained")
    figure.suptitle(
        f"Backward speed, where 1 is the floor. Higher is better. {results[0].setup.split(',')[0]}",
        fontsize=11,
    )
    for axes, (suite, pattern) in zip(figure.subplots(2, 2).flat, GRADIENTS, strict=True):
        shown = select(results, suite, pattern)
        names = ["ours", *(name for name in rivals(shown) if name in COLOURS)]
        for index, name in enumerate(names):
            places = [i + (index + 0.5) * 0.8 / len(names) - 0.4 for i in range(len(shown))]
            speeds = [r.times["floor"] / r.times.get(name, float("nan")) for r in shown]
            bars = axes.bar(
                places, speeds, 0.8 / len(names), label=name, color=COLOURS.get(name, OURS)
            )
            if name == "ours":
                axes.bar_label(bars, [f"{speed:.2f}" for speed in speeds], fontsize=7)
        labels = [r.shape.split(", ")[-1].replace(" x ", "\nx ") for r in shown]
        axes.set_xticks(range(len(shown)), labels, fontsize=8)
        axes.set_ylim(top=1.2 * max(1, *(r.speed_up() for r in shown)))
        title = f"{suite}; the floor is {floor_of(suite)}"
        _finish(axes, title, ncols=len(names), columnspacing=1, loc="upper right")
    figure.savefig(path, dpi=110)


def draw_sweeps(results: Sequence[Result], path: Path) -> None:
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    for axes, (title, unit, lines) in zip(figure.subplots(1, 3), SWEEPS, strict=True):
        for label, suite, pattern in lines:
            points = [
                (int(re.findall(pattern, r.shape)[0]), r.speed_up())
                for r in select(results, suite, pattern)
            ]
            axes.semilogx(*zip(*sorted(points), strict=True), ".-", label=label)
        axes.set(xlabel=unit, ylabel="our speed-up")
        _finish(axes, title)
    figure.savefig(path, dpi=110)
