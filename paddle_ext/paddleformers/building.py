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
from paddle_ext.paddleformers import attention, configs, corrections, fused_rotary, rotary
from paddle_ext.paddleformers.compat.modeling import ATTENTION, attention_functions
from paddle_ext.paddleformers.sources import Source
from paddle_ext.paddleformers.trials import has_gpu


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


@contextlib.contextmanager
def _naming(folder: Path) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise SetupError(f"PaddleFormers cannot build the model in {folder}: {error}") from error
    except AssertionError as error:
        raise ValueError(f"PaddleFormers cannot build the model in {folder}: {error}") from error


class Blueprint:
    """A folder's config, which may be changed until `build`. `settings` override the file's."""

    def __init__(
        self, folder: Path, source: Source, model_class: Any, dtype: Any, settings: dict[str, Any]
    ) -> None:
        stated = configs.read_stated(folder / "config.json", model_class is None)
        with _naming(folder):
            self.config, self._ropes = configs.make_config(stated, source, dtype, settings)
        if not self.config.architectures and model_class is None:
            raise ValueError(f"the config in {folder} names no architectures; give model_class")
        self._folder, self._class = folder, model_class
        self._fuses_rotary = settings.get("apply_rope_fusion", has_gpu())

    def build(self, attn_implementation: str | None) -> Layer:
        from paddleformers.transformers import AutoModelForCausalLM
        from paddleformers.transformers.model_utils import no_init_weights

        config, ropes = self.config, self._ropes
        configs.refuse_what_is_lacking(config, ropes, self._folder / "config.json")
        if attn_implementation not in (None, *(names := attention_functions())):
            raise ValueError(
                f"attn_implementation is {attn_implementation!r}; "
                f"it must be {' or '.join(map(repr, names))}"
            )
        if ropes:
            attention.choose(config, attn_implementation)
            config.apply_rope_fusion = False
        elif attn_implementation:
            setattr(config, ATTENTION, attn_implementation)
        with _naming(self._folder), no_init_weights(), paddle.LazyGuard():
            model = (self._class or AutoModelForCausalLM).from_config(config, dtype=config.dtype)
        corrections.keep_the_pad_embedding(model)
        corrections.load_generation_config(model, self._folder)
        if ropes:
            rotary.install(model, ropes)
            attention.install(model)
            corrections.follow_the_cache(model)
        if ropes and self._fuses_rotary:
            fused_rotary.install(model)
        rates = (v for k, v in config.to_dict().items() if re.search("dropout(_prob)?$|pdrop$", k))
        if any(rates):
            model.eval()
        return model
