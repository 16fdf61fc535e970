"""Measures a language model's perplexity in each format, as in docs/accuracy.md.

python tools/accuracy.py test.txt valid.txt float int4:64 int4:64:calibrated
"""

from __future__ import annotations

import argparse
import math
import statistics
import time
from pathlib import Path

import paddle
from paddle import Tensor
from paddle.nn import Layer

import paddle_ext
from paddle_ext import paddleformers

WINDOW, TEST_WINDOWS, CALIBRATION_WINDOWS = 256, 16, 48


@paddle.no_grad()
def perplexity(model: Layer, windows: list[Tensor]) -> float:
    logits = (model(ids, return_dict=True).logits[0, :-1].astype("float32") for ids in windows)
    losses = map(paddle.nn.functional.cross_entropy, logits, (ids[0, 1:] for ids in windows))
    return math.exp(statistics.fmean(map(float, losses)))


def measure(name: str, choice: str, test: list[Tensor], samples: list[Tensor]) -> str:
    algo, *options = choice.split(":")
    sizes = [int(option) for option in options if option.isdigit()]
    if unknown := set(options) - {"zeros", "calibrated", *map(str, sizes)}:
        raise SystemExit(f"{choice} has {min(unknown)!r}; it must be a size, zeros or calibrated")
    model, line = paddleformers.from_pretrained(name, progress=False, use_cache=False), ""
    model.eval()
    if algo != "float":
        wall, cpu = time.perf_counter(), time.process_time()
        report = paddle_ext.quantize(
            model,
            f"weight_only_{algo}",
            *sizes,
            zero_point="zeros" in options,
            calibration=samples if "calibrated" in options else None,
        )
        line = f", quantized in {time.perf_counter() - wall:.0f} s"
        line += f" ({time.process_time() - cpu:.0f} s of CPU time)"
        if report.errors:
            means = map(statistics.fmean, zip(*report.errors.values(), strict=True))
            line += ", mean output error {:.2%} ({:.2%} without calibration)".format(*means)
        line += "".join(f"\n  {layer}: {note}" for layer, note in report.notes.items())
    return f"{choice}: perplexity {perplexity(model, test):.2f}{line}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", type=Path, help="the text to measure on")
    parser.add_argument("calibration", type=Path, help="the text to calibrate on")
    parser.add_argument(
        "choices",
        nargs="+",
        help="float, or int8, int4, int2 or int2.5 [:SIZE][:zeros][:calibrated]",
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    test, samples = (
        paddleformers.token_windows(path, options.model, count, WINDOW)
        for path, count in [
            (options.test, TEST_WINDOWS),
            (options.calibration, CALIBRATION_WINDOWS),
        ]
    )
    for choice in options.choices:
        print(measure(options.model, choice, test, samples), flush=True)


if __name__ == "__main__":
    main()
