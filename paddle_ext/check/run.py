"""Runs the cases, and prints one line for each op."""

from __future__ import annotations

import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import paddle
from tqdm import tqdm

from paddle_ext import ops
from paddle_ext._runtime.loading import native
from paddle_ext.builder import Target
from paddle_ext.check.arrays import error_in_tolerances, to_array
from paddle_ext.check.cases import Case, Cases
from paddle_ext.check.weights import checkpoint_weights, random_weights
from paddle_ext.errors import SetupError


@dataclass
class Tally:
    calls: int = 0
    error: float = 0
    tolerances: float = 0
    worst: str = ""
    seconds: float = 0
    baseline_seconds: float = 0
    baseline: str = ""

    def add(self, case: Case, name: str, device: str) -> None:
        start = time.perf_counter()
        exact = case.exact()
        exact_seconds = time.perf_counter() - start
        for tensor, expected in zip(case.ours(), exact, strict=True):
            result, expected = to_array(tensor), expected.astype(np.float64)
            tolerances = error_in_tolerances(result, expected, case.slack)
            if tolerances > self.tolerances:
                self.tolerances, self.worst = tolerances, name
            difference = np.abs(result.astype(np.float64) - expected).max()
            self.error = max(self.error, difference / (np.abs(expected).max() or 1))
        self.calls += 1
        self.seconds += _best_time(case.ours, device)
        self.baseline_seconds += _best_time(case.builtin, device) if case.builtin else exact_seconds
        self.baseline = "Paddle" if case.builtin else "NumPy float64"

    @property
    def passed(self) -> bool:
        return self.tolerances <= 1


def _best_time(call: Callable[[], object], device: str) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        call()
        if device == "gpu":
            paddle.device.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def _choose_device(asked: str | None) -> str:
    has_gpu = bool(Target.here().archs) and paddle.device.cuda.device_count() > 0
    if asked == "gpu" and not has_gpu:
        raise SetupError(
            "--device is gpu; that needs a GPU build of Paddle and an sm_80 or newer GPU"
        )
    return asked or ("gpu" if has_gpu else "cpu")


def _print(tallies: dict[str, Tally]) -> None:
    print(f"{'op':24} {'calls':>5} {'error':>8} {'':4} {'ours, ms':>9} {'baseline, ms':>13}")
    for op in ops.__all__:
        if tally := tallies.get(op):
            print(
                f"{op:24} {tally.calls:5} {tally.error:8.1e} {'ok' if tally.passed else 'FAIL':4} "
                f"{tally.seconds * 1e3:9.3f} {tally.baseline_seconds * 1e3:13.3f}  {tally.baseline}"
            )
        else:
            print(f"{op:24} skipped: the file has no tensor that fits it")
    print("error: the largest difference from float64, over the largest value")
    for op, tally in tallies.items():
        if not tally.passed:
            print(f"MISMATCH: {op} on {tally.worst} is {tally.tolerances:.3g} times its tolerance")


def run_checks(path: Path | None, device: str | None) -> bool:
    """Returns whether every result was right."""
    device = _choose_device(device)
    paddle.set_device(device)
    rng = np.random.default_rng(0)
    cases = Cases(device, rng)
    tallies: dict[str, Tally] = defaultdict(Tally)
    native()  # A first build shows its own progress.
    weights = checkpoint_weights(path) if path else random_weights(rng)
    for weight in tqdm(
        weights, "checking", unit=" tensors", leave=False, disable=not sys.stderr.isatty()
    ):
        for case in cases.of(weight):
            tallies[case.op].add(case, weight.name, device)
    if not tallies:
        raise ValueError(f"--weights is {path}; it must hold a float matrix or a norm's weight")

    where = paddle.device.cuda.get_device_name() if device == "gpu" else "the CPU"
    print(f"Paddle {paddle.__version__} on {where}, with {path or 'random weights'}")
    _print(tallies)
    return all(tally.passed for tally in tallies.values())
