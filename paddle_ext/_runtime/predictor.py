"""Turns oneDNN off in the predictor of a program that holds our ops, where oneDNN would fail.

Paddle's `pad`, which the first release's padded layers exported, corrupts memory under oneDNN.

In a channels-last program, Paddle takes every tensor from a oneDNN op to have its channels on axis
1. But only ops with a `data_format`, such as a convolution, move them there. An activation of a
row-major tensor leaves them last, and whatever reads its result then permutes the wrong axes. Our
ops return row-major tensors and cannot see what follows them, so only the Config can prevent that.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paddle import inference
from paddle.inference import Config

_SETTERS = ("__init__", "set_model", "set_prog_file", "set_model_buffer")
# Both of Paddle's formats store op names and attributes as plain text.
_UNSAFE = (b"NHWC", b"NDHWC", b'"1.pad"', b"\x1a\x03pad")


def avoid_onednn_where_it_fails(op_prefix: str) -> None:
    """Wraps what gives a Config its program or turns oneDNN on. Other programs are left alone."""
    disable = getattr(Config, "disable_onednn", None) or Config.disable_mkldnn

    def protect(config: Any) -> None:
        program = _program_of(config)
        if op_prefix.encode() in program and any(mark in program for mark in _UNSAFE):
            disable(config)

    def then_protect(method: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(method)
        def wrapper(config: Any, *args: Any, **kwargs: Any) -> None:
            method(config, *args, **kwargs)
            protect(config)

        return wrapper

    for name in dir(Config):
        if name in _SETTERS or name.startswith(("enable_mkldnn", "enable_onednn")):
            setattr(Config, name, then_protect(getattr(Config, name)))

    create_predictor = inference.create_predictor

    @functools.wraps(create_predictor)
    def create_protected(config: Any) -> Any:
        protect(config)  # It may have been made before our ops were loaded.
        return create_predictor(config)

    inference.create_predictor = create_protected


def _program_of(config: Any) -> bytes:
    """Empty where there is no file to read. Paddle says so when it creates the predictor."""
    try:
        if config.model_from_memory():
            return os.fsencode(config.prog_file())
        return Path(config.prog_file() or Path(config.model_dir(), "__model__")).read_bytes()
    except UnicodeDecodeError as error:  # pybind11 takes a program in memory for text.
        return error.object
    except OSError:
        return b""
