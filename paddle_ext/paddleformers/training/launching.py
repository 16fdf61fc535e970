"""Starts a training run in the processes that `paddleformers-cli train` would use."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import paddle_ext
from paddle_ext._runtime.replacing import replacing_item
from paddle_ext.paddleformers.building import require_paddleformers
from paddle_ext.paddleformers.training.settings import Run, read_settings
from paddle_ext.paddleformers.training.workflow import run_workflow
from paddle_ext.paddleformers.trials import has_gpu


def launch() -> None:
    """Their command, whose launcher starts this one on each GPU. It exits with their status."""
    from paddleformers.cli import cli, launcher

    paddle_ext.library_path()  # One build, and its errors in this process.
    # Their command runs whichever `python` comes first, and a checkout is not installed.
    folders = {
        "PATH": Path(sys.executable).parent,
        "PYTHONPATH": Path(paddle_ext.__file__).parents[1],
    }
    for name, folder in folders.items():
        os.environ[name] = os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))
    worker = shlex.join([sys.executable, "-m", "paddle_ext"])
    with replacing_item(vars(launcher), "__file__", worker):
        cli.main()


def train(file: Path, overrides: Sequence[str]) -> None:
    require_paddleformers()
    sys.argv[1:] = ["train", str(file), *overrides]  # PaddleFormers reads them from there.
    settings = read_settings(file)
    if has_gpu() and "PADDLE_LOCAL_RANK" not in os.environ:
        launch()
    else:
        run_workflow(Run(settings))
