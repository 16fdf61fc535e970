"""The options of the test run, and its count of random cases."""

import os
from collections import Counter
from pathlib import Path

import pytest

CASES, KERNELS = Counter(), Counter()

# Paddle's MKL uses AVX2 on AMD's CPUs only if told to, and is then four times as fast.
if {"AuthenticAMD", "avx2"} <= set(Path("/proc/cpuinfo").read_text().split()):
    os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "5")


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, default=30, help="examples for each Hypothesis test")
    parser.addoption("--seed", type=int, default=0, help="another value draws other examples")
    parser.addoption("--no-poison", action="store_true", help="fill only what cuBLAS writes")


def pytest_configure(config):
    """Shares the cores among xdist's workers.

    Our kernels keep two threads, so that their splits of the work stay tested. A thread with
    nothing to do sleeps, and so takes no core from another worker.
    """
    if workers := getattr(config.option, "numprocesses", None):
        cores = max(len(os.sched_getaffinity(0)) // workers, 1)
        for name, value in [
            ("PADDLE_EXT_NUM_THREADS", max(cores, 2)),
            ("OPENBLAS_NUM_THREADS", cores),
            ("OMP_WAIT_POLICY", "passive"),
        ]:
            os.environ.setdefault(name, str(value))


@pytest.fixture(autouse=True)
def _options(request):
    """Hands the options to an OpTest. Its tallies go by way of the report, as xdist needs."""
    test, options = request.instance, request.config.option
    if test is not None:
        test.example_count, test.example_seed = options.cases, options.seed
        test.poison = not options.no_poison
    yield
    for name in ("cases_run", "kernels_run"):
        request.node.user_properties.append((name, dict(getattr(test, name, {}))))


def pytest_runtest_logreport(report):
    if report.when == "teardown":
        CASES.update(dict(report.user_properties).get("cases_run"))
        KERNELS.update(dict(report.user_properties).get("kernels_run"))


def pytest_terminal_summary(terminalreporter):
    for title, counts in [("random cases", CASES), ("their GPU launches", KERNELS)]:
        if counts:
            parts = "; ".join(f"{name}: {count}" for name, count in counts.most_common())
            terminalreporter.write_line(f"{title}: {counts.total()} ({parts})")
