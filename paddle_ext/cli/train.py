"""Run a training file of `paddleformers-cli train` on our kernels."""

from __future__ import annotations

import argparse
from pathlib import Path

_SUFFIXES = (".yaml", ".yml", ".json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="RUN.yaml", help="PaddleFormers' settings")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="in place of the file's")


def run(file: Path, overrides: list[str]) -> None:
    if file.suffix not in _SUFFIXES or not file.is_file():
        raise ValueError(
            f"RUN.yaml is {file}; it must be a {' or '.join(_SUFFIXES)} file that exists"
        )
    for word in (each for each in overrides if "=" not in each[1:]):
        raise ValueError(f"an override is {word!r}; it must be KEY=VALUE")
    from paddle_ext.paddleformers.training import train

    train(file, overrides)
