"""Run every op, and compare its result and time."""

from __future__ import annotations

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--weights", type=Path, metavar="CHECKPOINT", help="use a safetensors checkpoint's tensors"
    )
    parser.add_argument("--device", choices=["cpu", "gpu"], help="default: the GPU if there is one")


def run(weights: Path | None = None, device: str | None = None) -> int:
    from paddle_ext.check import run_checks

    return 0 if run_checks(weights, device) else 1
