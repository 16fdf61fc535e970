"""Runs the cases, and prints one line for each op."""

from __future__ import annotations

import math
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import paddle
from tqdm import tqdm

from paddle_ext import __version__, ops
from paddle_ext._runtime.arrays import Array, to_array, to_tensor
from paddle_ext._runtime.compat import builtins_work_on_gpu, has_gpu
from paddle_ext._runtime.loading import native
from paddle_ext.builder import Target
from paddle_ext.check.arrays import error_in_tolerances
from paddle_ext.check.cases import Case, cases_for
from paddle_ext.check.families.base import Family, OpCall
from paddle_ext.check.weights import checkpoint_weights, random_weights
from paddle_ext.errors import SetupError
from paddle_ext.library import build_info, local_gpu

_TAKE_UNREAD_X = ("weight_only_linear_grad", "wintx_linear_grad")


@dataclass
class Tally:
    """One op's calls. The last two times are of those calls that Paddle's own op ran too."""

    calls: int = 0
    error: float = 0
    tolerances: float = 0
    worst: str = ""
    seconds: float = 0
    bytes: int = 0
    flops: int = 0
    compared_seconds: float = 0
    builtin_seconds: float = 0

    def add_error(self, result: Array, expected: Array, slack: Array, name: str) -> None:
        tolerances = error_in_tolerances(result, expected, slack)
        if tolerances > self.tolerances:
            self.tolerances, self.worst = tolerances, name
        difference = np.abs(result.astype(np.float64) - expected).max()
        self.error = max(self.error, difference / (np.abs(expected).max() or 1))

    def add_times(self, case: Family, call: OpCall, device: str) -> None:
        seconds = _best_time(call.repeat, device)
        read = [*call.args[call.op in _TAKE_UNREAD_X :], *call.kwargs.values()]
        tensors = [t for t in [*read, *call.results] if isinstance(t, paddle.Tensor)]
        self.calls += 1
        self.seconds += seconds
        self.bytes += sum(math.prod(t.shape) * t.element_size() for t in tensors)
        self.flops += case.flops(call.op)
        if builtin_seconds := _builtin_time(case, call, device):
            self.compared_seconds += seconds
            self.builtin_seconds += builtin_seconds

    @property
    def passed(self) -> bool:
        return self.tolerances <= 1

    @property
    def speed_up(self) -> str:
        return (
            f"{self.builtin_seconds / self.compared_seconds:.2f}" if self.compared_seconds else ""
        )

    def __str__(self) -> str:
        rate = f"{self.flops / self.seconds / 1e12:8.3f}" if self.flops else ""
        return (
            f"{self.calls:5} {self.error:8.1e} {'ok' if self.passed else 'FAIL':4} "
            f"{self.seconds * 1e3:9.3f} {self.bytes / self.seconds / 1e9:8.2f} "
            f"{rate:8} {self.speed_up:>9}"
        ).rstrip()


def _best_time(call: Callable[[], object], device: str) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        call()
        if device == "gpu":
            paddle.device.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def _builtin_time(case: Family, call: OpCall, device: str) -> float | None:
    if device == "gpu" and not builtins_work_on_gpu():
        return None
    try:
        builtin = case.builtin(call)
        return _best_time(builtin, device) if builtin else None
    except (AssertionError, ValueError, RuntimeError):  # Paddle's op refuses this GPU or size.
        return None


def _check(case: Case, name: str, device: str, tallies: dict[str, Tally]) -> None:
    family, given = case
    arrays = family.inputs(np.random.default_rng(0))
    arrays |= {key: array.astype(arrays[key].dtype) for key, array in given.items()}
    outputs, calls = family.record({key: to_tensor(a, device) for key, a in arrays.items()})
    expected = family.expected(arrays)
    made_by = {id(tensor): op for op, call in calls.items() for tensor in call.results}
    for tensor, exact, slack in zip(outputs, expected, expected.slack, strict=True):
        tallies[made_by[id(tensor)]].add_error(to_array(tensor), exact, slack, name)
    for op, call in calls.items():
        tallies[op].add_times(family, call, device)


def _choose_device(asked: str | None) -> str:
    usable = bool(Target.here().archs) and has_gpu()
    if asked == "gpu" and not usable:
        raise SetupError(
            "--device is gpu; that needs a GPU build of Paddle and an sm_80 or newer GPU"
        )
    return asked or ("gpu" if usable else "cpu")


def _print(tallies: dict[str, Tally]) -> None:
    print(f"{'op':24} calls    error {'ms':>14} {'GB/s':>8} {'TFLOP/s':>8} {'vs Paddle':>9}")
    for op in ops.__all__:
        print(f"{op:24} {tallies.get(op) or 'skipped: the file has no tensor that fits it'}")
    print("error: the largest difference from float64, over the largest value")
    print("vs Paddle: our speed-up over Paddle's built-in op, where it has one for this device")
    print("Times include the host's part of each call; tools/bench.py times the GPU's alone.")
    for op, tally in tallies.items():
        if not tally.passed:
            print(f"MISMATCH: {op} on {tally.worst} is {tally.tolerances:.3g} times its tolerance")


def _print_for_a_bug_report(tallies: dict[str, Tally], device: str, where: str) -> None:
    """It has no path in it, so that it can be published as it is."""
    built = {key: value for key, value in build_info().items() if value and key != "path"}
    if device == "gpu" and (gpu := local_gpu()):
        where += f" (sm_{gpu.arch}, {gpu.sm_count} SMs, {gpu.shared_bytes >> 10} KiB shared)"
    lines = {
        "Versions": [
            f"paddle_ext {__version__}",
            *(f"{key} {value}" for key, value in built.items()),
        ],
        "Device": [where],
        "Right": [op for op, tally in tallies.items() if tally.passed],
        "Wrong": [op for op, tally in tallies.items() if not tally.passed],
        "Speed-up over Paddle": [f"{op} {t.speed_up}" for op, t in tallies.items() if t.speed_up],
    }
    print("For a bug report, copy these lines:")
    for label, items in lines.items():
        print(f"{label}: {', '.join(items) or 'none'}")


def run_checks(path: Path | None, device: str | None) -> bool:
    """Returns whether every result was right."""
    device = _choose_device(device)
    paddle.set_device(device)
    tallies: dict[str, Tally] = defaultdict(Tally)
    native()  # A first build shows its own progress.
    weights = checkpoint_weights(path) if path else random_weights(np.random.default_rng(0))
    for weight in tqdm(
        weights, "checking", unit=" tensors", leave=False, disable=not sys.stderr.isatty()
    ):
        for case in cases_for(weight, device):
            _check(case, weight.name, device, tallies)
    if not tallies:
        raise ValueError(f"--weights is {path}; it must hold a float matrix or a norm's weight")

    where = paddle.device.cuda.get_device_name() if device == "gpu" else "the CPU"
    print(f"Paddle {paddle.__version__} on {where}, with {path or 'random weights'}")
    _print(tallies)
    _print_for_a_bug_report(tallies, device, where)
    return all(tally.passed for tally in tallies.values())
