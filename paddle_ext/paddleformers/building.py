"""Builds a PaddleFormers model whose parameters have no memory yet."""

from __future__ import annotations

import contextlib
import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import paddle
from paddle.nn import Layer

from paddle_ext.errors import SetupError
from paddle_ext.paddleformers import configs, corrections, rotary
from paddle_ext.paddleformers.sources import Source


def require_paddleformers() -> None:
    if importlib.util.find_spec("paddleformers") is None:
        raise SetupError(
            'PaddleFormers is not installed: run `pip install ".[paddleformers]"` in '
            "paddle_ext's folder"
        )


@contextlib.contextmanager
def without_cache(model: Layer) -> Iterator[None]:
    """For calibration, in which every batch would otherwise keep its keys and values."""
    before, model.config.use_cache = model.config.get("use_cache", False), False
    try:
        yield
    finally:
        model.config.use_cache = before


def empty_model(
    folder: Path, source: Source, model_class: Any, dtype: Any, settings: dict[str, Any]
) -> Layer:
    """`settings` override the folder's config."""
    from paddleformers.transformers import AutoModelForCausalLM
    from paddleformers.transformers.model_utils import no_init_weights

    stated = configs.read_stated(folder / "config.json", model_class is None)
    try:
        config, ropes = configs.make_config(stated, source, dtype, settings)
        if not config.architectures and model_class is None:
            raise ValueError(f"the config in {folder} names no architectures; give model_class")
        with no_init_weights(), paddle.LazyGuard():
            model = (model_class or AutoModelForCausalLM).from_config(config, dtype=config.dtype)
    except ImportError as error:
        raise SetupError(f"PaddleFormers cannot build the model in {folder}: {error}") from error
    except AssertionError as error:
        raise ValueError(f"PaddleFormers cannot build the model in {folder}: {error}") from error
    corrections.keep_the_pad_embedding(model)
    corrections.load_generation_config(model, folder)
    if ropes:
        rotary.install(model, ropes)
        corrections.follow_the_cache(model)
    if any(
        value
        for key, value in config.to_dict().items()
        if re.search("dropout(_prob)?$|pdrop$", key)
    ):
        model.eval()
    return model
