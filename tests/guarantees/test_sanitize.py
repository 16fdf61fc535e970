"""How tools/sanitize.py reads compute-sanitizer's log."""

import importlib

import pytest
from support import ROOT

CUBLAS, OURS = "void cublasLt::splitKreduce_kernel<32>(float *)", "void layer_norm::Forward(Args)"


@pytest.fixture
def sanitize(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    return importlib.import_module("sanitize")


def log(kernels, unprinted=0, overflows=0):
    lines = ["COMPUTE-SANITIZER"]
    for index, kernel in enumerate(kernels):
        lines += ["Uninitialized __global__ memory read of size 4 bytes"]
        lines += [f"    at {kernel}+0x{index:x}", f"    by thread ({index},0,0)", ""]
    warning = "Warning: Error buffer overflow has been detected. Some records have been dropped"
    lines += [warning, ""] * overflows
    lines += [f"ERROR SUMMARY: {len(kernels) + unprinted + overflows} errors"]
    return "".join(f"========= {line}\n" for line in lines)


def test_a_log_is_clean_only_if_cublas_explains_every_report(sanitize):
    assert sanitize.is_clean(log([])) and sanitize.is_clean(log([CUBLAS] * 3))
    assert not sanitize.is_clean(log([CUBLAS, OURS]))
    assert not sanitize.is_clean(log([CUBLAS], unprinted=1))
    assert not sanitize.is_clean("")


def test_a_full_buffer_is_explained_only_with_the_reports_that_filled_it(sanitize):
    assert sanitize.is_clean(log([CUBLAS] * 512, overflows=2))
    assert not sanitize.is_clean(log([CUBLAS] * 256 + [OURS] * 256, overflows=2))
    assert not sanitize.is_clean(log([], overflows=1))


def test_the_digest_counts_the_other_reports_by_kernel(sanitize):
    digest = sanitize.digest(log([CUBLAS] * 50 + [OURS] * 30), shown=2)
    assert CUBLAS not in digest and digest.count("by thread") == 2
    assert digest.endswith(f"30 reports at {OURS}\n========= ERROR SUMMARY: 80 errors")
