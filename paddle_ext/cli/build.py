"""Build the library, and print its path."""

from __future__ import annotations

from collections.abc import Sequence

import paddle_ext


def run() -> None:
    print(paddle_ext.library_path())


def package(arguments: Sequence[str]) -> None:
    """Runs a setuptools command, such as `install`, on the built libraries."""
    from paddle_ext.builder.distribution import run_setuptools

    run_setuptools(arguments, paddle_ext.__version__)
