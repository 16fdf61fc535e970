"""Turns oneDNN off in the predictor of a channels-last program that holds our ops.

In such a program, Paddle takes every tensor from a oneDNN op to have its channels on axis 1. But
only ops with a `data_format`, such as a convolution, move them there. An activation of a row-major
tensor leaves them last, and whatever reads its result then permutes the wrong axes. Our ops return
row-major tensors and cannot see what follows them, so only the predictor's Config can prevent that.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paddle.inference import Config


def avoid_onednn_for_channels_last(op_prefix: str) -> None:
    """Wraps the methods that give a Config its program. Other programs keep Paddle's default."""
    disable = getattr(Config, "disable_onednn", None) or Config.disable_mkldnn

    def wrap(name: str, read_program: Callable[..., bytes]) -> None:
        method = getattr(Config, name)

        @functools.wraps(method)
        def wrapper(config: Any, *args: Any, **kwargs: Any) -> None:
            method(config, *args, **kwargs)
            program = read_program(config, *args)
            # Both of Paddle's formats store op names and attributes as plain text.
            if op_prefix.encode() in program and (b"NHWC" in program or b"NDHWC" in program):
                disable(config)

        setattr(Config, name, wrapper)

    for name in ("__init__", "set_model", "set_prog_file"):
        wrap(name, _read_file)
    wrap("set_model_buffer", lambda config, program, *_: os.fsencode(program))


def _read_file(config: Any, *_: Any) -> bytes:
    """Empty where there is no file to read. Paddle says so when it creates the predictor."""
    if config.model_from_memory():
        return b""
    try:
        return Path(config.prog_file() or Path(config.model_dir(), "__model__")).read_bytes()
    except OSError:
        return b""
